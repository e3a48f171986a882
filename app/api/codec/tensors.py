"""Tensors in JSON and as raw bytes. A value that a type cannot hold is refused, never wrapped or truncated."""

import base64
import io
import json
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from math import inf, nan, prod
from operator import iadd
from types import NoneType
from typing import Any

import numpy as np

from litesplit.api.codec.json_scanner import JsonArray, JsonString, too_deep
from litesplit.api.codec.parsing import brief, validated
from litesplit.api.codec.schemas.inference import EncodedTensor
from litesplit.config import DEFAULT_LIMITS, Limits
from litesplit.engine.tensors.samples import read_samples
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.errors import ExecutionFault, InputMismatch, MalformedRequest, TooLarge

_NON_FINITE = {"NaN": nan, "Infinity": inf, "-Infinity": -inf}
_LENGTH = struct.Struct("<I")
# Of ragged lists, this many pieces are parsed, in case the fault is a stray comma.
_CHECKED_PIECES = 32
_MANY_VALUES = 1 << 20


def check_shape_early(given: Any, tensor: Mapping[str, Any], limits: Limits) -> None:
    """Refuse long lists whose shape the signature's `tensor` cannot take, before their values are read."""
    data, stated = (given.get("data"), given.get("shape")) if isinstance(given, dict) else (given, None)
    if not isinstance(data, JsonArray) or not data.shape or prod(data.shape) < _MANY_VALUES:
        return
    # In both cases, the last axis of the lists may be none of the tensor's.
    if data.shape[-1] == 1 or tensor["dtype"].startswith("complex"):
        return
    name, values = tensor["name"], np.broadcast_to(False, data.shape)
    if stated is not None:
        values = _shaped(name, values, validated(EncodedTensor, {"shape": stated}, f"inputs.{name}").shape or ())
    read_samples({name: values}, {name: None if tensor.get("any_rank") else tuple(tensor["shape"])}, limits)


def decode_input(name: str, given: Any, dtype: DType, limits: Limits) -> Array:
    if not isinstance(given, dict):
        return from_lists(name, given, dtype, limits)
    b64 = given.get("b64")
    tensor = validated(EncodedTensor, given | {"b64": ""} if isinstance(b64, JsonString) else given, f"inputs.{name}")
    check_type(name, tensor.dtype or dtype, dtype)
    if (tensor.b64 is None) == (tensor.data is None):
        raise MalformedRequest(f"Input {name!r} needs exactly one of data and b64.")
    if tensor.b64 is None:
        return from_lists(name, tensor.data, dtype, limits, tensor.shape)
    if tensor.shape is None:
        raise MalformedRequest(f"Input {name!r} needs a shape beside its b64.")
    raw = from_base64(b64, f"The b64 of input {name!r}")
    return from_bytes(name, memoryview(raw), dtype, tensor.shape, limits)


def from_base64(text: object, subject: str) -> bytes:
    if not isinstance(text, str | JsonString):
        raise MalformedRequest(f"{subject} is not base64, but {brief(text)}.")
    raw, pending = io.BytesIO(), b""
    try:
        for piece in text.pieces() if isinstance(text, JsonString) else [text.encode()]:
            # Padding, and the group that it ends, wait for the last step, which refuses anything after them.
            whole = max(len(pending) - 4, 0) // 4 * 4
            if b"=" in pending[:whole]:
                raise ValueError("Excess data after padding")
            raw.write(base64.b64decode(pending[:whole], validate=True))
            # The base64 command breaks its output into lines.
            pending = pending[whole:] + piece.translate(None, b"\r\n ")
        raw.write(base64.b64decode(pending, validate=True))
    except ValueError as error:
        raise MalformedRequest(f"{subject} is not base64: {error}.") from error
    return raw.getvalue()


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


def _types_of(values: list[Any]) -> set[type]:
    """The set of the values' types. Mostly there is one, and counting finds that faster than hashing."""
    types = list(map(type, values))
    return set(types[:1] if types and types.count(types[0]) == len(types) else types)


