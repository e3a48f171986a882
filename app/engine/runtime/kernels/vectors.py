"""Specs of the kernels that copy, reduce or pick from runs of elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from litesplit.engine.runtime.kernels.epilogue import Broadcast, Multiplier
from litesplit.engine.runtime.kernels.spec import KernelSpec, Tile, block_for, blocks, power_of_two

# A row must fit one tile, and past this LiteRT's own sum of exponentials overflows.
MAX_SOFTMAX_CLASSES = 4096
MAX_PARTS = 32
# One program checks all of a row's coordinates.
MAX_COORDINATES = 1 << 16
# A sum of this many codes fits an int32, and so does a code with its index among them.
MAX_SUMMED = 1 << 22


@dataclass(frozen=True, slots=True)
class Copy(KernelSpec):
    """Reads one tensor, for a run of elementwise nodes that follows no other kernel. It has one channel."""

    function = "vectors", "copy"
    source: Broadcast

    def tiles(self) -> list[Tile]:
        return [Tile(2048 if self.positions >= 1 << 14 else 512, 1)]


@dataclass(frozen=True, slots=True)
class ConcatenatedSpan:
    """The span of each run of a concatenation that one tensor fills."""

    start: int
    length: int
    # Whether the tensor differs from row to row.
    per_row: bool
    # Which of a row's programs copy it.
    first_block: int
    end_block: int


@dataclass(frozen=True, slots=True)
class Concatenate(KernelSpec):
    """Concatenation as one channel. The output repeats a run of `length` elements, and each part fills a span."""

    function = "vectors", "concatenate"
    length: int
    block: int
    parts: tuple[ConcatenatedSpan, ...]

    @classmethod
    def of(cls, runs: int, lengths: Sequence[int], per_row: Sequence[bool]) -> "Concatenate":
        block = min(max(power_of_two(runs * max(lengths)), 128), 2048)
        parts = []
        start = end = 0
        for length, differs in zip(lengths, per_row, strict=True):
            first, end = end, end + blocks(runs * length, block)
            parts.append(ConcatenatedSpan(start, length, per_row=differs, first_block=first, end_block=end))
            start += length
        return cls(positions=runs * start, channels=1, length=start, block=block, parts=tuple(parts))

    def tiles(self) -> list[Tile]:
        return [Tile(self.block, 1)]

    def interpreted_tile(self, rows: int) -> Tile:
        return self.tiles()[0]

    def grid(self, tile: Tile, rows: int) -> tuple[int, ...]:
        return (rows * self.parts[-1].end_block,)


@dataclass(frozen=True, slots=True)
class _Reduction(KernelSpec):
    """Takes codes [position, count, channel]."""

    count: int

    def tiles(self) -> list[Tile]:
        n = block_for(self.channels, 1, 32)
        k = block_for(self.count, 1, 2048 // n)
        return [Tile(max(1024 // (n * k), 1), n, k)]

    def interpreted_tile(self, rows: int) -> Tile:
        n, k = block_for(self.channels, 1, 256), block_for(self.count, 1, 512)
        return Tile(self.largest_interpreted_tile(rows, n * k).m, n, k)


@dataclass(frozen=True, slots=True)
class Reduce(_Reduction):
    """Their sum. With no multiplier it divides by the count, as a pool does."""

    function = "vectors", "reduce"
    offset: int
    multiplier: Multiplier | None
    zero: int = 0


@dataclass(frozen=True, slots=True)
class ArgExtreme(_Reduction):
    """The index of their first maximum or minimum."""

    function = "vectors", "arg_extreme"
    is_maximum: bool


@dataclass(frozen=True, slots=True)
class Softmax(KernelSpec):
    """Takes 8-bit codes, and a table of the exponential of each distance below the maximum."""

    function = "vectors", "softmax"
    bits: int

    def tiles(self) -> list[Tile]:
        n = power_of_two(self.channels)
        return [Tile(max(512 // n, 1), n, warps=4 if n <= 1024 else 16)]

    def interpreted_tile(self, rows: int) -> Tile:
        return self.largest_interpreted_tile(rows, power_of_two(self.channels))


@dataclass(frozen=True, slots=True)
class Gather(KernelSpec):
    """Takes codes [*sizes, channel], and int32 coordinates [position, axis], which it clamps to those sizes."""

    function = "vectors", "gather"
    sizes: tuple[int, ...]
    # The elements between two rows of a batch, in the codes and in the coordinates. A constant has 0.
    codes_stride: int
    coordinates_stride: int

    def tiles(self) -> list[Tile]:
        return KernelSpec.tiles(self)[:1]


@dataclass(frozen=True, slots=True)
class AnyOutside(KernelSpec):
    """Whether any of `count` int32 coordinates [count, axis] lies outside `sizes`. It has one position and channel."""

    function = "vectors", "any_outside"
    count: int
    sizes: tuple[int, ...]

    def tiles(self) -> list[Tile]:
        return [Tile(1, 1, min(power_of_two(self.count), 1024), warps=1 if self.count <= 128 else 4)]

    def interpreted_tile(self, rows: int) -> Tile:
        return self.tiles()[0]


@dataclass(frozen=True, slots=True)
class Suppress(KernelSpec):
    """All rounds of a hard suppression, in one program for each row.

    Takes a score for each of `boxes`, and a row each of their least y and x, greatest y and x, and areas. Gives each
    round's score, then each round's box, and then the scores that the last round saw.
    """

    function = "boxes", "suppress"
    boxes: int
    rounds: int
    iou_threshold: float

    def tiles(self) -> list[Tile]:
        k = min(max(power_of_two(self.boxes), 32), 2048)
        return [Tile(1, 1, k, warps=max(k // 128, 1))]

    def interpreted_tile(self, rows: int) -> Tile:
        return self.tiles()[0]

    def grid(self, tile: Tile, rows: int) -> tuple[int, ...]:
        return (rows,)
