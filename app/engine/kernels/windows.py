"""Specs of the kernels that compute each channel of a pixel from the same channel of the pixels near it."""

from dataclasses import dataclass
from typing import Literal

from litesplit.engine.kernels.products import PackedWeights
from litesplit.engine.kernels.spec import KernelSpec, Requantization, Sliding, Tile, block_for, power_of_two

ResizeMethod = Literal["nearest", "in_floats", "in_1024ths"]


@dataclass(frozen=True, slots=True)
class _Windowed(KernelSpec):
    def tiles(self) -> list[Tile]:
        """A narrow tile wastes no lanes, and a wide one reads whole sectors of memory."""
        narrow, wide = block_for(self.channels, 1, 64), min(power_of_two(self.channels), 64)
        shapes = (512, narrow), (1024, wide), (2048, narrow)
        return list(dict.fromkeys(Tile(elements // n, n) for elements, n in shapes))


@dataclass(frozen=True, slots=True)
class Depthwise(_Windowed):
    """Takes 8-bit codes, int32 weights [tap, channel] less their zero point, int32 biases and the multipliers."""

    function = "windows", "depthwise"
    window: Sliding
    input_zero: int
    requantization: Requantization


@dataclass(frozen=True, slots=True)
class FloatDepthwise(_Windowed):
    """Takes the input, weights [tap, channel], biases, and for packed weights scales and zeros."""

    function = "windows", "float_depthwise"
    is_exact = False
    window: Sliding
    packing: PackedWeights | None


@dataclass(frozen=True, slots=True)
class Pool(_Windowed):
    function = "windows", "pool"
    window: Sliding
    averages: bool
    lowest: int
    highest: int


@dataclass(frozen=True, slots=True)
class Resize(_Windowed):
    """Takes the input and, for the rows and then the columns, the two neighbours and the weight of the second."""

    function = "windows", "resize"
    window: Sliding
    method: ResizeMethod
