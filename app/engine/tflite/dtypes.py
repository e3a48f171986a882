"""TFLite's tensor types."""

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


class DType(StrEnum):
    """A tensor's element type. Members are in the order of the schema's `TensorType`, under NumPy's names."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT32 = "int32"
    UINT8 = "uint8"
    INT64 = "int64"
    STRING = "string"
    BOOL = "bool"
    INT16 = "int16"
    COMPLEX64 = "complex64"
    INT8 = "int8"
    FLOAT64 = "float64"
    COMPLEX128 = "complex128"
    UINT64 = "uint64"
    RESOURCE = "resource"
    VARIANT = "variant"
    UINT32 = "uint32"
    UINT16 = "uint16"
    INT4 = "int4"
    BFLOAT16 = "bfloat16"
    INT2 = "int2"
    UINT4 = "uint4"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    UNKNOWN = "unknown"

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of a decoded array: a byte for sub-byte integers, and `object` for non-numeric types."""
        return _NUMPY[self]

    @property
    def bits(self) -> int:
        """The stored width of an element, or 0 where it has none."""
        return _BITS[self]


OPAQUE = frozenset({DType.STRING, DType.RESOURCE, DType.VARIANT, DType.UNKNOWN})
PACKED = {DType.INT4: (np.int8, 4), DType.UINT4: (np.uint8, 4), DType.INT2: (np.int8, 2)}


def _numpy_type(dtype: DType) -> np.dtype[Any]:
    if dtype in OPAQUE:
        return np.dtype(object)
    return np.dtype(PACKED[dtype][0] if dtype in PACKED else getattr(ml_dtypes, dtype, dtype.value))


_NUMPY = {dtype: _numpy_type(dtype) for dtype in DType}
_BITS = (
    {dtype: 8 * _NUMPY[dtype].itemsize for dtype in DType}
    | {dtype: bits for dtype, (_, bits) in PACKED.items()}
    | dict.fromkeys(OPAQUE, 0)
)
