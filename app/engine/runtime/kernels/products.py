"""Specs of the kernels that multiply matrices."""

from dataclasses import dataclass, field

from litesplit.engine.runtime.kernels.epilogue import Terms
from litesplit.engine.runtime.kernels.spec import (
    KernelSpec,
    Requantization,
    Sliding,
    Tile,
    alignment,
    block_for,
    blocks,
)

# Stored rows of packed float weights are padded to this many bytes, the widest load.
WEIGHT_ALIGNMENT = 16
# Tensor cores saturate on overflow where LiteRT wraps. A sum of this many 8-bit products cannot overflow.
MAX_TERMS = (1 << 17) - 1
MAX_GROUPS = 65_535


@dataclass(frozen=True, slots=True)
class _Product(KernelSpec):
    depth: int

    def interpreted_tile(self, rows: int) -> Tile:
        return self.largest_interpreted_tile(rows, block_for(self.channels, 1, 256), block_for(self.depth, 2, 512))


@dataclass(frozen=True, slots=True)
class Interleaving:
    """Where the phases of a transposed convolution write: each takes every stride-th pixel of the output."""

    height: int
    width: int
    stride_down: int
    stride_across: int
    top: int
    left: int


@dataclass(frozen=True, slots=True)
class Convolution(_Product):
    """An implicit GEMM on 8-bit codes. `channels` and `depth` count those of one group.

    Takes the input, int8 weights [group, channel, tap and input channel], int32 biases and the multipliers. A
    transposed convolution has its phases in place of groups.
    """

    function = "products", "convolution"
    groups: int
    # None where each position's inputs are one row of a matrix.
    window: Sliding | None
    interleaving: Interleaving | None = None
    weight_zero: int = 0
    requantization: Requantization = field(default_factory=Requantization)
    # Whether pixels whose windows pass the image have biases of their own. A last tensor then gives a pixel's row
    # of the biases, as the sum of a term for each row of the output and one for each column.
    has_borders: bool = False
    # The length of a stored row of weights, which every tile's steps fill.
    stored_depth: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stored_depth", self.depth + -self.depth % self._step)

    @property
    def output_channels(self) -> int:
        return self.channels if self.interleaving else self.channels * self.groups

    @property
    def load_width(self) -> int:
        return alignment(self.depth // (self.window.taps if self.window else 1))

    @property
    def _step(self) -> int:
        # Narrow loads are many, and each one's address takes registers.
        return block_for(self.depth, 32, 128 if self.load_width == 16 else 64 if self.load_width >= 4 else 32)

    def tiles(self) -> list[Tile]:
        k = self._step
        stages = min(self.stored_depth // k, 3)
        large = (
            Tile(128, n, k, warps=8 if n > 64 or self.load_width < 4 else 4, stages=stages) for n in (16, 32, 64, 128)
        )
        return [
            Tile(32, block_for(self.channels, 16, 32), k, warps=2, stages=stages),
            min(large, key=self.instructions),
        ]

    def instructions(self, tile: Tile) -> float:
        """An estimate for one sample, fitted to counts. Tensor cores multiply 32 pairs in an instruction's time."""
        setting_up = 200 * 32 * tile.warps / tile.m
        loads = self.stored_depth / self.load_width * (25 if self.window else 6)
        results = tile.n * (self.stored_depth / 32 + 5 + 6 / alignment(self.channels))
        return self.positions * blocks(self.channels, tile.n) * (setting_up + loads + results)

    def interpreted_tile(self, rows: int) -> Tile:
        return self.largest_interpreted_tile(rows, block_for(self.channels, 1, 256), self._step)

    def grid(self, tile: Tile, rows: int) -> tuple[int, ...]:
        return *KernelSpec.grid(self, tile, rows), self.groups


@dataclass(frozen=True, slots=True)
class Matrices:
    """A stack of matrices: where each starts, and the strides along and across the axis that is summed."""

    starts: Terms
    along: int
    across: int
    zero: int


@dataclass(frozen=True, slots=True)
class BatchMatmul(_Product):
    """A product of two 8-bit tensors, either of which may be computed. Also takes int32 biases and the multipliers."""

    function = "products", "batch_matmul"
    matrices: int
    left: Matrices
    right: Matrices
    requantization: Requantization

    def tiles(self) -> list[Tile]:
        """Smaller tiles than other products, since the sums of both operands take registers."""
        n, stages = block_for(self.channels, 16, 64), min(blocks(self.depth, 32), 3)
        return [Tile(16, min(n, 32), 32, warps=2, stages=stages), Tile(64, n, 32, warps=4, stages=stages)]

    def interpreted_tile(self, rows: int) -> Tile:
        return _Product.interpreted_tile(self, 1)

    def grid(self, tile: Tile, rows: int) -> tuple[int, ...]:
        return (rows * self.matrices * KernelSpec.grid(self, tile, 1)[0],)


@dataclass(frozen=True, slots=True)
class PackedWeights:
    """Signed codes, with a float32 scale and perhaps a zero point for each block of a channel."""

    bits: int
    # How many codes share a scale, or 0 for all of a channel.
    block: int
    has_zeros: bool


@dataclass(frozen=True, slots=True)
class Pointwise(_Product):
    """A float layer. Takes the input, weights [channel, depth], biases, and for packed weights scales and zeros."""

    function = "products", "pointwise"
    is_exact = False
    stored_depth: int
    packing: PackedWeights | None
    is_half: bool
    allows_tf32: bool

    def tiles(self) -> list[Tile]:
        # IEEE float32 has no tensor cores, and its operands take registers.
        is_plain = not (self.is_half or self.allows_tf32)
        n, k = block_for(self.channels, 16, 64), block_for(self.depth, 16, 16 if is_plain else 32)
        stages = min(blocks(self.depth, k), 3)
        deep = block_for(self.depth, 16, 32 if is_plain else 64)
        return [
            Tile(16, min(n, 32), deep, warps=4, stages=stages),
            Tile(64, n, k, warps=4, stages=stages),
            Tile(128, n, k, warps=8 if n > 32 else 4, stages=stages),
        ]
