"""Operators that compute each element from the same element of their inputs."""

from collections.abc import Set
from functools import reduce

import numpy as np
import torch
from torch.nn import functional

from litesplit.engine.options import Precision
from litesplit.engine.runtime.kernels.epilogue import Dequantize, Real
from litesplit.engine.runtime.ops.context import Kernel, KernelOption, Op, Value, require
from litesplit.engine.runtime.ops.offers.floats import activated, offer_real
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.guards import nonzero_divisor
from litesplit.engine.runtime.ops.routines.layers import activation, identity
from litesplit.engine.runtime.ops.routines.quantization import dequantized, is_quantized, quantized, round_half_away
from litesplit.engine.runtime.ops.torch_dtypes import (
    ANY,
    BOOL,
    BYTES,
    COMPLEX,
    FLOAT,
    INTEGER,
    NARROW,
    REAL,
    TORCH_DTYPES,
    UNSIGNED,
    bit_cast,
    bounds,
)
from litesplit.engine.tflite.dtypes import DType

COMPARISONS = {
    "EQUAL": torch.eq,
    "NOT_EQUAL": torch.ne,
    "LESS": torch.lt,
    "LESS_EQUAL": torch.le,
    "GREATER": torch.gt,
    "GREATER_EQUAL": torch.ge,
}


def lowers_directly(
    name: str,
    kernel: Kernel,
    arity: int,
    on: Set[DType] = FLOAT,
    half: Half = Half.FOLLOWS,
    epilogue: Real | None = None,
) -> None:
    """Register an operator that is one torch function of its first `arity` inputs."""

    @lowers(name, on=on, half=half)
    def lowering(op: Op) -> Value:
        operands = [op[position] for position in range(arity)]
        result = op.apply(kernel, *operands)
        return offer_real(op, result, epilogue, *operands) if epilogue else result


lowers_directly("ABS", torch.abs, 1, REAL)
lowers_directly("CEIL", torch.ceil, 1)
lowers_directly("COS", torch.cos, 1)
lowers_directly("ELU", functional.elu, 1)
lowers_directly("EXP", torch.exp, 1, half=Half.WIDENS)
lowers_directly("FLOOR", torch.floor, 1)
lowers_directly("HARD_SWISH", functional.hardswish, 1, epilogue=Real("HARD_SWISH"))
lowers_directly("LOG", torch.log, 1, half=Half.WIDENS)
lowers_directly("LOGICAL_NOT", torch.logical_not, 1, BOOL)
lowers_directly("LOGISTIC", torch.sigmoid, 1, epilogue=Real("LOGISTIC"))
lowers_directly("NEG", torch.neg, 1, REAL)
lowers_directly("RELU", torch.relu, 1, epilogue=Real(lowest=0))
lowers_directly("RELU6", functional.relu6, 1, epilogue=Real(lowest=0, highest=6))
lowers_directly("RELU_0_TO_1", lambda x: x.clamp(0, 1), 1, epilogue=Real(lowest=0, highest=1))
lowers_directly("RELU_N1_TO_1", lambda x: x.clamp(-1, 1), 1, epilogue=Real(lowest=-1, highest=1))
lowers_directly("ROUND", torch.round, 1)
lowers_directly("RSQRT", torch.rsqrt, 1, half=Half.WIDENS)
lowers_directly("SIGN", lambda x: torch.where(x != x, x, x.sign()) if x.is_floating_point() else x.sign(), 1, REAL)
lowers_directly("SIN", torch.sin, 1)
lowers_directly("SQRT", torch.sqrt, 1, epilogue=Real("SQRT"))
lowers_directly("SQUARE", torch.square, 1, half=Half.WIDENS)
lowers_directly("TANH", torch.tanh, 1)
lowers_directly("COMPLEX_ABS", torch.abs, 1, COMPLEX, Half.WIDENS)
lowers_directly("IMAG", torch.imag, 1, COMPLEX, Half.WIDENS)
lowers_directly("REAL", torch.real, 1, COMPLEX, Half.WIDENS)
lowers_directly("ATAN2", torch.atan2, 2)
lowers_directly("BITWISE_XOR", torch.bitwise_xor, 2, INTEGER | UNSIGNED)
lowers_directly("LOGICAL_AND", torch.logical_and, 2, BOOL)
lowers_directly("LOGICAL_OR", torch.logical_or, 2, BOOL)
lowers_directly("POW", torch.pow, 2, half=Half.WIDENS)
lowers_directly("SQUARED_DIFFERENCE", lambda x, y: (x - y).square(), 2, FLOAT | {DType.INT32}, Half.WIDENS)
lowers_directly("SELECT_V2", torch.where, 3, BOOL, Half.MOVES)
for _name, _kernel in COMPARISONS.items():
    lowers_directly(_name, _kernel, 2, REAL | BOOL)

