"""Axes, indices, divisors and NaN, guarded so that a bad one fails its request and never the device."""

from collections.abc import Sequence
from math import inf

import torch

from litesplit.engine.options import Precision
from litesplit.engine.runtime.ops.context import Arg, KernelOption, Op, Operand, Value
from litesplit.engine.runtime.ops.torch_dtypes import FLOAT


def axis_of(op: Op, axis: int, rank: int) -> int:
    """The axis counted from the front. One that is out of range fails the request."""
    op.check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def guarded_indices(
    op: Op,
    indices: Operand | Value,
    limit: int | Sequence[int],
    what: str = "an index",
    offer: KernelOption | None = None,
) -> Value:
    """The indices as int64, clamped so that no kernel asserts. One that was out of range fails the request.

    A sequence gives the limit of each position along the last axis. `offer` can tell whether one was out of range.
    """
    limits = [limit] if isinstance(limit, int) else list(limit)
    op.check(min(limits, default=1) > 0 or 0 in indices.shape, f"{what} points into an axis of length 0")
    if isinstance(limit, int):
        safe = op.apply(lambda x: x.long().clamp(0, max(limit - 1, 0)), indices)
    else:
        last: Arg = op.constant([max(size - 1, 0) for size in limits])
        safe = op.apply(lambda x, last: torch.minimum(x.long().clamp(min=0), last), indices, last)
    allowed = f"0 to {limit - 1}" if isinstance(limit, int) else f"the shape {limits}"
    op.guard(torch.ne, safe, indices, message=f"{what} is outside {allowed}", offer=offer)
    return safe


def nonzero_divisor(op: Op, divisor: Operand) -> Value:
    """The divisor with each 0 replaced by 1. A 0 fails the request."""
    op.guard(lambda y: y == 0, divisor, message="a divisor is zero")
    return op.apply(lambda y: y + (y == 0), divisor)


def take(x: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
    """`x` indexed along one axis. It uses `index_select`, because indexing with a 0-d tensor reads it on the host."""
    return x.index_select(axis, indices.reshape(-1)).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def widened_for_min_max(x: torch.Tensor) -> torch.Tensor:
    """`x` widened to int32 if it holds bytes, for a maximum or minimum.

    Compiled for a CPU, those reductions of bytes also count zeros that are not in the data.
    """
    return x.int() if x.itemsize == 1 else x


def without_nan(op: Op, x: Operand, largest: bool) -> Value:
    """Under `exact`, `x` with each NaN as the `start_of` a maximum, or else of a minimum."""
    if op.precision is not Precision.EXACT or x.dtype not in FLOAT:
        return x.value
    start = start_of(x.value.tensor.dtype, largest)
    return op.apply(lambda x: x.nan_to_num(start, inf if largest else start, start if largest else -inf), x)


def start_of(dtype: torch.dtype, largest: bool) -> float:
    """The value that a maximum, or else a minimum, starts from in LiteRT."""
    if dtype is torch.bool:
        return not largest
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min if largest else limits.max
