"""Tensors in JSON and as raw bytes. A value that a type cannot hold is refused, never wrapped or truncated."""

import base64
import struct
from collections.abc import Sequence
from math import inf, nan, prod
from typing import Any

import numpy as np

from app.api.bodies import validated
from app.api.errors import brief
from app.api.schemas import EncodedTensor
from app.engine.dtypes import Array, DType
from app.errors import ExecutionFault, InputMismatch, MalformedRequest

_NON_FINITE = {"NaN": nan, "Infinity": inf, "-Infinity": -inf}
_LENGTH = struct.Struct("<I")


def decode_input(name: str, given: Any, dtype: DType) -> Array:
    if not isinstance(given, dict):
        return from_lists(name, given, dtype)
    tensor = validated(EncodedTensor, given, f"inputs.{name}")
    check_type(name, tensor.dtype or dtype, dtype)
    if (tensor.b64 is None) == (tensor.data is None):
        raise MalformedRequest(f"Input {name!r} needs exactly one of data and b64.")
    if tensor.b64 is None:
        return from_lists(name, tensor.data, dtype, tensor.shape)
    if tensor.shape is None:
        raise MalformedRequest(f"Input {name!r} needs a shape beside its b64.")
    try:
        # The base64 command breaks its output into lines.
        raw = base64.b64decode(tensor.b64.encode().translate(None, b"\r\n "), validate=True)
    except ValueError as error:
        raise MalformedRequest(f"The b64 of input {name!r} is not base64: {error}.") from error
    return from_bytes(name, memoryview(raw), dtype, tensor.shape)


def check_type(name: str, given: str, wanted: str) -> None:
    if given != wanted:
        raise InputMismatch(f"Input {name!r} has the type {given[:40]}, but the model takes {wanted}: convert it.")


def _shaped(name: str, flat: Array, shape: Sequence[int]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError as error:
        raise InputMismatch(
            f"Input {name!r} has {flat.size} values, but its shape {list(shape)} needs {prod(shape)}."
        ) from error


def from_lists(name: str, data: Any, dtype: DType, shape: Sequence[int] | None = None) -> Array:
    ragged = InputMismatch(f"Input {name!r} is not rectangular: give the lists of each level one length.")
    try:
        values = np.array(data, object)
    except ValueError as error:
        raise ragged from error
    flat = values.reshape(-1)
    kinds = set(map(type, flat))
    if list in kinds:
        raise ragged
    if dtype.numpy.kind == "c":
        if values.shape[-1:] != (2,):
            raise InputMismatch(f"Input {name!r} is {dtype}: write each number as [real, imaginary].")
        parts = DType.FLOAT32 if dtype is DType.COMPLEX64 else DType.FLOAT64
        converted = _converted(name, flat, kinds, parts).view(dtype.numpy).reshape(values.shape[:-1])
    else:
        converted = _converted(name, flat, kinds, dtype).reshape(values.shape)
    if shape is None:
        return converted
    if converted.ndim > 1 and converted.size and converted.shape != tuple(shape):
        raise InputMismatch(
            f"The data of input {name!r} is nested as {list(converted.shape)}, but its shape says {list(shape)}."
        )
    return _shaped(name, converted, shape)


def _converted(name: str, flat: Array, kinds: set[type], dtype: DType) -> Array:
    def refuse(value: Any) -> InputMismatch:
        shown = (
            {None: "null", True: "true", False: "false"}[value]
            if value is None or isinstance(value, bool)
            else brief(value)
        )
        return InputMismatch(f"Input {name!r} holds {shown}, which is no value of the model's type {dtype}.")

    kind = dtype.numpy.kind
    allowed: set[type] = {str} if kind == "O" else {bool, int, float} if kind == "b" else {int, float}
    if kind in "fV" and str in kinds:
        flat = np.array([_NON_FINITE.get(value, value) if isinstance(value, str) else value for value in flat], object)
        kinds = set(map(type, flat))
    if not kinds <= allowed:
        raise refuse(next(value for value in flat if type(value) not in allowed))
    if kind == "O":
        return np.array([value.encode() for value in flat], object)
    with np.errstate(all="ignore"):
        try:
            converted = flat.astype(np.float64 if kind in "fV" else dtype.numpy)
        except (OverflowError, ValueError):
            limits = np.finfo(np.float64) if kind in "fV" else np.iinfo(dtype.numpy)
            lowest, highest = int(limits.min), int(limits.max)
            raise refuse(next(value for value in flat if not lowest <= value <= highest)) from None
        if kind in "fV":
            narrowed = converted.astype(dtype.numpy)
            converted, lost = narrowed, np.isfinite(converted) & ~np.isfinite(narrowed)
        else:
            lost = converted != flat
    if lost.any():
        raise refuse(flat[lost.argmax()])
    return converted


def from_bytes(name: str, raw: memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    if dtype.numpy.kind == "O":
        return _shaped(name, _strings(name, raw), shape)
    if len(raw) != prod(shape) * dtype.numpy.itemsize:
        raise InputMismatch(
            f"Input {name!r} has {len(raw)} bytes, but {dtype}{list(shape)} needs {prod(shape) * dtype.numpy.itemsize}."
        )
    if dtype is DType.BOOL and np.frombuffer(raw, np.uint8).max(initial=0) > 1:
        raise InputMismatch(f"Input {name!r} is bool, but holds a byte other than 0 and 1.")
    return _shaped(name, np.frombuffer(raw, dtype.numpy), shape)


def _strings(name: str, raw: memoryview) -> Array:
    """Each follows its length, as four little-endian bytes."""
    strings, position = [], 0
    while position < len(raw):
        start = position + _LENGTH.size
        position = start + (_LENGTH.unpack_from(raw, position)[0] if start <= len(raw) else 0)
        if position > len(raw):
            raise InputMismatch(f"The last string of input {name!r} is cut short: put a 4-byte length before each.")
        strings.append(bytes(raw[start:position]))
    return np.array(strings, object)


def to_bytes(array: Array) -> bytes:
    if array.dtype.kind in "OS":
        return b"".join(_LENGTH.pack(len(string)) + string for string in array.flat)
    return array.tobytes()


def to_lists(name: str, array: Array) -> Any:
    """Something that the JSON writer takes whole, without a Python object for each number where it can."""
    if array.dtype.kind in "OS":
        try:
            return np.array([string.decode() for string in array.flat], object).reshape(array.shape).tolist()
        except UnicodeDecodeError as error:
            raise ExecutionFault(
                f"Output {name!r} holds bytes that are not UTF-8: ask for it in binary or b64."
            ) from error
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    elif array.dtype.kind == "V" or array.dtype.name.startswith("float8"):
        array = array.astype(np.float32)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        spelled = array.astype(object)
        for word, value in _NON_FINITE.items():
            spelled[np.isnan(array) if word == "NaN" else array == value] = word
        return spelled.tolist()
    return np.ascontiguousarray(array) if array.ndim and array.size else array.tolist()


def type_name(array: Array) -> str:
    return "string" if array.dtype.kind in "OS" else array.dtype.name


def encode_output(name: str, array: Array, encoding: str) -> dict[str, Any]:
    content = (
        {"b64": base64.b64encode(to_bytes(array)).decode()} if encoding == "b64" else {"data": to_lists(name, array)}
    )
    return {"dtype": type_name(array), "shape": array.shape, **content}
