"""Lowering one node: the checks that all operators share, the choice of variant, and the float type to compute in.

Under `fp16`, as on a phone's GPU, quantised tensors stay floats that are rounded to the quantisation step. Each also
has its integer codes, which cost nothing unless something reads them: a stage drops unread steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import hardtanh_

from litesplit.engine.options import Precision
from litesplit.engine.runtime.ops.context import Op, Operand, Refused, Value, require
from litesplit.engine.runtime.ops.registry import LEFT_TO_LITERT, Half, LoweringVariant, variants
from litesplit.engine.runtime.ops.routines.quantization import Codes, dequantized, is_quantized, quantized
from litesplit.engine.runtime.ops.torch_dtypes import TORCH_DTYPES, bounds
from litesplit.engine.tflite.dtypes import PACKED, DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Tensor

_HALF = torch.finfo(torch.float16)


def lower(op: Op) -> list[Value]:
    variant = _select_variant(op)
    if variant.quantized and op.precision is Precision.FP16 and (real := _float_variant(op)):
        return _lower_in_floats(op, real)
    return _run(op, variant)


def _select_variant(op: Op) -> LoweringVariant:
    name = op.node.op
    candidates = variants().get(name) if op.node.is_custom != name.isupper() else None
    if not candidates:
        raise Refused(LEFT_TO_LITERT.get(name, "no lowering to torch exists"))
    require(ABSENT not in op.node.outputs, "an output is missing")
    for tensor in op.graph.operands(op.node):
        if tensor.dtype not in TORCH_DTYPES:
            raise Refused(f"torch holds no {tensor.dtype} tensors")
        if tensor.dtype in PACKED and not tensor.is_constant:
            raise Refused(f"{tensor.dtype} is lowered only for weights")
        if tensor.is_external:
            raise Refused(f"the weights {tensor.name!r} are in another file")
        _check_quantization(tensor, op.graph)
    for variant in candidates:
        if variant.by is None or (
            op[variant.by].dtype in variant.types and is_quantized(op[variant.by].spec) >= variant.quantized
        ):
            return variant
    data = op[candidates[0].by or 0].spec
    raise Refused(f"no lowering takes {'quantised ' if is_quantized(data) else ''}{data.dtype}")


def _check_quantization(tensor: Tensor, graph: Graph) -> None:
    if blocks := tensor.blocks:
        require(blocks.axes is None and blocks.shape is None, "blocks along several axes are not lowered")
        divides = blocks.size > 0 and tensor.shape and tensor.shape[-1] % blocks.size == 0
        require(divides, f"blocks of {blocks.size} do not divide the rows of {list(tensor.shape)}")
        tables = [graph.tensors[index] for index in (blocks.scales, blocks.zero_points) if index != ABSENT]
        require(tensor.is_constant and tables[0].is_constant, "blockwise weights and their scales must be constant")
        require(tables[0].size * blocks.size == tensor.size, f"{tables[0].size} scales do not fit {list(tensor.shape)}")
    elif tensor.quantization and is_quantized(tensor):
        scales, zero_points = len(tensor.quantization.scale), len(tensor.quantization.zero_point)
        require(scales == zero_points, f"{tensor.name!r} has {scales} scales, {zero_points} zero points")


def _float_variant(op: Op) -> LoweringVariant | None:
    """The float variant that can stand in for a quantised one. Recurrent layers keep their integer state."""
    if any(operand.spec.is_variable for operand in op.operands if operand):
        return None
    if not all(is_quantized(output) for output in op.outputs):
        return None
    computing = (variant for variant in variants()[op.node.op] if variant.computes)
    return next((variant for variant in computing if DType.FLOAT32 in variant.types), None)


def _as_float(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype=DType.FLOAT32, quantization=None, blocks=None)


def _dequantize_operands(op: Op, symmetric: bool) -> None:
    narrow = op.precision is Precision.FP16 and not symmetric
    for position, operand in enumerate(op.operands):
        if operand and is_quantized(operand.spec):
            value = operand.bound and (_real_values(op, operand) if narrow else dequantized(op, operand, symmetric))
            op.operands[position] = Operand(_as_float(operand.spec), value)


def _lower_in_floats(op: Op, variant: LoweringVariant) -> list[Value]:
    """Lower a quantised node as a phone's GPU runs it: compute in floats, and round to the output's quantisation."""
    outputs = op.outputs
    op.outputs = [_as_float(output) for output in outputs]
    _dequantize_operands(op, symmetric=False)
    return [_fake_quantized(op, value, output) for value, output in zip(_run(op, variant), outputs, strict=True)]


def _run(op: Op, variant: LoweringVariant) -> list[Value]:
    if variant.computes and op[variant.by or 0].dtype is DType.FLOAT32:
        _dequantize_operands(op, symmetric=True)
    wide = op.precision is Precision.FP16 and _cast_operands(op, variant.half)
    result = variant.lowering(op)
    results = [result] if isinstance(result, Value) else list(result)
    require(len(results) == len(op.outputs), f"it has {len(op.outputs)} outputs, where {len(results)} are computed")
    if wide:
        return [value if value.known else replace(value, needs_float32=True) for value in results]
    return results


def _cast_operands(op: Op, half: Half) -> bool:
    """Cast the float32 operands to one type, and return whether the results must stay float32."""
    floats = [operand for operand in op.operands if operand and operand.dtype is DType.FLOAT32]
    if half is Half.NEVER or op.node.subgraphs or all(operand.known for operand in op.operands if operand):
        return False
    if half is Half.MOVES and len({operand.value.tensor.dtype for operand in floats}) <= 1:
        return any(operand.value.needs_float32 for operand in floats)
    wide = half is Half.WIDENS or (half is not Half.ALWAYS and _needs_float32(op, floats))
    dtype = torch.float32 if wide else torch.float16
    for operand in floats:
        if operand.value.tensor.dtype is not dtype:
            codes = operand.value.fact(Codes)
            operand.bound = op.prepare(torch.Tensor.float if wide else torch.Tensor.half, operand)
            if codes:
                operand.bound.add_fact(codes)
    return wide


def _needs_float32(op: Op, floats: Sequence[Operand]) -> bool:
    is_square = op.node.op == "MUL" and len(set(op.node.inputs)) == 1
    return is_square or any(
        operand.value.needs_float32 or (operand.known and _is_outside_half_range(operand)) for operand in floats
    )


def _is_outside_half_range(operand: Operand) -> bool:
    """Whether a constant lies outside the range of half precision, as a mask of -1e9 or an epsilon of 1e-12 does."""
    sizes = operand.value.tensor.float().abs().nan_to_num(0, 0)
    largest = float(sizes.max()) if sizes.numel() else 0
    return largest > _HALF.max or 0 < largest < _HALF.tiny


@dataclass(frozen=True, slots=True)
class _RoundedFloats:
    """A fact about integer codes: the floats that they stand for."""

    value: Value
    # Checked on reading, as an operator that only moves codes may write them to a tensor of another scale.
    scale_and_zero: tuple[float, int]


def _scale_and_zero(tensor: Tensor) -> tuple[float, int] | None:
    """The scale and zero point of a per-tensor 8-bit quantisation, or None. Half precision holds all 8-bit codes."""
    affine = tensor.quantization
    if not affine or len(affine.scale) != 1 or tensor.dtype.bits != 8 or not affine.scale[0] > 0:
        return None
    return float(affine.scale[0]), int(affine.zero_point[0])


def _fake_quantized(op: Op, real: Value, output: Tensor) -> Value:
    """The codes of `real` in `output`'s quantisation, with the rounded floats attached as a fact."""
    if real.known or not (scale_and_zero := _scale_and_zero(output)):
        return quantized(op, real, output)
    scale, zero = scale_and_zero
    (lowest, highest), torch_dtype = bounds(output.dtype), TORCH_DTYPES[output.dtype]
    rounded = op.apply(lambda x: hardtanh_(x * (1 / scale), lowest - zero, highest - zero).round_(), real)
    codes = op.apply(lambda rounded: (rounded.nan_to_num(0) + zero).to(torch_dtype), rounded)
    floats = op.apply(lambda rounded: (rounded * scale).to(torch.float16), rounded)
    return codes.add_fact(_RoundedFloats(floats, scale_and_zero))


def _real_values(op: Op, operand: Operand) -> Value:
    """A quantised operand as floats: those attached to it if their scale fits, or else its codes dequantised."""
    real = operand.value.fact(_RoundedFloats)
    if real and real.scale_and_zero == _scale_and_zero(operand.spec):
        return real.value
    return dequantized(op, operand, half=not operand.known)
