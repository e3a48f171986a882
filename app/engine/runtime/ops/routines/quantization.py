"""Conversion between quantised integers and the real numbers that they stand for."""

from dataclasses import dataclass

import torch

from litesplit.engine.runtime.kernels.epilogue import Dequantize, Quantize
from litesplit.engine.runtime.ops.context import KernelOption, Op, Operand, Refused, Value, require, value_of
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, KERNEL_FLOATS, TORCH_DTYPES, bounds
from litesplit.engine.tensors.quantization import block_tables
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Tensor


@dataclass(frozen=True, slots=True)
class Codes:
    """A fact about dequantised weights: their codes, scales and zero points, for a kernel that keeps them packed."""

    codes: Value
    # Shaped to broadcast against the codes, or with a last axis of blocks.
    scales: torch.Tensor
    zeros: torch.Tensor
    bits: int
    is_unsigned: bool
    block: int = 0


def is_quantized(tensor: Tensor) -> bool:
    return bool(tensor.quantization or tensor.blocks) and tensor.dtype.numpy.kind in "iu"


def scale_of(tensor: Tensor) -> float:
    if not tensor.quantization:
        raise Refused(f"{tensor.dtype} tensor {tensor.name!r} has no scale")
    require(len(tensor.quantization.scale) == 1, f"{tensor.name!r} has a scale for each channel")
    return float(tensor.quantization.scale[0])


def zero_point_of(tensor: Tensor) -> int:
    return int(tensor.quantization.zero_point[0]) if tensor.quantization else 0


def along_axis(tensor: Tensor, rank: int) -> tuple[Array, Array]:
    """Scales and zero points, shaped to broadcast against the tensor."""
    if not tensor.quantization:
        raise Refused(f"{tensor.dtype} tensor {tensor.name!r} has no scale")
    scale, zero_point, axis = tensor.quantization.scale, tensor.quantization.zero_point, tensor.quantization.axis
    shape = () if len(scale) == 1 else (-1, *[1] * (rank - 1 - min(axis, rank - 1)))
    return scale.reshape(shape), zero_point.reshape(shape)


def dequantized(op: Op, operand: Operand, symmetric: bool = False, half: bool = False) -> Value:
    """The operand as floats.

    `symmetric` reads it as dynamic-range kernels read weights: signed whatever the file says, with no zero point.
    """
    spec, rank = operand.spec, len(operand.shape)
    if spec.blocks:
        return _dequantized_blocks(op, operand, spec.blocks.size)

    scale, zero_point = along_axis(spec, rank)
    reinterpreted = symmetric and spec.dtype is DType.UINT8
    shifted = not symmetric and bool(zero_point.any())

    def real(codes: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> torch.Tensor:
        unscaled = (codes.to(torch.int8) if reinterpreted else codes).float()
        values = (unscaled - zero_point if shifted else unscaled) * scale
        return values.half() if half else values

    scales, zero_points = op.constant(scale), op.constant(zero_point * shifted, DType.FLOAT32)
    if operand.value.is_static:
        weights = op.prepare(lambda codes: real(codes, scales.tensor, zero_points.tensor), operand)
        is_unsigned = spec.dtype.numpy.kind == "u" and not reinterpreted
        fact = Codes(operand.value, scales.tensor, zero_points.tensor, bits=spec.dtype.bits, is_unsigned=is_unsigned)
        return weights.add_fact(fact)
    result = op.apply(real, operand, scales, zero_points)
    if scale.size == 1 and not symmetric and are_bytes(spec):
        op.offer(result, lambda: KernelOption(Dequantize(float(scale), int(zero_point)), [operand]))
    return result


def _dequantized_blocks(op: Op, operand: Operand, size: int) -> Value:
    spec = operand.spec
    scales = op.prepare(lambda _: torch.from_numpy(block_tables(spec, op.graph)[0]), operand).tensor
    zeros = op.prepare(lambda _: torch.from_numpy(block_tables(spec, op.graph)[1]), operand).tensor

    def by_block(codes: torch.Tensor) -> torch.Tensor:
        return ((torch.unflatten(codes, -1, (-1, size)) - zeros[..., None]) * scales[..., None]).flatten(-2)

    is_unsigned = spec.dtype.numpy.kind == "u"
    fact = Codes(operand.value, scales, zeros, bits=spec.dtype.bits, is_unsigned=is_unsigned, block=size)
    return op.prepare(by_block, operand).add_fact(fact)


def packed_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Two int4 codes of the last axis in each int8, the first in its low bits."""
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4


def round_half_away(x: torch.Tensor) -> torch.Tensor:
    """C's `round`. Adding a half first would round up the last float below a half."""
    whole = x.trunc()
    return whole + ((x - whole) * 2).trunc()


def quantized(op: Op, real: Operand | Value, output: Tensor) -> Value:
    """The codes of `real` in `output`'s quantisation."""
    scale, zero_point = along_axis(output, len(real.shape))
    limits, torch_dtype = bounds(output.dtype), TORCH_DTYPES[output.dtype]
    far = 1 << 20
    # On x86, LiteRT casts NaN to the lowest int32, which a negative zero point wraps round to the highest.
    for_nan = far if (zero_point < 0).all() else -far

    # The scale is a tensor because CUDA divides by a plain number through its reciprocal.
    def codes(x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> torch.Tensor:
        unscaled = round_half_away((x.float() / scale).nan_to_num(for_nan).clamp(-far, far))
        return (unscaled + zero_point).clamp(*limits).to(torch_dtype)

    result = op.apply(codes, real, op.constant(scale), op.constant(zero_point, DType.FLOAT32))
    if scale.size == 1 and are_bytes(output) and value_of(real).tensor.dtype in KERNEL_FLOATS:
        op.offer(result, lambda: KernelOption(Quantize(float(scale), int(zero_point), limits=limits), [real]))
    return result


def are_bytes(*tensors: Tensor) -> bool:
    """Whether all the tensors are 8-bit, with zero points within their type's range."""
    return all(tensor.dtype in BYTES and _has_zero_point_in_range(tensor) for tensor in tensors)


def _has_zero_point_in_range(tensor: Tensor) -> bool:
    lowest, highest = bounds(tensor.dtype)
    return not tensor.quantization or all(lowest <= zero <= highest for zero in tensor.quantization.zero_point)
