"""Operators that combine the elements along some axes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import prod

import numpy as np
import torch
from torch.nn import functional

from litesplit.engine.runtime.kernels.vectors import MAX_SUMMED, ArgExtreme
from litesplit.engine.runtime.ops.context import KernelOption, Op, Value, require
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.guards import axis_of, start_of, widened_for_min_max, without_nan
from litesplit.engine.runtime.ops.torch_dtypes import BOOL, BYTES, FLOAT, INTEGER, NARROW, REAL
from litesplit.engine.tflite.dtypes import Shape


@dataclass(frozen=True, slots=True)
class Reduction:
    axes: tuple[int, ...]
    count: int
    result: Shape

    @classmethod
    def of(cls, op: Op) -> "Reduction":
        shape = op[0].shape
        axes = tuple(sorted({axis_of(op, axis, len(shape)) for axis in op[1].ints() if shape}))
        kept = (1 if axis in axes else n for axis, n in enumerate(shape) if op.options["keep_dims"] or axis not in axes)
        return cls(axes, prod(shape[axis] for axis in axes), tuple(kept))

    def by(self, combine: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """`x` reduced by `combine`. With no axes it is `x` itself, where torch would reduce all axes."""
        return combine(x, self.axes).reshape(self.result) if self.axes else x

    def rows(self, x: torch.Tensor) -> torch.Tensor:
        """`x` rearranged so that the elements of each result lie along the last axis."""
        return x.movedim(self.axes, tuple(range(-len(self.axes), 0))).reshape(*self.result, self.count)


_WIDE = REAL - NARROW


@lowers("SUM", on=_WIDE, half=Half.WIDENS)
def total(op: Op) -> Value:
    reduction = Reduction.of(op)
    return op.apply(lambda x: reduction.by(torch.sum, x).to(x.dtype), op[0])


@lowers("MEAN", on=_WIDE, half=Half.WIDENS)
def mean(op: Op) -> Value:
    reduction = Reduction.of(op)
    if op[0].dtype in FLOAT:
        return op.apply(lambda x: reduction.by(torch.mean, x), op[0])
    return op.apply(
        lambda x: reduction.by(torch.sum, x).div(max(reduction.count, 1), rounding_mode="trunc").to(x.dtype), op[0]
    )


@lowers("REDUCE_PROD", on=REAL, half=Half.WIDENS)
def multiply_all(op: Op) -> Value:
    reduction = Reduction.of(op)
    return op.apply(lambda x: reduction.rows(x).prod(-1).to(x.dtype), op[0])


@lowers("REDUCE_MAX", "REDUCE_MIN", on=REAL | BOOL)
@lowers("REDUCE_ANY", "REDUCE_ALL", on=BOOL)
def extreme(op: Op) -> Value:
    reduction = Reduction.of(op)
    largest = op.node.op in ("REDUCE_MAX", "REDUCE_ANY")
    torch_dtype = op.torch_dtype
    if reduction.count:
        x, combine = without_nan(op, op[0], largest), torch.amax if largest else torch.amin
        result = op.apply(lambda x: reduction.by(combine, widened_for_min_max(x)).to(torch_dtype), x)
        if x is op[0].value or len(reduction.axes) < len(x.shape):
            return result
        # Over all axes LiteRT starts from the first element, which a NaN then never leaves.
        return op.apply(lambda x, y: torch.where((first := x.flatten()[0]).isnan(), first, y), op[0], result)
    return op.apply(lambda: torch.full(reduction.result, start_of(torch_dtype, largest), dtype=torch_dtype))


@lowers("ARG_MAX", "ARG_MIN", on=REAL | BOOL)
def position_of_extreme(op: Op) -> Value:
    axis, torch_dtype = axis_of(op, op[1].item(), len(op[0].shape)), op.torch_dtype
    shape = op[0].shape
    is_maximum = op.node.op == "ARG_MAX"
    find = torch.argmax if is_maximum else torch.argmin
    op.leave_nan_to_litert(op[0])
    result = op.apply(lambda x: find(widened_for_min_max(x), axis).to(torch_dtype), op[0])
    spec = ArgExtreme(
        positions=prod(shape[:axis]), channels=prod(shape[axis + 1 :]), count=shape[axis], is_maximum=is_maximum
    )
    offer = KernelOption(spec, [op[0]])
    return op.offer(result, lambda: offer if op[0].dtype in BYTES and shape[axis] <= MAX_SUMMED else None)


@lowers("TOPK_V2", on=REAL)
def top_k(op: Op) -> list[Value]:
    require(len(op.outputs) == 2, f"it has {len(op.outputs)} outputs")
    k, index_type = op[1].item(), getattr(torch, op.outputs[1].dtype)
    op.check(0 <= k <= op[0].shape[-1], f"k is {k}, for {op[0].shape[-1]} values")
    op.leave_nan_to_litert(op[0])

    # `topk` orders ties freely, and LiteRT puts the earlier first.
    def largest(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = x.sort(dim=-1, descending=True, stable=True)
        return values[..., :k], indices[..., :k].to(index_type)

    return op.apply_many(largest, op[0])


@lowers("CUMSUM", on=_WIDE, half=Half.WIDENS)
def running_sum(op: Op) -> Value:
    axis = axis_of(op, op[1].item(), len(op[0].shape))
    exclusive, backwards = op.options["exclusive"], op.options["reverse"]

    def accumulate(x: torch.Tensor) -> torch.Tensor:
        x = x.flip(axis) if backwards else x
        if exclusive:
            x = functional.pad(x.movedim(axis, -1), (1, 0))[..., :-1].movedim(-1, axis)
        sums = x.cumsum(axis, dtype=x.dtype)
        return sums.flip(axis) if backwards else sums

    return op.apply(accumulate, op[0])


_WINDOW_FUNCTIONS: dict[int, Callable[..., torch.Tensor]] = {
    1: torch.add,
    2: torch.mul,
    3: torch.minimum,
    4: torch.maximum,
    5: torch.logical_and,
    6: torch.logical_or,
}


@lowers("REDUCE_WINDOW", on=FLOAT | INTEGER | BOOL, half=Half.WIDENS)
def reduce_window(op: Op) -> Value:
    function = op.options["reduce_function"]
    require(function in _WINDOW_FUNCTIONS, f"the reduce function is {function}")
    extent, strides, dilations = (op[position].ints() for position in (2, 3, 4))
    op.check(min(extent + strides + dilations) > 0, "a window, stride or dilation is not above 0")
    if _WINDOW_FUNCTIONS[function] in (torch.minimum, torch.maximum):
        op.leave_nan_to_litert(op[0])
    axes = list(zip(op[0].shape, extent, strides, dilations, strict=True))
    counts = [max((size - (length - 1) * dilation - 1) // stride + 1, 0) for size, length, stride, dilation in axes]
    taps = [
        [slice(tap * dilation, tap * dilation + count * stride, stride) for tap in range(length)]
        for (_, length, stride, dilation), count in zip(axes, counts, strict=True)
    ]

    def combine(x: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        windows = (x[index] for index in product(*taps))
        return reduce(_WINDOW_FUNCTIONS[function], windows, start.reshape(()).expand(counts)).to(x.dtype)

    return op.apply(combine, op[0], op[1])


@lowers("SOFTMAX", on=FLOAT, half=Half.FOLLOWS)
def softmax(op: Op) -> Value:
    beta = op.options["beta"]
    return op.apply(lambda x: (x if beta == 1 else x * beta).softmax(-1), op[0])


@lowers("LOG_SOFTMAX", on=FLOAT, half=Half.WIDENS)
def log_softmax(op: Op) -> Value:
    return op.apply(lambda x: x.log_softmax(-1), op[0])


@lowers("L2_NORMALIZATION", on=FLOAT, half=Half.WIDENS)
def l2_normalize(op: Op) -> Value:
    return op.apply(lambda x: functional.normalize(x, dim=-1, eps=1e-6), op[0])


@lowers("LOCAL_RESPONSE_NORMALIZATION", on=FLOAT, half=Half.WIDENS)
def local_response_normalize(op: Op) -> Value:
    """Normalisation over `radius` channels on both sides, as in TensorFlow and on phones.

    The reference kernel's window ends one channel short.
    """
    radius, bias, alpha, beta = (op.options[name] for name in ("radius", "bias", "alpha", "beta"))
    channels = np.arange(op[0].shape[-1])
    band = op.constant((abs(channels[:, None] - channels) <= radius).astype(op[0].dtype.numpy))
    return op.apply(lambda x, band: x * (bias + alpha * (x.square() @ band)) ** -beta, op[0], band)


@lowers("RFFT2D", on=FLOAT, half=Half.WIDENS)
def real_fft(op: Op) -> Value:
    lengths = op[1].ints()
    op.check(len(lengths) == 2 and min(lengths) > 0, f"the FFT lengths are {lengths}")
    return op.apply(lambda x: torch.fft.rfft2(x, lengths), op[0])
