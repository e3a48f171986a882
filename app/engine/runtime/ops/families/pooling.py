"""Pooling over two spatial axes, of floats and of quantised codes."""

from math import inf, prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from litesplit.engine.runtime.kernels.vectors import MAX_SUMMED, Reduce
from litesplit.engine.runtime.kernels.windows import Pooling
from litesplit.engine.runtime.ops.context import KernelOption, Op, Value, require
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.guards import without_nan
from litesplit.engine.runtime.ops.routines.layers import (
    Unary,
    Window,
    activation,
    channels_first,
    channels_last,
    strides_and_dilations,
)
from litesplit.engine.runtime.ops.routines.requantization import output_range
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, FLOAT, NARROW
from litesplit.engine.tflite.dtypes import Array, Shape


def _pooling_window(op: Op) -> Window:
    strides = strides_and_dilations(op, "hw")
    extent = op.options["filter_height"], op.options["filter_width"]
    require(min(extent) > 0, f"the window is {list(extent)}")
    return Window.over(op, op[0].shape[1:-1], extent, *strides, op.options["padding"])


def _empty_output(window: Window, x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[0], *window.positions, x.shape[-1])


def _window_maxima(window: Window, x: Tensor) -> Tensor:
    if 0 in window.positions:
        return _empty_output(window, x)
    is_built_in = window.is_symmetric and all(2 * a <= n for a, n in zip(window.before, window.extent, strict=True))
    x, padding = (x, window.before) if is_built_in else (window.padded(x, -inf), 0)
    return channels_last(functional.max_pool2d(channels_first(x), window.extent, window.strides, padding))


def _window_sums(window: Window, x: Tensor, divisor: int = 1) -> Tensor:
    if 0 in window.positions:
        return _empty_output(window, x)
    x, padding = (x, window.before) if window.is_symmetric else (window.padded(x), 0)
    sums = functional.avg_pool2d(channels_first(x), window.extent, window.strides, padding, divisor_override=divisor)
    return channels_last(sums)


def _window_counts(window: Window, sizes: tuple[int, ...]) -> Array:
    """How many elements of each window are not padding."""
    inside = []
    axes = zip(sizes, window.extent, window.strides, window.before, window.positions, strict=True)
    for size, length, stride, before, count in axes:
        starts = np.arange(count) * stride - before
        inside.append(np.minimum(starts + length, size) - np.maximum(starts, 0))
    return np.outer(*inside)[..., None]


@lowers("MAX_POOL_2D", on=FLOAT, half=Half.FOLLOWS)
def max_pool(op: Op) -> Value:
    window, activate = _pooling_window(op), activation(op)
    return op.apply(lambda x: activate(_window_maxima(window, x)), without_nan(op, op[0], largest=True))


def _averages(op: Op, window: Window, x: Value, finish: Unary) -> Value:
    area, counts = prod(window.extent), _window_counts(window, x.shape[1:-1])
    if window.extent == x.shape[1:-1] and window.positions == (1, 1) and (counts == area).all():
        return op.apply(lambda x: finish(x.mean((1, 2), keepdim=True)), x)
    if (counts == area).all():
        return op.apply(lambda x: finish(_window_sums(window, x, area)), x)
    corrections = op.apply(lambda corrections: corrections.to(x.tensor.dtype), op.constant(area / counts))
    return op.apply(lambda x, corrections: finish(_window_sums(window, x, area) * corrections), x, corrections)


@lowers("AVERAGE_POOL_2D", on=FLOAT, half=Half.FOLLOWS)
def average_pool(op: Op) -> Value:
    return _averages(op, _pooling_window(op), op[0].value, activation(op))


@lowers("L2_POOL_2D", on=FLOAT, half=Half.WIDENS)
def l2_pool(op: Op) -> Value:
    activate = activation(op)
    return _averages(op, _pooling_window(op), op.apply(torch.square, op[0]), lambda x: activate(x.sqrt()))


@lowers("MAX_POOL_2D", on=NARROW, quantized=True)
def max_pool_of_codes(op: Op) -> Value:
    limits, window = output_range(op), _pooling_window(op)
    result = op.apply(lambda x: _window_maxima(window, x.float()).clamp(*limits).to(x.dtype), op[0])
    return op.offer(result, lambda: _pool_kernel(op, window, result.shape, averages=False))


def _pool_kernel(op: Op, window: Window, output: Shape, averages: bool) -> KernelOption | None:
    shape = op[0].shape
    limits = output_range(op)
    area = prod(window.extent)
    if op[0].dtype not in BYTES or area > MAX_SUMMED or limits[0] > limits[1]:
        return None
    if averages and window.extent == shape[1:3] and window.positions == (1, 1) and not any(window.before):
        whole = Reduce(positions=shape[0], channels=shape[3], count=area, offset=0, multiplier=None, limits=limits)
        return KernelOption(whole, [op[0]])
    spec = Pooling(prod(output[:-1]), output[-1], window=window.sliding(shape), averages=averages, limits=limits)
    return KernelOption(spec, [op[0]])


@lowers("AVERAGE_POOL_2D", on=NARROW, quantized=True)
def average_pool_of_codes(op: Op) -> Value:
    limits, window = output_range(op), _pooling_window(op)
    dtype = torch.float32 if prod(window.extent) << op[0].dtype.bits <= 1 << 24 else torch.float64

    def average(x: Tensor, counts: Tensor) -> Tensor:
        sums = _window_sums(window, x.to(dtype)).long()
        return ((sums.abs() + (counts >> 1)) // counts * sums.sign()).clamp(*limits).to(x.dtype)

    result = op.apply(average, op[0], op.constant(_window_counts(window, op[0].shape[1:-1])))
    return op.offer(result, lambda: _pool_kernel(op, window, result.shape, averages=True))