def _ragged(name: str) -> InputMismatch:
    return InputMismatch(f"Input {name!r} is not rectangular: give the lists of each level one length.")


def _check_string_count(name: str, count: int, limits: Limits) -> None:
    if count > limits.max_strings:
        raise TooLarge(f"Input {name!r} has more strings than {limits.named('max_strings')}: send fewer at once.")


def _flattened(name: str, data: Any, limits: Limits) -> tuple[list[Any], set[type], list[int]]:
    """The values, their types and their shape. Each level is taken whole, with no Python code run for an element."""
    level, shape = [data], []
    while list in (kinds := _types_of(level)):
        if len(kinds) > 1 or len(set(map(len, level))) > 1:
            raise _ragged(name)
        shape.append(len(level[0]))
        if len(shape) > limits.max_json_depth:
            raise too_deep(limits)
        level = level[0] if len(level) == 1 else reduce(iadd, level, [])
    return level, kinds, shape


def _nested(name: str, data: Any, dtype: DType, limits: Limits, null_is_nan: bool) -> Array:
    is_complex = dtype.numpy.kind == "c"
    parts = dtype if not is_complex else DType.FLOAT32 if dtype is DType.COMPLEX64 else DType.FLOAT64
    null_is_nan = null_is_nan and dtype.numpy.kind == "f"
    if isinstance(data, JsonArray):
        values, nesting = _from_pieces(name, data, parts, limits, null_is_nan)
    else:
        flat, kinds, nesting = _flattened(name, data, limits)
        values = _converted(name, flat, kinds, parts, null_is_nan)
    if not is_complex:
        return _shaped(name, values, nesting)
    if nesting[-1:] != [2]:
        raise InputMismatch(f"Input {name!r} is {dtype}: write each number as [real, imaginary].")
    return _shaped(name, values.view(dtype.numpy), nesting[:-1])


def _from_pieces(
    name: str, data: JsonArray, dtype: DType, limits: Limits, null_is_nan: bool
) -> tuple[Array, list[int]]:
    """The values as a flat array, and their shape."""
    if data.shape is None:
        for piece in data.pieces[:_CHECKED_PIECES]:
            data.parsed(piece)
        raise _ragged(name)
    if dtype.numpy.kind == "O":
        _check_string_count(name, prod(data.shape), limits)
    array, filled = np.empty(prod(data.shape), dtype.numpy), 0
    for piece in data.pieces:
        if (values := data.numbers(piece, dtype.numpy)) is None:
            flat = data.values(piece)
            values = _converted(name, flat, _types_of(flat), dtype, null_is_nan)
        array[filled : filled + len(values)] = values
        filled += len(values)
    if 0 < filled < array.size:
        raise _ragged(name)
    return array[:filled], [*data.shape[:-1], data.shape[-1] if filled else 0]


def from_lists(
    name: str, data: Any, dtype: DType, limits: Limits, shape: Sequence[int] | None = None, null_is_nan: bool = False
) -> Array:
    converted = _nested(name, data, dtype, limits, null_is_nan)
    if shape is None:
        return converted
    if converted.ndim > 1 and converted.size and converted.shape != tuple(shape):
        raise InputMismatch(
            f"The data of input {name!r} is nested as {list(converted.shape)}, but its shape says {list(shape)}."
        )
    return _shaped(name, converted, shape)


