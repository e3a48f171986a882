"""Quantised tensors under `fp16`. As on a phone's GPU, they stay real numbers that are rounded to their levels.

Each also has its integer codes, which cost nothing unless something reads them: a stage drops unread steps.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import hardtanh_

from litesplit.engine.graph import Tensor
from litesplit.engine.ops.context import Op, Operand, Value
from litesplit.engine.ops.quantization import dequantized, quantized
from litesplit.engine.ops.torch_dtypes import TORCH_DTYPES, bounds


@dataclass(frozen=True, slots=True)
class _Real:
    value: Value
    # An operator that only moves codes may hand them to a tensor of another scale.
    grid: tuple[float, int]


def _grid(tensor: Tensor) -> tuple[float, int] | None:
    """The scale and zero point, if half precision holds every level."""
    affine = tensor.quantization
    if not affine or len(affine.scale) != 1 or tensor.dtype.bits != 8 or not affine.scale[0] > 0:
        return None
    return float(affine.scale[0]), int(affine.zero_point[0])


def fake_quantized(op: Op, real: Value, output: Tensor) -> Value:
    if real.known or not (grid := _grid(output)):
        return quantized(op, real, output)
    (scale, zero), (lowest, highest), torch_dtype = grid, bounds(output.dtype), TORCH_DTYPES[output.dtype]
    levels = op.apply(lambda x: hardtanh_(x * (1 / scale), lowest - zero, highest - zero).round_(), real)
    codes = op.apply(lambda levels: (levels.nan_to_num(0) + zero).to(torch_dtype), levels)
    codes.facts[_Real] = _Real(op.apply(lambda levels: (levels * scale).to(torch.float16), levels), grid)
    return codes


def real_values(op: Op, operand: Operand) -> Value:
    real: _Real | None = operand.value.facts.get(_Real)
    return real.value if real and real.grid == _grid(operand.spec) else dequantized(op, operand, half=not operand.known)
