"""Operators that read, make or change a shape, and leave the elements in their order."""

from math import prod

import numpy as np
import torch

from litesplit.engine.runtime.ops.context import Op, Value
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.guards import axis_of
from litesplit.engine.runtime.ops.torch_dtypes import REAL
from litesplit.engine.tflite.dtypes import DType, Shape


def reshaped(op: Op, shape: Shape) -> Value:
    return op[0].value if shape == op[0].shape else op.apply(lambda x: x.reshape(shape), op[0])


@lowers("SHAPE")
def shape_of(op: Op) -> Value:
    return op.constant(op[0].shape, op.output.dtype)


@lowers("RANK")
def rank_of(op: Op) -> Value:
    return op.constant(len(op[0].shape), DType.INT32)


@lowers("RESHAPE")
def reshape(op: Op) -> Value:
    size, given = prod(op[0].shape), op.optional(1)
    if given and given.dtype is DType.INT32 and len(given.shape) == 1:
        wanted = given.ints()
    else:
        # Old converters wrote [0] for a scalar.
        wanted = [] if op.options["new_shape"] in (None, (0,)) else list(op.options["new_shape"])
    shape = wanted
    if -1 in wanted:
        # Beside a 0, LiteRT infers the free dimension from the dimensions that are not 0.
        free = prod(n for n in op[0].shape if n or 0 not in wanted) // prod(n for n in wanted if n > 0)
        shape = [free if n == -1 else n for n in wanted]
    fits = wanted.count(-1) <= 1 and min(shape, default=0) >= 0 and prod(shape) == size
    op.check(fits, f"{list(op[0].shape)} cannot be reshaped to {wanted}")
    return reshaped(op, tuple(shape))


@lowers("EXPAND_DIMS")
def expand_dims(op: Op) -> Value:
    shape = op[0].shape
    axis = axis_of(op, op[1].item(), len(shape) + 1)
    return reshaped(op, (*shape[:axis], 1, *shape[axis:]))


@lowers("SQUEEZE")
def squeeze(op: Op) -> Value:
    shape = op[0].shape
    named = {axis_of(op, axis, len(shape)) for axis in op.options["squeeze_dims"] or ()}
    op.check(all(shape[axis] == 1 for axis in named), f"axes {sorted(named)} of {list(shape)} are not all 1")
    return reshaped(op, tuple(n for axis, n in enumerate(shape) if (axis not in named if named else n != 1)))


def sizes_from(op: Op, position: int) -> Shape:
    sizes = op[position].ints()
    op.check(min(sizes, default=0) >= 0, f"the shape {sizes} is negative")
    return tuple(sizes)


@lowers("BROADCAST_TO")
def broadcast_to(op: Op) -> Value:
    shape = sizes_from(op, 1)
    return op.apply(lambda x: x.expand(shape), op[0])


@lowers("BROADCAST_ARGS")
def broadcast_args(op: Op) -> Value:
    length = max(op[0].shape[0], op[1].shape[0])
    first, second = (
        op.apply(lambda x: torch.nn.functional.pad(x, (length - len(x), 0), value=1), x) for x in op.inputs
    )
    op.guard(lambda x, y: (x != y) & (x != 1) & (y != 1), first, second, message="the shapes do not broadcast")
    return op.apply(lambda x, y: torch.where(x == 1, y, x), first, second)


@lowers("FILL", by=1)
def fill(op: Op) -> Value:
    shape = sizes_from(op, 0)
    return op.apply(lambda value: value.reshape(()).expand(shape), op[1])


@lowers("ZEROS_LIKE")
def zeros_like(op: Op) -> Value:
    shape = op[0].shape
    return op.apply(lambda zero: zero.expand(shape), op.constant(0, op[0].dtype))


@lowers("RANGE", on=REAL, half=Half.WIDENS)
def number_range(op: Op) -> Value:
    start, limit, delta = (op[position].array().reshape(-1)[0] for position in range(3))
    op.check(delta != 0 and (limit >= start if delta > 0 else limit <= start), f"no range leads to {limit} by {delta}")
    if op[0].dtype.numpy.kind != "f":
        return op.apply(lambda: torch.arange(int(start), int(limit), int(delta), dtype=op.torch_dtype))
    # LiteRT adds the step again and again, and so accumulates rounding errors.
    increments = np.full(int(np.ceil(abs((limit - start) / delta))), delta)
    increments[:1] = start
    return op.constant(np.cumsum(increments, dtype=increments.dtype))
