"""Rescaling a wide accumulator to the codes of a node's output."""

from typing import Any

import numpy as np
import torch

from litesplit.engine.runtime.ops.context import Op, Operand
from litesplit.engine.runtime.ops.routines import fixed_point
from litesplit.engine.runtime.ops.routines.layers import ACTIVATION_RANGES, Unary
from litesplit.engine.runtime.ops.routines.quantization import scale_of, zero_point_of
from litesplit.engine.runtime.ops.torch_dtypes import bounds


def output_range(op: Op, fused: bool = True) -> tuple[int, int]:
    """The lowest and highest code that the output's type and the fused activation allow."""
    lowest, highest = bounds(op.output.dtype)
    limits = ACTIVATION_RANGES.get(op.activation) if fused else None
    if limits is None:
        return lowest, highest

    def code(real: int) -> int:
        scaled = float(np.clip(np.float32(real) / np.float32(scale_of(op.output)), -(2**31), 2**31))
        return zero_point_of(op.output) + int(scaled + np.copysign(0.5, scaled))

    return max(lowest, code(limits[0])), highest if limits[1] is None else min(highest, code(limits[1]))


def to_codes(op: Op, fused: bool = True) -> Unary:
    """A function that adds the output's zero point, clamps to `output_range` and casts to the output's type."""
    (lowest, highest), zero, torch_dtype = output_range(op, fused), zero_point_of(op.output), op.torch_dtype
    return lambda scaled: (scaled + zero if zero else scaled).clamp(lowest, highest).to(torch_dtype)


def minus_zero_point(operand: Operand, dtype: torch.dtype = torch.int64) -> Unary:
    """A function that casts the operand's codes to `dtype` and subtracts their zero point."""
    zero = zero_point_of(operand.spec)
    if zero and dtype is torch.float32:
        # Subtracting a float also casts to float32, in one pass.
        return lambda x: x - float(zero)
    return (lambda x: x.to(dtype) - zero) if zero else lambda x: x.to(dtype)


def rescaler(real: Any) -> Unary:
    """A function that multiplies int32 values by one real number, in fixed point as LiteRT does."""
    multiplier, shift = fixed_point.scalar_multiplier(real)
    return lambda x: fixed_point.multiply(x, multiplier, shift)
