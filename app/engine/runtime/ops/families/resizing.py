"""Resizing images, under each of TensorFlow's three conventions for where a pixel lies."""

from functools import partial
from math import prod

import numpy as np
from torch import Tensor
from torch.nn import functional

from litesplit.engine.runtime.kernels.spec import Sliding
from litesplit.engine.runtime.kernels.windows import ResizeMethod, Resizing
from litesplit.engine.runtime.ops.context import KernelOption, Op, Value, require
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.fixed_point import shift_right
from litesplit.engine.runtime.ops.routines.layers import channels_first, channels_last
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, FLOAT, NARROW
from litesplit.engine.tflite.dtypes import Array, DType

_HALF = np.float32(0.5)


def _resized_axes(op: Op) -> list[tuple[int, int]]:
    """The height and the width, each as its size before and after resizing."""
    sizes = op[1].ints()
    op.check(len(sizes) == 2 and min(sizes) > 0, f"the new size is {sizes}")
    return list(zip(op[0].shape[1:3], sizes, strict=True))


def _step_ratio(op: Op, before: int, after: int) -> tuple[int, int]:
    return (before - 1, after - 1) if op.options["align_corners"] and after > 1 else (before, after)


def _sources(op: Op, before: int, after: int) -> Array:
    """The position in the input of each new pixel. It is float32, whose rounding decides which pixel is nearest."""
    numerator, denominator = _step_ratio(op, before, after)
    targets = np.arange(after, dtype=np.float32) + _HALF * bool(op.options["half_pixel_centers"])
    return targets * (np.float32(numerator) / np.float32(denominator))


def _neighbours(op: Op, before: int, after: int) -> tuple[Array, Array, Array]:
    """For each new pixel, the old ones on either side and the weight of the second."""
    require(not (op.options["align_corners"] and op.options["half_pixel_centers"]), "two conventions are set at once")
    sources = _sources(op, before, after) - _HALF * bool(op.options["half_pixel_centers"])
    low, high = (np.clip(side(sources), 0, before - 1) for side in (np.floor, np.ceil))
    return low.astype(np.int64), high.astype(np.int64), sources - low


@lowers("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(op: Op) -> Value:
    def nearest(before: int, after: int) -> Value:
        sources = _sources(op, before, after).astype(np.float64) + 0.5 * bool(op.options["align_corners"])
        return op.constant(np.minimum(sources.astype(np.int64), before - 1))

    rows, columns = (nearest(*sizes) for sizes in _resized_axes(op))
    result = op.apply(lambda x, rows, columns: x.index_select(2, columns).index_select(1, rows), op[0], rows, columns)
    return _offer_resize(op, result, "nearest", rows, columns)


def _offer_resize(op: Op, result: Value, method: ResizeMethod, *tables: Value) -> Value:
    if op[0].dtype in BYTES and len(result.shape) == 4:
        _, height, width, channels = op[0].shape
        _, rows, columns, _ = result.shape
        window = Sliding(height=height, width=width, channels=channels, out_height=rows, out_width=columns)
        spec = Resizing(prod(result.shape[:-1]), result.shape[-1], window=window, method=method)
        op.offer(result, lambda: KernelOption(spec, [op[0], *tables]))
    return result


@lowers("RESIZE_BILINEAR", on=FLOAT, half=Half.FOLLOWS)
def resize_bilinear(op: Op) -> Value:
    corners = bool(op.options["align_corners"])
    axes = _resized_axes(op)
    op.leave_nan_to_litert(op[0])
    if corners != bool(op.options["half_pixel_centers"]):
        resize = partial(functional.interpolate, size=op[1].ints(), mode="bilinear", align_corners=corners)
        return op.apply(lambda x: channels_last(resize(channels_first(x))), op[0])
    resized = op[0].value
    for axis in 2, 1:
        resized = _blend(op, resized, axis, *_neighbours(op, *axes[axis - 1]))
    return resized


def _blend(op: Op, x: Value, axis: int, low: Array, high: Array, weights: Array) -> Value:
    def blend(x: Tensor, low: Tensor, high: Tensor, weights: Tensor) -> Tensor:
        return x.index_select(axis, low).lerp(x.index_select(axis, high), weights)

    shaped = op.apply(lambda w: w.reshape(-1, *[1] * (3 - axis)).to(x.tensor.dtype), op.constant(weights))
    return op.apply(blend, x, op.constant(low), op.constant(high), shaped)


def _neighbours_in_1024ths(op: Op, before: int, after: int) -> tuple[Array, Array, Array]:
    numerator, denominator = _step_ratio(op, before, after)
    step = (1024 * numerator + denominator // 2) // denominator
    sources = np.arange(after) * step + (step // 2 - 512) * bool(op.options["half_pixel_centers"])
    low, high = (np.clip(side, 0, before - 1) for side in (sources >> 10, sources + 1023 >> 10))
    return low, high, sources - 1024 * low


@lowers("RESIZE_BILINEAR", on=NARROW, quantized=True)
def resize_codes(op: Op) -> Value:
    """Bilinear resizing in fixed point, or for uint8 in float32, whose terms must be added in LiteRT's order."""
    in_floats = op[0].dtype is DType.UINT8
    one = 1 if in_floats else 1024
    rows, columns = ((_neighbours if in_floats else _neighbours_in_1024ths)(op, *sizes) for sizes in _resized_axes(op))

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
    return _offer_resize(op, op.apply(interpolate, op[0], *tables), "in_floats" if in_floats else "in_1024ths", *tables)
