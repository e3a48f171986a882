"""Rescaling a wide accumulator to the codes of a node's output."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from litesplit.engine.runtime.kernels.epilogue import Function, Lookup
from litesplit.engine.runtime.ops.context import Kernel, KernelOption, Op, Operand, Value
from litesplit.engine.runtime.ops.routines import fixed_point
from litesplit.engine.runtime.ops.routines.layers import ACTIVATION_RANGES, Unary
from litesplit.engine.runtime.ops.routines.quantization import round_half_away, scale_of, zero_point_of
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, TORCH_DTYPES, bounds
from litesplit.engine.tflite.dtypes import Array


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


def rescale_32(op: Op, sums: Value, real: Array, largest: float) -> Value:
    """The output's codes for whole-numbered `sums`, none beyond `largest`, times `real`.

    As in LiteRT, that is a rounding high multiply and then a rounding shift.
    """
    finish = to_codes(op)
    multiplier, shift = fixed_point.quantize_multiplier(real)
    if shift.max() > 0 or largest >= 2**31:
        wrapped = op.apply(lambda x: fixed_point.wrap(x.long()), sums)
        return op.apply(
            lambda *args: finish(fixed_point.multiply(*args)), wrapped, op.constant(multiplier), op.constant(shift)
        )

    return _rescale_in_one_shift(op, sums, multiplier, -shift)


def _rescale_in_one_shift(op: Op, sums: Value, multiplier: Array, right: Array) -> Value:
    """`rescale_32` with its two roundings merged into one shift, which is possible as both are floors.

    The second rounds ties away from zero, which takes 1 from a negative high product. Where a negative sum has a high
    product of 0, taking 1 changes nothing, and neither does it where the output's range ends at its zero point.
    """
    (lowest, highest), zero, torch_dtype = output_range(op), zero_point_of(op.output), op.torch_dtype
    # The zero point is added to the rounding nudge, if that leaves the sum within 63 bits.
    folded_zero = zero if abs(zero) << 31 + int(right.max()) < 1 << 60 else 0
    nudge = (1 << 30) + np.where(right > 0, 1 << 30 + right, 0) + (folded_zero << 31 + right)
    negative_nudge = None if lowest >= zero else op.constant(nudge - np.where(right > 0, 1 << 31, 0))

    def merged(sums: Tensor, multiplier: Tensor, nudge: Tensor, negative_nudge: Tensor | None, count: Tensor) -> Tensor:
        start = nudge if negative_nudge is None else torch.where(sums < 0, negative_nudge, nudge)
        scaled = torch.addcmul(start, sums.long(), multiplier) >> count
        return (scaled if folded_zero == zero else scaled + zero).clamp(lowest, highest).to(torch_dtype)

    return op.apply(merged, sums, op.constant(multiplier), op.constant(nudge), negative_nudge, op.constant(31 + right))


def rescale_64(op: Op, sums: Value, real: Array) -> Value:
    """The output's codes for 64-bit `sums` times `real`, with a 15-bit multiplier and one rounding."""
    finish = to_codes(op)
    multiplier, count = fixed_point.narrow_multiplier(*fixed_point.quantize_multiplier(real))

    def rescale(sums: Tensor, multiplier: Tensor, half: Tensor, count: Tensor) -> Tensor:
        return finish(fixed_point.wrap((sums.long() * multiplier + half) >> count))

    return op.apply(rescale, sums, *map(op.constant, (multiplier, 1 << np.maximum(count - 1, 0), count)))


def rescale_in_doubles(op: Op, sums: Value, real: Array) -> Value:
    """The output's codes for `sums` times `real` in float64, as the reference FULLY_CONNECTED computes them."""
    finish = to_codes(op)
    return op.apply(lambda sums, real: finish(round_half_away(sums.double() * real)), sums, op.constant(real))


def elementwise(op: Op, kernel: Kernel, *operands: Operand, formula: Function | None = None) -> Value:
    """Apply `kernel` to the operands, through a lookup table if they are one or two 8-bit tensors.

    The table replaces the kernel's dozens of passes. Our own kernels read it too, unless they have a `formula`.
    """
    if any(operand.dtype not in BYTES for operand in operands):
        return op.apply(kernel, *operands)

    def position(x: Tensor, y: Tensor | None = None) -> Tensor:
        """The index of these codes in the table. A negative one counts from the end."""
        return x.long() if y is None else torch.add(y, x.long(), alpha=256)

    def tabulate() -> Tensor:
        ranges = (torch.arange(256).to(TORCH_DTYPES[operand.dtype]) for operand in operands)
        codes = [axis.flatten() for axis in torch.meshgrid(*ranges, indexing="ij")]
        results: Tensor = kernel(*codes)
        return torch.empty_like(results).index_put_((position(*codes),), results)

    def look_up(table: Tensor, *codes: Tensor) -> Tensor:
        positions = position(*codes)
        return table[positions.reshape(-1)].reshape(positions.shape)

    table = op.prepare(tabulate, key=operands[0].spec)
    offer = (
        KernelOption(formula, operands)
        if formula
        else KernelOption(Lookup(is_binary=len(operands) == 2), operands, table)
    )
    return op.offer(op.apply(look_up, table, *operands), lambda: offer)