_ARITHMETIC: dict[str, Kernel] = {"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul, "DIV": torch.div}
_UNQUANTIZED = frozenset({DType.INT16, DType.INT32, DType.INT64})


@lowers("ADD", "SUB", on=FLOAT | _UNQUANTIZED, half=Half.FOLLOWS)
@lowers("MUL", on=FLOAT | _UNQUANTIZED | COMPLEX, half=Half.FOLLOWS)
@lowers("DIV", on=FLOAT, half=Half.FOLLOWS)
def arithmetic(op: Op) -> Value:
    kernel, activate = _ARITHMETIC[op.node.op], activation(op)
    result = op.apply(kernel if activate is identity else lambda x, y: activate(kernel(x, y)), op[0], op[1])
    return offer_real(op, result, activated(op, op.node.op), op[0], op[1])


@lowers("MAXIMUM", "MINIMUM", on=REAL, half=Half.FOLLOWS)
def extreme_of_two(op: Op) -> Value:
    """Under `exact` the result is the second operand wherever either is NaN, as in LiteRT."""
    is_maximum = op.node.op == "MAXIMUM"
    if op.precision is not Precision.EXACT or op[0].dtype not in FLOAT:
        return op.apply(torch.maximum if is_maximum else torch.minimum, op[0], op[1])
    if op[1].known and not op[1].value.tensor.isnan().any():
        return op.apply(torch.fmax if is_maximum else torch.fmin, op[0], op[1])
    return op.apply(lambda x, y: torch.where(x > y if is_maximum else x < y, x, y), op[0], op[1])


@lowers("MUL", on={DType.UINT32})
def multiply_unsigned(op: Op) -> Value:
    require(not op.activation, "uint32 takes no fused activation")
    return op.apply(lambda x, y: x * y & 0xFFFFFFFF, op[0], op[1])


def _integer_division(divisor: Value, mode: str) -> Kernel:
    if divisor.known and not (divisor.tensor == -1).any():
        return lambda x, y: torch.div(x, y, rounding_mode=mode)

    # The lowest integer over -1 traps on x86, so that divisor never reaches the division.
    def divide(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        minus_one = y == -1
        return torch.where(minus_one, -x, torch.div(x, torch.where(minus_one, 1, y), rounding_mode=mode))

    return divide


@lowers("DIV", on={DType.INT32})
def divide_integers(op: Op) -> Value:
    activate, divisor = activation(op), nonzero_divisor(op, op[1])
    divide = _integer_division(divisor, "trunc")
    return op.apply(lambda x, y: activate(divide(x, y)), op[0], divisor)


@lowers("FLOOR_DIV", on=REAL, half=Half.WIDENS)
def floor_divide(op: Op) -> Value:
    divisor = nonzero_divisor(op, op[1])
    if op[0].dtype in FLOAT:
        return op.apply(lambda x, y: (x.double() / y.double()).floor().to(x.dtype), op[0], divisor)
    return op.apply(_integer_division(divisor, "floor"), op[0], divisor)


@lowers("FLOOR_MOD", on=REAL, half=Half.WIDENS)
def floor_modulo(op: Op) -> Value:
    if op[0].dtype in FLOAT:
        return op.apply(torch.remainder, op[0], op[1])
    return op.apply(lambda x, y: x.remainder(torch.where(y == -1, 1, y)), op[0], nonzero_divisor(op, op[1]))


@lowers("POW", on={DType.INT32})
def power_of_integers(op: Op) -> Value:
    op.guard(lambda y: y < 0, op[1], message="an integer exponent is negative")
    return op.apply(lambda x, y: x.pow(y.clamp(min=0)), op[0], op[1])


@lowers("RIGHT_SHIFT", on=INTEGER | UNSIGNED)
def right_shift(op: Op) -> Value:
    max_shift = op[0].dtype.bits - 1
    return op.apply(lambda x, y: x >> y.clamp(0, max_shift), op[0], op[1])


@lowers("ADD_N", on=FLOAT | {DType.INT32}, half=Half.FOLLOWS)
def add_all(op: Op) -> Value:
    return op.apply(lambda *terms: reduce(torch.add, terms), *op.inputs)


@lowers("LEAKY_RELU", on=FLOAT, half=Half.FOLLOWS)
def leaky_relu(op: Op) -> Value:
    slope = op.options["alpha"]
    result = op.apply(lambda x: functional.leaky_relu(x, slope), op[0])
    return offer_real(op, result, Real("LEAKY_RELU", slope=slope), op[0])


@lowers("PRELU", on=FLOAT, half=Half.FOLLOWS)
def prelu(op: Op) -> Value:
    x, slope = op[0], op[1]
    if len(x.shape) >= max(2, len(slope.shape)) and np.prod(slope.shape) == x.shape[-1] == (*[1], *slope.shape)[-1]:
        slopes = op.prepare(torch.flatten, slope)
        result = op.apply(lambda x, a: functional.prelu(x.movedim(-1, 1), a).movedim(1, -1), x, slopes)
    else:
        result = op.apply(lambda x, a: torch.where(x >= 0, x, x * a), x, slope)
    return offer_real(op, result, Real("PRELU"), x, slope)


@lowers("GELU", on=FLOAT, half=Half.FOLLOWS)
def gelu(op: Op) -> Value:
    approximate = "tanh" if op.options["approximate"] else "none"
    return op.apply(lambda x: functional.gelu(x, approximate=approximate), op[0])


@lowers("SELECT", on=BOOL)
def select(op: Op) -> Value:
    """SELECT, where a condition of rank 1 picks whole rows."""
    condition, rank = op[0], len(op[1].shape)
    shape = (-1, *[1] * (rank - 1)) if len(condition.shape) == 1 and rank > 1 else condition.shape
    return op.apply(lambda mask, x, y: torch.where(mask.reshape(shape), x, y), condition, op[1], op[2])


@lowers("QUANTIZE", on=FLOAT, half=Half.NEVER)
def quantize(op: Op) -> Value:
    output = op.output
    require(output.quantization and output.dtype in NARROW, f"no lowering gives {output.dtype} without a scale")
    return quantized(op, op[0], output)


@lowers("DEQUANTIZE", on=ANY - BOOL - COMPLEX)
def dequantize(op: Op) -> Value:
    source, torch_dtype = op[0], op.torch_dtype
    require(source.dtype is DType.FLOAT16 or is_quantized(source.spec), f"{source.dtype} input has no scale")
    real = source.value if source.dtype is DType.FLOAT16 else dequantized(op, source)
    return real if real.tensor.dtype is torch_dtype else op.apply(lambda x: x.to(torch_dtype), real)


@lowers("DENSIFY")
def densify(op: Op) -> Value:
    """DENSIFY returns its input, because constants are made dense as they are read."""
    return op[0].value


@lowers("CAST", on=ANY - {DType.UINT64}, half=Half.WIDENS)
def cast(op: Op) -> Value:
    source, target, torch_dtype = op[0].dtype, op.output.dtype, op.torch_dtype
    require(target is not DType.UINT64, "uint64 arithmetic is not lowered")

    def convert(x: torch.Tensor) -> torch.Tensor:
        if source in COMPLEX and target not in COMPLEX:
            x = x.real
        if x.is_floating_point() and target in INTEGER | UNSIGNED:
            return _saturated(x, target)
        return x.to(torch_dtype) & bounds(target)[1] if target in UNSIGNED else x.to(torch_dtype)

    has_kernel = source in BYTES | {DType.INT32} and target is DType.FLOAT32
    return op.offer(op.apply(convert, op[0]), lambda: KernelOption(Dequantize(), [op[0]]) if has_kernel else None)


def _saturated(x: torch.Tensor, target: DType) -> torch.Tensor:
    """Floats cast to an integer type and clamped to its range. NaN becomes the highest value, as in LiteRT."""
    lowest, highest = bounds(target)
    real = (x.float() if target.bits < 32 else x.double()).nan_to_num(float(highest))
    if target is not DType.INT64:
        return real.clamp(lowest, highest).to(TORCH_DTYPES[target])
    return torch.where(real >= 2.0**63, highest, real.clamp(float(lowest), np.nextafter(2.0**63, 0)).long())


@lowers("BITCAST", on=REAL | UNSIGNED, half=Half.WIDENS)
def bitcast(op: Op) -> Value:
    source, target = op[0].dtype, op.output.dtype
    shape = op[0].shape
    require(target in REAL | UNSIGNED, f"no lowering gives {target}")
    signed = {DType.UINT16: torch.int16, DType.UINT32: torch.int32}
    if source.bits != target.bits:
        shape = (*shape, source.bits // target.bits) if source.bits > target.bits else shape[:-1]

    def reinterpret(x: torch.Tensor) -> torch.Tensor:
        stored = x.to(signed.get(source, x.dtype)).reshape(-1)
        result = bit_cast(stored, signed.get(target, TORCH_DTYPES[target])).reshape(shape)
        return result.to(TORCH_DTYPES[target]) & bounds(target)[1] if target in UNSIGNED else result

    return op.apply(reinterpret, op[0])


@lowers("BUCKETIZE", on=REAL, half=Half.WIDENS)
def bucketize(op: Op) -> Value:
    boundaries = op.constant(op.options["boundaries"] or (), DType.FLOAT32)
    return op.apply(lambda x, edges: (~(x[..., None] < edges)).sum(-1, dtype=torch.int32), op[0], boundaries)


@lowers("FAKE_QUANT", on=FLOAT, half=Half.WIDENS)
def fake_quantize(op: Op) -> Value:
    require(not op.options["narrow_range"], "narrow_range is set")
    require(op.options["max"] > op.options["min"], f"the range {op.options['min']} to {op.options['max']} is empty")
    lowest, highest_code = np.float32(op.options["min"]), np.float32((1 << min(max(op.options["num_bits"], 1), 30)) - 1)
    scale = (np.float32(op.options["max"]) - lowest) / highest_code
    zero = np.floor(np.clip(-lowest / scale, 0, highest_code) + np.float32(0.5))
    start, end, step, inverse = (
        float(value) for value in (-zero * scale, (highest_code - zero) * scale, scale, 1 / scale)
    )
    return op.apply(
        lambda x: round_half_away((x.nan_to_num(start).clamp(start, end) - start) * inverse) * step + start, op[0]
    )