def _converted(name: str, flat: list[Any], kinds: set[type], dtype: DType, null_is_nan: bool) -> Array:
    def refuse(value: Any) -> InputMismatch:
        text = json.dumps(value) if value is None or isinstance(value, bool) else brief(value)
        return InputMismatch(f"Input {name!r} holds {text}, which is no value of the model's type {dtype}.")

    kind = dtype.numpy.kind
    allowed: set[type] = {str, JsonString} if kind == "O" else {bool, int, float} if kind == "b" else {int, float}
    if null_is_nan and NoneType in kinds:
        flat, kinds = [nan if value is None else value for value in flat], kinds - {NoneType}
    if kind in "fV" and str in kinds:
        flat = [_NON_FINITE.get(value, value) if isinstance(value, str) else value for value in flat]
        kinds = set(map(type, flat))
    if not kinds <= allowed:
        raise refuse(next(value for value in flat if type(value) not in allowed))
    if kind == "O":
        return np.array([value.encode() if type(value) is str else b"".join(value.pieces()) for value in flat], object)
    with np.errstate(all="ignore"):
        try:
            if kind in "fV":
                converted = np.frombuffer(struct.pack(f"{len(flat)}d", *flat))
            else:
                converted = np.fromiter(flat, dtype.numpy, len(flat))
        except (OverflowError, ValueError, struct.error):
            bounds = np.finfo(np.float64) if kind in "fV" else np.iinfo(dtype.numpy)
            lowest, highest = int(bounds.min), int(bounds.max)
            raise refuse(next(value for value in flat if not lowest <= value <= highest)) from None
        if kind in "fV":
            narrowed = converted.astype(dtype.numpy)
            converted, lost = narrowed, np.isfinite(converted) & ~np.isfinite(narrowed)
        elif kinds == {int} and kind != "b":
            return converted
        else:
            lost = converted != np.array(flat, object)
    if lost.any():
        raise refuse(flat[lost.argmax()])
    return converted


def from_bytes(
    name: str, raw: memoryview, dtype: DType, shape: Sequence[int], limits: Limits = DEFAULT_LIMITS
) -> Array:
    if dtype.numpy.kind == "O":
        return _shaped(name, _strings(name, raw, limits), shape)
    if len(raw) != prod(shape) * dtype.numpy.itemsize:
        raise InputMismatch(
            f"Input {name!r} has {len(raw)} bytes, but {dtype}{list(shape)} needs {prod(shape) * dtype.numpy.itemsize}."
        )
    if dtype is DType.BOOL and np.frombuffer(raw, np.uint8).max(initial=0) > 1:
        raise InputMismatch(f"Input {name!r} is bool, but holds a byte other than 0 and 1.")
    return _shaped(name, np.frombuffer(raw, dtype.numpy), shape)


def _strings(name: str, raw: memoryview, limits: Limits) -> Array:
    """The strings in `raw`, where each follows its length as four little-endian bytes."""
    strings, position = [], 0
    while position < len(raw):
        start = position + _LENGTH.size
        position = start + (_LENGTH.unpack_from(raw, position)[0] if start <= len(raw) else 0)
        if position > len(raw):
            raise InputMismatch(f"The last string of input {name!r} is cut short: put a 4-byte length before each.")
        strings.append(bytes(raw[start:position]))
        _check_string_count(name, len(strings), limits)
    return np.array(strings, object)


def to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype.kind in "OS":
        return b"".join(_LENGTH.pack(len(string)) + string for string in array.flat)
    return array.ravel().view(np.uint8).data


def to_lists(name: str, array: Array, not_a_number: str | None = "NaN") -> Any:
    """The array in a form that the JSON writer takes, if possible without a Python object for each number."""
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
        spelled[np.isnan(array)] = not_a_number
        spelled[array == inf], spelled[array == -inf] = "Infinity", "-Infinity"
        return spelled.tolist()
    return np.ascontiguousarray(array) if array.ndim and array.size else array.tolist()


def type_name(array: Array) -> str:
    return "string" if array.dtype.kind in "OS" else _numpy_name(array.dtype)


@lru_cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """The type's name, which NumPy would build anew each time."""
    return dtype.name


def encode_output(name: str, array: Array, encoding: str) -> dict[str, Any]:
    content = (
        {"b64": base64.b64encode(to_bytes(array)).decode()} if encoding == "b64" else {"data": to_lists(name, array)}
    )
    return {"dtype": type_name(array), "shape": array.shape, **content}
