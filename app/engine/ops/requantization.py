"""From a wide accumulator to the codes of a node's output."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from app.engine.dtypes import Array
from app.engine.ops import fixed_point
from app.engine.ops.carriers import bounds
from app.engine.ops.context import Op, Operand, Value
from app.engine.ops.quantization import round_half_away, scale_of, zero_point_of
from app.engine.ops.shared import ACTIVATION_RANGES, Unary
from app.engine.precision import Precision


def output_range(op: Op, fused: bool = True) -> tuple[int, int]:
    """The codes that the output's type and the fused activation leave."""
    lowest, highest = bounds(op.output.dtype)
    limits = ACTIVATION_RANGES.get(op.options.get("fused_activation_function", 0)) if fused else None
    if limits is None:
        return lowest, highest

    def code(real: int) -> int:
        levels = float(np.clip(np.float32(real) / np.float32(scale_of(op.output)), -(2**31), 2**31))
        return zero_point_of(op.output) + int(levels + np.copysign(0.5, levels))

    return max(lowest, code(limits[0])), highest if limits[1] is None else min(highest, code(limits[1]))


def to_codes(op: Op, fused: bool = True) -> Unary:
    """Takes levels counted from the zero point."""
    (lowest, highest), zero, carrier = output_range(op, fused), zero_point_of(op.output), op.carrier
    return lambda levels: (levels + zero if zero else levels).clamp(lowest, highest).to(carrier)


def centred(operand: Operand, dtype: torch.dtype = torch.int64) -> Unary:
    """Gives levels counted from the zero point."""
    zero = zero_point_of(operand.spec)
    return (lambda x: x.to(dtype) - zero) if zero else lambda x: x.to(dtype)


def rescaler(real: Any) -> Unary:
    """Multiplies int32 levels by one real number, as LiteRT does."""
    multiplier, shift = fixed_point.scalar_multiplier(real)
    return lambda x: fixed_point.multiply(x, multiplier, shift)


def rescale_32(op: Op, sums: Value, real: Array, largest: float) -> Value:
    """Whole-numbered `sums`, none beyond `largest`, times `real`: a rounding high multiply, then a rounding shift."""
    finish = to_codes(op)
    if op.precision is not Precision.EXACT:
        return _rescale_freely(op, sums, real)
    multiplier, shift = fixed_point.quantize_multiplier(real)
    if shift.max() > 0 or largest >= 2**31:
        wrapped = op.apply(lambda x: fixed_point.wrap(x.long()), sums)
        return op.apply(
            lambda *args: finish(fixed_point.multiply(*args)), wrapped, op.constant(multiplier), op.constant(shift)
        )

    # Both roundings are floors, so they merge into one shift. The second rounds ties away from zero, which takes 1
    # from a negative high product. Where a negative sum has a high product of 0, taking 1 changes nothing.
    def merged(sums: Tensor, multiplier: Tensor, nudge: Tensor, tie: Tensor, count: Tensor) -> Tensor:
        x = sums.long()
        return finish((x * multiplier + nudge + (x >> 63 & tie)) >> count)

    right = -shift
    nudge = (1 << 30) + np.where(right > 0, 1 << 30 + right, 0)
    return op.apply(
        merged, sums, *map(op.constant, (multiplier, nudge, np.where(right > 0, -(1 << 31), 0), 31 + right))
    )


def rescale_64(op: Op, sums: Value, real: Array) -> Value:
    if op.precision is not Precision.EXACT:
        return _rescale_freely(op, sums, real)
    finish = to_codes(op)
    multiplier, count = fixed_point.narrow_multiplier(*fixed_point.quantize_multiplier(real))

    def rescale(sums: Tensor, multiplier: Tensor, half: Tensor, count: Tensor) -> Tensor:
        return finish(fixed_point.wrap((sums.long() * multiplier + half) >> count))

    return op.apply(rescale, sums, *map(op.constant, (multiplier, 1 << np.maximum(count - 1, 0), count)))


def rescale_in_doubles(op: Op, sums: Value, real: Array) -> Value:
    """The reference FULLY_CONNECTED uses no fixed point at all."""
    if op.precision is not Precision.EXACT:
        return _rescale_freely(op, sums, real)
    finish = to_codes(op)
    return op.apply(lambda sums, real: finish(round_half_away(sums.double() * real)), sums, op.constant(real))


def _rescale_freely(op: Op, sums: Value, real: Array) -> Value:
    finish = to_codes(op)
    return op.apply(lambda sums, real: finish((sums * real).round()), sums, op.constant(real.astype(np.float32)))
