"""What a kernel is compiled for, and the tiles that it can be launched with.

Specs are frozen data, which Triton takes as compile-time constants. It keys its cache by their `repr`, so the kernels
in `source` read fields only, never properties. Nothing outside `source` needs Triton to be installed.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from litesplit.engine.runtime.kernels.epilogue import Limits

# Triton's interpreter pays for each program and each operation, and hardly for their size.
_INTERPRETED_ELEMENTS = 1 << 17
_ALLOWED_WASTE = 1.15


@dataclass(frozen=True, slots=True)
class Tile:
    """The positions (m), channels (n) and summed terms (k) that one program handles at a time."""

    m: int
    n: int
    k: int = 1
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True, slots=True)
class KernelSpec:
    """A kernel that writes, for each row of a batch, a matrix of `positions` by `channels`."""

    # Its module in `source`, and its function.
    function: ClassVar[tuple[str, str]]
    # False where it adds floats in an order of its own.
    is_exact: ClassVar[bool] = True

    positions: int
    channels: int
    # What the epilogue clamps its codes to.
    limits: Limits = field(default=(None, None), kw_only=True)

    @property
    def output_channels(self) -> int:
        """The length of the output's rows, as the epilogue indexes them."""
        return self.channels

    def tiles(self) -> list[Tile]:
        """The candidates for a GPU: the first suits a single sample, and the last a large batch."""
        n = block_for(self.channels, 1, 64)
        return [Tile(max(elements // n, 1), n) for elements in (512, 2048)]

    def interpreted_tile(self, rows: int) -> Tile:
        return self.largest_interpreted_tile(rows, block_for(self.channels, 1, 1024))

    def largest_interpreted_tile(self, rows: int, n: int, k: int = 1) -> Tile:
        return Tile(min(power_of_two(rows * self.positions), max(_INTERPRETED_ELEMENTS // max(n, k), 1)), n, k)

    def grid(self, tile: Tile, rows: int) -> tuple[int, ...]:
        return (blocks(rows * self.positions, tile.m) * blocks(self.channels, tile.n),)


@dataclass(frozen=True, slots=True)
class Sliding:
    """A window that slides over a channels-last image."""

    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    taps_down: int = 1
    taps_across: int = 1
    stride_down: int = 1
    stride_across: int = 1
    dilation_down: int = 1
    dilation_across: int = 1
    top: int = 0
    left: int = 0

    @property
    def taps(self) -> int:
        return self.taps_down * self.taps_across


@dataclass(frozen=True, slots=True)
class Requantization:
    """How int32 sums become codes, with a tensor of multipliers.

    That has an int64 for each channel, with its 31-bit fraction in the low word and its right shift in the high one,
    and then for each channel the int64 that is added to the product.
    """

    # The output's zero point, unless the addends hold it.
    zero: int = 0
    # False where the addends hold the biases.
    adds_biases: bool = True
    # Whether a negative sum can give a code above the lowest.
    keeps_negatives: bool = True
    # As the reference FULLY_CONNECTED: a float64 for each channel, whose product is rounded half away from zero.
    in_doubles: bool = False


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def block_for(size: int, lowest: int, highest: int) -> int:
    """The largest power of two in that range whose blocks cover `size` with few unused lanes."""
    block = max(min(power_of_two(size), highest), lowest)
    smallest = max(block // 4, lowest)
    allowed = _ALLOWED_WASTE * blocks(size, smallest) * smallest
    while blocks(size, block) * block > allowed:
        block //= 2
    return block


def alignment(size: int) -> int:
    """The widest load or store that suits every multiple of `size` bytes."""
    return min(size & -size, 16)
