"""Quantised tensors under `fp16`. As on a phone's GPU, they stay floats that are rounded to the quantisation step.

Each also has its integer codes, which cost nothing unless something reads them: a stage drops unread steps.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import hardtanh_

from litesplit.engine.runtime.ops.context import Op, Operand, Value
from litesplit.engine.runtime.ops.quantization import dequantized, quantized
from litesplit.engine.runtime.ops.torch_dtypes import TORCH_DTYPES, bounds
from litesplit.engine.tflite.graph import Tensor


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


def fake_quantized(op: Op, real: Value, output: Tensor) -> Value:
    """The codes of `real` in `output`'s quantisation, with the rounded floats attached as a fact."""
    if real.known or not (scale_and_zero := _scale_and_zero(output)):
        return quantized(op, real, output)
    (scale, zero), (lowest, highest), torch_dtype = scale_and_zero, bounds(output.dtype), TORCH_DTYPES[output.dtype]
    rounded = op.apply(lambda x: hardtanh_(x * (1 / scale), lowest - zero, highest - zero).round_(), real)
    codes = op.apply(lambda rounded: (rounded.nan_to_num(0) + zero).to(torch_dtype), rounded)
    codes.facts[_RoundedFloats] = _RoundedFloats(
        op.apply(lambda rounded: (rounded * scale).to(torch.float16), rounded), scale_and_zero
    )
    return codes


def real_values(op: Op, operand: Operand) -> Value:
    """A quantised operand as floats: those attached to it if their scale fits, or else its codes dequantised."""
    real: _RoundedFloats | None = operand.value.facts.get(_RoundedFloats)
    return (
        real.value
        if real and real.scale_and_zero == _scale_and_zero(operand.spec)
        else dequantized(op, operand, half=not operand.known)
    )
