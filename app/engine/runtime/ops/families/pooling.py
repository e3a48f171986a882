"""Pooling over two spatial axes."""

from math import inf, prod

import numpy as np
import torch
from torch.nn import functional

from litesplit.engine.runtime.ops.context import Op, Value, require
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
from litesplit.engine.runtime.ops.torch_dtypes import FLOAT
from litesplit.engine.tflite.dtypes import Array


def pooling_window(op: Op) -> Window:
    extent, strides = (
        (op.options["filter_height"], op.options["filter_width"]),
        strides_and_dilations(op, "hw", dilated=False),
    )
    require(min(extent) > 0, f"the window is {list(extent)}")
    return Window.over(op, op[0].shape[1:-1], extent, *strides, op.options["padding"])


def _empty_output(window: Window, x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(x.shape[0], *window.positions, x.shape[-1])


def window_maxima(window: Window, x: torch.Tensor) -> torch.Tensor:
    if 0 in window.positions:
        return _empty_output(window, x)
    is_built_in = window.is_symmetric and all(2 * a <= n for a, n in zip(window.before, window.extent, strict=True))
    x, padding = (x, window.before) if is_built_in else (window.padded(x, -inf), 0)
    return channels_last(functional.max_pool2d(channels_first(x), window.extent, window.strides, padding))


def window_sums(window: Window, x: torch.Tensor, divisor: int = 1) -> torch.Tensor:
    if 0 in window.positions:
        return _empty_output(window, x)
    x, padding = (x, window.before) if window.is_symmetric else (window.padded(x), 0)
    sums = functional.avg_pool2d(channels_first(x), window.extent, window.strides, padding, divisor_override=divisor)
    return channels_last(sums)


def window_counts(window: Window, sizes: tuple[int, ...]) -> Array:
    """How many elements of each window are not padding."""
    inside = []
    for size, length, stride, before, count in zip(
        sizes, window.extent, window.strides, window.before, window.positions, strict=True
    ):
        starts = np.arange(count) * stride - before
        inside.append(np.minimum(starts + length, size) - np.maximum(starts, 0))
    return np.outer(*inside)[..., None]


@lowers("MAX_POOL_2D", on=FLOAT, half=Half.FOLLOWS)
def max_pool(op: Op) -> Value:
    window, activate = pooling_window(op), activation(op)
    return op.apply(lambda x: activate(window_maxima(window, x)), without_nan(op, op[0], largest=True))


def _averages(op: Op, window: Window, x: Value, finish: Unary) -> Value:
    area, counts = prod(window.extent), window_counts(window, x.shape[1:-1])
    if window.extent == x.shape[1:-1] and window.positions == (1, 1) and (counts == area).all():
        return op.apply(lambda x: finish(x.mean((1, 2), keepdim=True)), x)
    if (counts == area).all():
        return op.apply(lambda x: finish(window_sums(window, x, area)), x)
    corrections = op.apply(lambda corrections: corrections.to(x.tensor.dtype), op.constant(area / counts))
    return op.apply(lambda x, corrections: finish(window_sums(window, x, area) * corrections), x, corrections)


@lowers("AVERAGE_POOL_2D", on=FLOAT, half=Half.FOLLOWS)
def average_pool(op: Op) -> Value:
    return _averages(op, pooling_window(op), op[0].value, activation(op))


@lowers("L2_POOL_2D", on=FLOAT, half=Half.WIDENS)
def l2_pool(op: Op) -> Value:
    activate = activation(op)
    return _averages(op, pooling_window(op), op.apply(torch.square, op[0]), lambda x: activate(x.sqrt()))
