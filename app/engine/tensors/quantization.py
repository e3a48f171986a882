"""Quantising and dequantising NumPy arrays."""

import numpy as np

from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import ABSENT, Graph, Tensor


def is_quantized(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.dtype.numpy.kind in "iu"


def _scale_and_zero(tensor: Tensor, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The scale and zero point, shaped to broadcast over `shape`, which may have extra leading axes."""
    assert tensor.quantization
    scale = tensor.quantization.scale
    zero = tensor.quantization.zero_point
    from_end = len(tensor.shape) - tensor.quantization.axis
    zero = zero if len(zero) == len(scale) else np.zeros(len(scale))
    if not 0 < from_end <= len(shape) or len(scale) != shape[-from_end]:
        return scale[0], zero[0]
    along = (-1,) + (1,) * (from_end - 1)
    return scale.reshape(along), zero.reshape(along)


def dequantized(stored: Array, tensor: Tensor) -> Array:
    if not is_quantized(tensor):
        return stored
    scale, zero = _scale_and_zero(tensor, stored.shape)
    return np.asarray((stored.astype(np.float64) - zero) * scale, np.float32)


def block_tables(tensor: Tensor, graph: Graph) -> tuple[Array, Array]:
    """The scale and zero point of each block, with the tensor's leading axes."""
    assert tensor.blocks
    scales = decode(graph.tensors[tensor.blocks.scales]).astype(np.float32).reshape(*tensor.shape[:-1], -1)
    zero_points = graph.tensors[tensor.blocks.zero_points]
    if tensor.blocks.zero_points == ABSENT or not zero_points.is_constant or zero_points.size != scales.size:
        return scales, np.zeros((), np.float32)
    return scales, decode(zero_points).astype(np.float32).reshape(scales.shape)


def stored_as(real: Array, tensor: Tensor) -> Array:
    dtype = tensor.dtype.numpy
    if dtype.kind not in "iu":
        return real.astype(dtype)
    with np.errstate(all="ignore"):
        if is_quantized(tensor):
            scale, zero = _scale_and_zero(tensor, real.shape)
            real = real / scale + zero
        return np.nan_to_num(real).round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
