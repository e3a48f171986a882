"""The torch type that holds each TFLite type, and conversion between NumPy and torch."""

import warnings
from typing import Any

import numpy as np
import torch

from litesplit.engine.tflite.dtypes import PACKED, Array, DType

# torch has few kernels for wide unsigned integers, so they are held in signed ones: uint64 as its bits.
_WIDENED = {DType.UINT16.numpy: np.int32, DType.UINT32.numpy: np.int64, DType.UINT64.numpy: np.int64}

FLOAT = frozenset({DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64})
COMPLEX = frozenset({DType.COMPLEX64, DType.COMPLEX128})
BOOL = frozenset({DType.BOOL})
INTEGER = frozenset({DType.UINT8, DType.INT8, DType.INT16, DType.INT32, DType.INT64})
UNSIGNED = frozenset({DType.UINT16, DType.UINT32})
REAL = FLOAT | INTEGER
BYTES = frozenset({DType.UINT8, DType.INT8})
NARROW = BYTES | {DType.INT16}
ANY = REAL | COMPLEX | BOOL | UNSIGNED | {DType.UINT64, *PACKED}
KERNEL_FLOATS = frozenset({torch.float32, torch.float16})


def to_torch(array: Array) -> torch.Tensor:
    """A host tensor that shares the array's memory where it can. Kernels never write to their inputs."""
    if array.dtype in _WIDENED:
        array = array.astype(_WIDENED[array.dtype])
    if array.dtype == DType.BFLOAT16.numpy:
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


TORCH_DTYPES = {dtype: to_torch(np.zeros(1, dtype.numpy)).dtype for dtype in ANY}


def to_numpy(tensor: torch.Tensor, dtype: DType) -> Array:
    if dtype is DType.BFLOAT16:
        return tensor.view(torch.int16).numpy().view(dtype.numpy)
    return tensor.numpy().astype(dtype.numpy, copy=False)


class _BitCast(torch.autograd.Function):
    """`Tensor.view` of another type, with the rule for vmap that torch 2.11 lacks."""

    @staticmethod
    def forward(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        packed = x if x.itemsize == dtype.itemsize else x.clone(memory_format=torch.contiguous_format)
        return packed.view(dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(_: object, axes: tuple[int, None], x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
        return bit_cast(x.movedim(axes[0], 0), dtype), 0


def bit_cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same bits as another type. If that has another width, the last axis changes its length."""
    result: torch.Tensor = _BitCast.apply(x, dtype)  # type: ignore[no-untyped-call]
    return result


def bounds(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    if dtype.numpy.kind == "u":
        return 0, (1 << dtype.bits) - 1
    return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
