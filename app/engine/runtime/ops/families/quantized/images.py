"""Integer pooling and resizing."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from litesplit.engine.runtime.kernels.vectors import MAX_SUMMED, Reduce
from litesplit.engine.runtime.kernels.windows import Pooling
from litesplit.engine.runtime.ops.context import KernelOption, Op, Value
from litesplit.engine.runtime.ops.families.pooling import pooling_window, window_counts, window_maxima, window_sums
from litesplit.engine.runtime.ops.families.resizing import neighbours, offer_resize, resized_axes, step_ratio
from litesplit.engine.runtime.ops.registry import lowers
from litesplit.engine.runtime.ops.routines.fixed_point import shift_right
from litesplit.engine.runtime.ops.routines.layers import Window, sliding
from litesplit.engine.runtime.ops.routines.requantization import output_range
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, NARROW
from litesplit.engine.tflite.dtypes import Array, DType, Shape


@lowers("MAX_POOL_2D", on=NARROW, quantized=True)
def max_pool(op: Op) -> Value:
    limits, window = output_range(op), pooling_window(op)
    result = op.apply(lambda x: window_maxima(window, x.float()).clamp(*limits).to(x.dtype), op[0])
    return op.offer(result, lambda: _pool_kernel(op, window, result.shape, averages=False))


def _pool_kernel(op: Op, window: Window, output: Shape, averages: bool) -> KernelOption | None:
    shape, limits, area = op[0].shape, output_range(op), prod(window.extent)
    if op[0].dtype not in BYTES or area > MAX_SUMMED or limits[0] > limits[1]:
        return None
    if averages and window.extent == shape[1:3] and window.positions == (1, 1) and not any(window.before):
        return KernelOption(
            Reduce(positions=shape[0], channels=shape[3], count=area, offset=0, multiplier=None, limits=limits), [op[0]]
        )
    return KernelOption(
        Pooling(prod(output[:-1]), output[-1], sliding(window, shape), averages, limits=limits), [op[0]]
    )


@lowers("AVERAGE_POOL_2D", on=NARROW, quantized=True)
def average_pool(op: Op) -> Value:
    limits, window = output_range(op), pooling_window(op)
    dtype = torch.float32 if prod(window.extent) << op[0].dtype.bits <= 1 << 24 else torch.float64

    def average(x: Tensor, counts: Tensor) -> Tensor:
        sums = window_sums(window, x.to(dtype)).long()
        return ((sums.abs() + (counts >> 1)) // counts * sums.sign()).clamp(*limits).to(x.dtype)

    result = op.apply(average, op[0], op.constant(window_counts(window, op[0].shape[1:-1])))
    return op.offer(result, lambda: _pool_kernel(op, window, result.shape, averages=True))


def _neighbours_in_1024ths(op: Op, before: int, after: int) -> tuple[Array, Array, Array]:
    numerator, denominator = step_ratio(op, before, after)
    step = (1024 * numerator + denominator // 2) // denominator
    sources = np.arange(after) * step + (step // 2 - 512) * bool(op.options["half_pixel_centers"])
    low, high = (np.clip(side, 0, before - 1) for side in (sources >> 10, sources + 1023 >> 10))
    return low, high, sources - 1024 * low


@lowers("RESIZE_BILINEAR", on=NARROW, quantized=True)
def resize_bilinear(op: Op) -> Value:
    """Bilinear resizing in fixed point, or for uint8 in float32, whose terms must be added in LiteRT's order."""
    in_floats = op[0].dtype is DType.UINT8
    one = 1 if in_floats else 1024
    rows, columns = ((neighbours if in_floats else _neighbours_in_1024ths)(op, *sizes) for sizes in resized_axes(op))

    def interpolate(
        x: Tensor, top: Tensor, bottom: Tensor, down: Tensor, left: Tensor, right: Tensor, across: Tensor
    ) -> Tensor:
        down, across = down[:, None, None], across[:, None]
        upper, lower = x.index_select(1, top), x.index_select(1, bottom)
        total = (
            upper.index_select(2, left) * (one - down) * (one - across)
            + lower.index_select(2, left) * down * (one - across)
            + upper.index_select(2, right) * (one - down) * across
            + lower.index_select(2, right) * down * across
        )
        return (total + 0.5 if in_floats else shift_right(total, 20)).to(x.dtype)

    tables = [op.constant(table) for table in (*rows, *columns)]
    return offer_resize(op, op.apply(interpolate, op[0], *tables), "in_floats" if in_floats else "in_1024ths", *tables)
