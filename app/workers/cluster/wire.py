"""The messages between a server and an actor, as MessagePack.

Unlike a pickle, a message names no code. It can build only the plain values, arrays, records and errors listed here.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, NamedTuple, get_args, get_type_hints

import msgpack  # type: ignore[import-untyped]
import numpy as np

from litesplit import errors
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.workers.ipc import messages
from litesplit.workers.ipc.messages import Job
from litesplit.workers.pool.link import WorkerEnded

Buffer = bytes | bytearray | memoryview
# A file's name may hold any code point.
_TEXT_ERRORS = "surrogatepass"


class MalformedMessage(Exception):
    """What arrived is no message of this version of litesplit."""


class NeedsModel(Exception):
    """The actor does not have these bytes yet."""


class RemoteCall(NamedTuple):
    call_id: int
    job: Job
    # Machines share no clock, so the deadline travels as a duration.
    seconds: float
    request_id: str | None


class RemoteReply(NamedTuple):
    call_id: int
    outcome: Any
    # The pool detects a lost sequence by a change of pid, and cannot wait for the next status.
    pid: int | None


def _record_types(annotations: Iterable[Any], seen: set[type]) -> Iterator[type]:
    """The named tuples, data classes, enums and errors among the annotations, and among their fields' in turn."""
    for each in annotations:
        yield from _record_types(get_args(each), seen)
        if not isinstance(each, type) or each in seen or not each.__module__.startswith("litesplit."):
            continue
        seen.add(each)
        if issubclass(each, Enum | Exception):
            yield each
        elif issubclass(each, tuple) or is_dataclass(each):
            yield each
            yield from _record_types(get_type_hints(each).values(), seen)


_ROOTS = RemoteCall, RemoteReply, NeedsModel, WorkerEnded, *vars(messages).values(), *vars(errors).values()
_TAGS = {kind: msgpack.ExtType(0, kind.__name__.encode()) for kind in _record_types(_ROOTS, set())}
_ARRAY, _STRINGS, _TUPLE, _INTEGER = (msgpack.ExtType(0, tag) for tag in (b"array", b"strings", b"tuple", b"integer"))
_DTYPE_NAMES = {dtype.numpy: dtype.numpy.name for dtype in DType if dtype.numpy.kind != "O"}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


def encode(message: Any, out_of_band_bytes: int) -> tuple[bytes, list[memoryview]]:
    """The message's body, and its arrays of `out_of_band_bytes` or more, which are not copied into that."""
    large: list[memoryview] = []

    def array(value: Array) -> list[Any]:
        if value.dtype.kind in "OS":
            return [_STRINGS, list(value.shape), *value.ravel().tolist()]
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        if is_large := len(data) >= out_of_band_bytes:
            large.append(data)
        return [_ARRAY, _DTYPE_NAMES[value.dtype], list(value.shape), len(large) - 1 if is_large else data]

    def tagged(value: Any) -> Any:
        if (tag := _TAGS.get(type(value))) is not None:
            return [tag, *_parts(value)]
        if isinstance(value, np.ndarray):
            return array(value)
        if isinstance(value, np.generic):
            return value.item()
        if type(value) is tuple:
            return [_TUPLE, *value]
        if type(value) is int:
            return [_INTEGER, hex(value)]
        if isinstance(value, str):
            return str(value)
        raise TypeError(f"A {type(value).__name__} cannot be sent to or from a Ray worker")

    return msgpack.packb(message, default=tagged, strict_types=True, unicode_errors=_TEXT_ERRORS), large


def _parts(value: Any) -> Iterable[Any]:
    """The arguments that build the record again."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, Enum):
        return [value.value]
    return value.args if isinstance(value, Exception) else [getattr(value, each.name) for each in fields(value)]


def _data_class_builder(kind: Any) -> Callable[..., Any]:
    names = [each.name for each in fields(kind)]
    return lambda *parts: kind(**dict(zip(names, parts, strict=True)))


@dataclass(frozen=True, slots=True)
class _Builder:
    """Stands first in a list whose other items are its arguments."""

    build: Callable[..., Any]


_BUILDERS = {
    **{tag.data: _Builder(_data_class_builder(kind) if is_dataclass(kind) else kind) for kind, tag in _TAGS.items()},
    _STRINGS.data: _Builder(lambda shape, *strings: np.array(strings, object).reshape(shape)),
    _TUPLE.data: _Builder(lambda *items: items),
    _INTEGER.data: _Builder(lambda digits: int(digits, 16)),
}


def decode(body: Buffer, buffers: Sequence[Buffer]) -> Any:
    def array(dtype: str, shape: list[int], data: int | bytes) -> Array:
        return np.frombuffer(buffers[data] if isinstance(data, int) else data, _DTYPES[dtype]).reshape(shape)

    def builder(_: int, tag: bytes) -> _Builder:
        return _Builder(array) if tag == _ARRAY.data else _BUILDERS[tag]

    def built(items: list[Any]) -> Any:
        return items[0].build(*items[1:]) if items and type(items[0]) is _Builder else items

    try:
        return msgpack.unpackb(body, ext_hook=builder, list_hook=built, unicode_errors=_TEXT_ERRORS)
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise MalformedMessage(repr(error)[:200]) from error
