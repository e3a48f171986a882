"""Specs of the kernels that compute each channel of a pixel from the same channel of the pixels near it."""

from dataclasses import dataclass, field
from typing import Literal

from litesplit.engine.runtime.kernels.products import PackedWeights
from litesplit.engine.runtime.kernels.spec import (
    KernelSpec,
    Requantization,
    Sliding,
    Tile,
    block_for,
    blocks,
    power_of_two,
)

ResizeMethod = Literal["nearest", "in_floats", "in_1024ths"]
# More taps unroll into more loads than there are registers for.
_MAX_UNROLLED_TAPS = 9
# A packed depthwise kernel is unrolled over its taps, and over as many pixels as make this many taps.
MAX_PACKED_TAPS = 25
_PACKED_PRODUCTS = 75


@dataclass(frozen=True, slots=True)
class _Windowed(KernelSpec):
    window: Sliding
    # The turns of the loops down and across the window that are unrolled.
    unrolled: tuple[int, int] = field(init=False)

    def __post_init__(self) -> None:
        across = self.window.taps_across if self.window.taps_across <= _MAX_UNROLLED_TAPS else 1
        down = self.window.taps_down if self.window.taps <= _MAX_UNROLLED_TAPS else 1
        object.__setattr__(self, "unrolled", (down, across))

    def tiles(self) -> list[Tile]:
        """A wide tile reads whole sectors of memory, and a narrow one wastes no lanes."""
        shapes = (512, min(power_of_two(self.channels), 64)), (2048, block_for(self.channels, 1, 64))
        return [Tile(elements // n, n) for elements, n in shapes]


@dataclass(frozen=True, slots=True)
class Depthwise(_Windowed):
    """Takes 8-bit codes, int32 weights [tap, channel] less their zero point, int32 biases and the multipliers."""

    function = "windows", "depthwise"
    input_zero: int
    requantization: Requantization


@dataclass(frozen=True, slots=True)
class PackedDepthwise(Depthwise):
    """For one output to each of a multiple of four channels. Each int32 of its weights holds two taps as int16.

    A tile's `m` is the pixels that each thread computes, and its `n` the threads.
    """

    function = "packed_depthwise", "packed_depthwise"

    def tiles(self) -> list[Tile]:
        """More pixels share more loads, and take more registers."""
        height, most = self.window.out_height, max(_PACKED_PRODUCTS // self.window.taps, 1)
        # A strip costs about as much to set up as one of its pixels.
        pixels = min(range(1, min(height, most) + 1), key=lambda pixels: blocks(height, pixels) * (pixels + 1))
        return [Tile(1, 128), Tile(pixels, 128)]

    def interpreted_tile(self, rows: int) -> Tile:
        return Tile(1, self.largest_interpreted_tile(rows * self.channels // 4, 4).m)

    def grid(self, tile: Tile, rows: int) -> tuple[int, ...]:
        strips = rows * self.positions // self.window.out_height * blocks(self.window.out_height, tile.m)
        return (blocks(strips * self.channels // 4, tile.n),)


@dataclass(frozen=True, slots=True)
class FloatDepthwise(_Windowed):
    """Takes the input, weights [tap, channel], biases, and for packed weights scales and zeros."""

    function = "windows", "float_depthwise"
    is_exact = False
    packing: PackedWeights | None


@dataclass(frozen=True, slots=True)
class Pooling(_Windowed):
    function = "windows", "pool"
    averages: bool


@dataclass(frozen=True, slots=True)
class Resizing(_Windowed):
    """Takes the input and, for the rows and then the columns, the two neighbours and the weight of the second."""

    function = "windows", "resize"
    method: ResizeMethod
