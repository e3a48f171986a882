"""Integer arithmetic, comparisons, conversions and unary functions."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from litesplit.engine.litert.interpreter import LITERT_ERRORS, invoke, open_interpreter, open_without_delegates
from litesplit.engine.options import Precision
from litesplit.engine.runtime.kernels.epilogue import Function, IntegerArithmetic, Lookup
from litesplit.engine.runtime.ops.context import Kernel, KernelOption, Op, Operand, Refused, Value, require
from litesplit.engine.runtime.ops.families.elementwise import COMPARISONS
from litesplit.engine.runtime.ops.families.movement import concatenated
from litesplit.engine.runtime.ops.offers.integers import MAX_LEFT_SHIFT
from litesplit.engine.runtime.ops.registry import lowers
from litesplit.engine.runtime.ops.routines import fixed_point
from litesplit.engine.runtime.ops.routines.guards import take
from litesplit.engine.runtime.ops.routines.layers import Unary
from litesplit.engine.runtime.ops.routines.quantization import are_bytes, round_half_away, scale_of, zero_point_of
from litesplit.engine.runtime.ops.routines.requantization import minus_zero_point, output_range, rescaler, to_codes
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, NARROW, TORCH_DTYPES, bounds, to_torch
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Graph, TfliteModel
from litesplit.engine.tflite.writer import write_model


def _tabulated(op: Op, kernel: Kernel, *operands: Operand, formula: Function | None = None) -> Value:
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
    by_table = KernelOption(Lookup(is_binary=len(operands) == 2), operands, table)
    result = op.apply(look_up, table, *operands)
    return op.offer(result, lambda: KernelOption(formula, operands) if formula else by_table)


def _scales(op: Op) -> tuple[float, float, float]:
    scales = scale_of(op[0].spec), scale_of(op[1].spec), scale_of(op.output)
    require(min(scales) > 0, f"a scale is {min(scales)}")
    return scales


def _onto_common_scale(op: Op, headroom: int) -> tuple[Unary, Unary, float]:
    """Functions that bring each operand to twice the larger scale, with `headroom` more bits, and that scale."""
    first, second, _ = _scales(op)
    common = 2 * max(first, second)

    def converter(operand: Operand, scale: float) -> Unary:
        centre, rescale = minus_zero_point(operand), rescaler(scale / common)
        return lambda x: rescale(centre(x) << headroom)

    return converter(op[0], first), converter(op[1], second), common


def _power_of_two(scale: float) -> int | None:
    exponent = round(np.log2(scale))
    return exponent if abs(np.log2(scale) - exponent) < 1e-3 else None


@lowers("ADD", "SUB", on=NARROW, quantized=True)
def add(op: Op) -> Value:
    combine = torch.add if op.node.op == "ADD" else torch.sub
    finish = to_codes(op)
    scales = _scales(op)
    is_16_bit = op[0].dtype is DType.INT16
    exponents = [_power_of_two(scale) for scale in scales]
    if is_16_bit and op.precision is not Precision.EXACT:
        first, second = (minus_zero_point(op[position], torch.float32) for position in (0, 1))
        a, b = (scale / scales[2] for scale in scales[:2])
        return op.apply(lambda x, y: finish(combine(first(x) * a, second(y), alpha=b).round()), op[0], op[1])
    if is_16_bit and op.options["pot_scale_int16"] and None not in exponents:
        x_shift, y_shift = ((exponents[2] or 0) - (exponent or 0) for exponent in exponents[:2])
        require(min(x_shift, y_shift) == 0, f"the power-of-two scales {exponents} need a shift to the left")
        shift = fixed_point.shift_right
        return op.apply(lambda x, y: finish(combine(shift(x.long(), x_shift), shift(y.long(), y_shift))), op[0], op[1])
    headroom = 15 if is_16_bit else 20
    first, second, common = _onto_common_scale(op, headroom)
    rescale = rescaler(real := common / ((1 << headroom) * scales[2]))
    formula = _formula(op, real, (scales[0] / common, scales[1] / common), headroom)
    return _tabulated(op, lambda x, y: finish(rescale(combine(first(x), second(y)))), op[0], op[1], formula=formula)


def _formula(op: Op, result: float, terms: tuple[float, ...] = (), headroom: int = 0) -> IntegerArithmetic | None:
    """The arithmetic as our kernels compute it, which is faster than a lookup in 64 KiB. None if they cannot."""
    multiplier = fixed_point.scalar_multiplier(result)
    if multiplier[1] > MAX_LEFT_SHIFT or not are_bytes(op[0].spec, op[1].spec, op.output):
        return None
    return IntegerArithmetic(
        name=op.node.op,
        zeros=(zero_point_of(op[0].spec), zero_point_of(op[1].spec)),
        multipliers=tuple(map(fixed_point.scalar_multiplier, terms)),
        headroom=headroom,
        result=multiplier,
        zero=zero_point_of(op.output),
        limits=output_range(op),
    )


@lowers("SQUARED_DIFFERENCE", on={DType.INT8}, quantized=True)
def squared_difference(op: Op) -> Value:
    first, second, common = _onto_common_scale(op, 7)
    finish, rescale = to_codes(op), rescaler(common * common / ((1 << 14) * scale_of(op.output)))
    return _tabulated(op, lambda x, y: finish(rescale((first(x) - second(y)).square())), op[0], op[1])


@lowers("MUL", on=NARROW, quantized=True)
def multiply(op: Op) -> Value:
    a, b, result = _scales(op)
    finish = to_codes(op)
    if op.output.dtype is not op[0].dtype:
        # 16 bits to 8, as inside an old LSTM: both are taken for fractions, whatever their scales.
        def fractions(x: Tensor, y: Tensor) -> Tensor:
            return finish(fixed_point.shift_right(fixed_point.high_mul(x.long(), y.long(), 16).clamp(max=0x7FFF), 8))

        return op.apply(fractions, op[0], op[1])
    first, second = minus_zero_point(op[0]), minus_zero_point(op[1])
    rescale = rescaler(a * b / result)
    formula = _formula(op, a * b / result)
    return _tabulated(op, lambda x, y: finish(rescale(first(x) * second(y))), op[0], op[1], formula=formula)


@lowers("DIV", on=NARROW, quantized=True)
def divide(op: Op) -> Value:
    a, b, result = _scales(op)
    first, second = minus_zero_point(op[0]), minus_zero_point(op[1])
    finish = to_codes(op)
    multiplier, shift = fixed_point.scalar_multiplier(a / (b * result))
    zero = zero_point_of(op[1].spec)
    op.guard(lambda y: y == zero, op[1], message="a divisor is zero")

    def quotient(x: Tensor, y: Tensor) -> Tensor:
        divisor = second(y)
        dividend = first(x) * divisor.sign()
        inverse, inverse_shift = fixed_point.reciprocal(divisor.abs().clamp(min=1), 31)
        headroom = 31 - fixed_point.bit_length(dividend ^ dividend >> 63)
        unscaled = fixed_point.high_mul(fixed_point.wrap(dividend << headroom), inverse)
        scaled, count = fixed_point.high_mul(unscaled, multiplier), (inverse_shift + headroom - shift).clamp(min=0)
        # For a tiny quotient LiteRT shifts an int32 by 32 or more, which x86 and ARM alike take modulo 32.
        overshifted = (scaled >> (count & 31)) + (scaled >= 0)
        return finish(torch.where(count < 32, fixed_point.shift_right(scaled, count & 31), overshifted))

    return _tabulated(op, quotient, op[0], op[1])


@lowers("PRELU", on=NARROW, quantized=True)
def prelu(op: Op) -> Value:
    a, slope, result = _scales(op)
    finish = to_codes(op)
    first, second = minus_zero_point(op[0]), minus_zero_point(op[1])
    above, below = rescaler(a / result), rescaler(a * slope / result)

    def rectify(x: Tensor, slopes: Tensor) -> Tensor:
        centred = first(x)
        return finish(torch.where(centred >= 0, above(centred), below(centred * second(slopes))))

    return _tabulated(op, rectify, op[0], op[1])


@lowers(*COMPARISONS, on=BYTES, quantized=True)
def compare(op: Op) -> Value:
    def comparable(operand: Operand) -> Value:
        centre, rescale = minus_zero_point(operand), rescaler(scale_of(operand.spec))
        return op.apply(lambda x: rescale(centre(x) << 8), operand)

    return op.apply(COMPARISONS[op.node.op], comparable(op[0]), comparable(op[1]))


@lowers("QUANTIZE", on=NARROW | {DType.INT32}, quantized=True)
def requantize(op: Op) -> Value:
    centre, finish = minus_zero_point(op[0]), to_codes(op)
    require(scale_of(op.output) > 0, f"the scale is {scale_of(op.output)}")
    rescale = rescaler(scale_of(op[0].spec) / scale_of(op.output))
    return _tabulated(op, lambda x: finish(rescale(centre(x))), op[0])


@lowers("CONCATENATION", on={DType.UINT8}, quantized=True)
def concatenate(op: Op) -> Value:
    """CONCATENATION of uint8, the only type whose parts may have scales of their own."""
    scale, zero = scale_of(op.output), zero_point_of(op.output)
    finish = to_codes(op, fused=False)

    def on_output_scale(part: Operand) -> Operand | Value:
        if (scale_of(part.spec), zero_point_of(part.spec)) == (scale, zero):
            return part
        ratio = np.float32(scale_of(part.spec)) * (1 / np.float32(scale))
        factor, offset = float(ratio), float(np.float32(-zero_point_of(part.spec)) * ratio)
        return _tabulated(op, lambda x: finish(round_half_away(x.float() * factor + offset)), part)

    return concatenated(op, [on_output_scale(part) for part in op.inputs])


_UNARY = (
    *("ABS", "ELU", "EXP", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC", "NEG"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "RSQRT", "SQRT", "TANH"),
)
# LiteRT fails the whole run on a negative operand of these.
_NOT_NEGATIVE = ("RSQRT", "SQRT")


def _table_from_litert(op: Op, codes: Array) -> Tensor:
    tensors = tuple(replace(t, shape=codes.shape, shape_signature=None, data=None) for t in (op[0].spec, op.output))
    node = replace(op.node, inputs=(0,), outputs=(1,), version=1)
    content = write_model(TfliteModel((Graph(tensors=tensors, nodes=(node,), inputs=(0,), outputs=(1,)),)))
    try:
        # ELU has only one kernel, which the reference set leaves out.
        interpreter = open_without_delegates(content) if node.op == "ELU" else open_interpreter(content, reference=True)
        interpreter.allocate_tensors()
        return to_torch(invoke(interpreter, [0], [codes], [1])[0])
    except LITERT_ERRORS as error:
        raise Refused(f"LiteRT has no {op[0].dtype} form with these scales") from error


@lowers(*_UNARY, on=NARROW, quantized=True)
def unary(op: Op) -> Value:
    """A lookup in a table, which LiteRT's own reference kernel fills at load time."""
    require(scale_of(op[0].spec) > 0 and scale_of(op.output) > 0, "a scale is not above 0")
    (lowest, highest), zero = bounds(op[0].dtype), zero_point_of(op[0].spec)
    codes = np.arange(lowest, highest + 1)
    if op.node.op in _NOT_NEGATIVE:
        op.guard(lambda x: x < zero, op[0], message="an operand is negative")
        codes = np.maximum(codes, zero)
    table = op.prepare(lambda: _table_from_litert(op, codes.astype(op[0].dtype.numpy)))
    result = op.apply(lambda x, table: take(table, 0, x.int() - lowest), op[0], table)
    return op.offer(result, lambda: KernelOption(Lookup(lowest), [op[0]], table) if op[0].dtype in BYTES else None)
