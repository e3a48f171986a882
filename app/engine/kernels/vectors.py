"""Specs of the kernels that copy or reduce runs of elements."""

from dataclasses import dataclass

from litesplit.engine.kernels.epilogue import Broadcast, Multiplier
from litesplit.engine.kernels.spec import KernelSpec, Requantization, Tile, block_for, power_of_two

# A row must fit one tile, and past this LiteRT's own sum of exponentials overflows.
MAX_SOFTMAX_CLASSES = 4096
MAX_PARTS = 32
# A sum of this many codes fits an int32.
MAX_SUMMED = 1 << 22


@dataclass(frozen=True, slots=True)
class Copy(KernelSpec):
    """Reads one tensor, for a run of elementwise nodes that follows no other kernel. It has one channel."""

    function = "vectors", "copy"
    source: Broadcast

    def tiles(self) -> list[Tile]:
        return [Tile(1024, 1)]


@dataclass(frozen=True, slots=True)
class Concatenate(KernelSpec):
    """Concatenation as one channel. The output repeats a run of `length` elements, and each part fills a span."""

    function = "vectors", "concatenate"
    length: int
    # The start and the length of each part's span, and whether the part differs from row to row.
    parts: tuple[tuple[int, int, bool], ...]

    def tiles(self) -> list[Tile]:
        return [Tile(1024 if len(self.parts) <= 4 else 256, 1)]


@dataclass(frozen=True, slots=True)
class Reduce(KernelSpec):
    """Sums codes [position, count, channel]. With no multiplier it divides by the count, as a pool does."""

    function = "vectors", "reduce"
    count: int
    offset: int
    multiplier: Multiplier | None
    requantization: Requantization

    def tiles(self) -> list[Tile]:
        n = block_for(self.channels, 1, 32)
        k = block_for(self.count, 1, 2048 // n)
        return [Tile(max(1024 // (n * k), 1), n, k)]

    def interpreted_tile(self, rows: int) -> Tile:
        n, k = block_for(self.channels, 1, 256), block_for(self.count, 1, 512)
        return Tile(self.largest_interpreted_tile(rows, n * k).m, n, k)


@dataclass(frozen=True, slots=True)
class Softmax(KernelSpec):
    """Takes 8-bit codes, and a table of the exponential of each distance below the maximum."""

    function = "vectors", "softmax"
    bits: int
    lowest: int
    highest: int

    def tiles(self) -> list[Tile]:
        n = power_of_two(self.channels)
        return [Tile(max(512 // n, 1), n, warps=4 if n <= 1024 else 16)]

    def interpreted_tile(self, rows: int) -> Tile:
        return self.largest_interpreted_tile(rows, power_of_two(self.channels))
