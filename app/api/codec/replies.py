"""Encoding a large reply a piece at a time, so that its text is never whole in memory."""

import base64
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import orjson

from litesplit.api.codec.tensors import to_bytes, to_lists, type_name
from litesplit.engine.tflite.dtypes import Array

_PIECE_VALUES = 1 << 15
# A multiple of 3, so that no piece of base64 but the last is padded.
_PIECE_BYTES = 3 << 17
Buffer = bytes | memoryview


@dataclass(frozen=True)
class Lists:
    """An output that is to be written as nested lists."""

    name: str
    array: Array
    not_a_number: str | None = "NaN"

    def __post_init__(self) -> None:
        # Once the reply has begun, it is too late to refuse a string that is not UTF-8.
        if self.array.dtype.kind in "OS":
            to_lists(self.name, self.array)


@dataclass(frozen=True)
class Base64:
    raw: Buffer


def encoded_size(arrays: Iterable[Array]) -> int:
    """About how many bytes the arrays take in a reply. An empty one still has its brackets."""
    return sum([_size(array) for array in arrays])


def _size(array: Array) -> int:
    strings = sum(map(len, array.flat)) if array.dtype.kind in "OS" else 0
    return strings + max(array.itemsize, 4) * (array.size or _count(array))


def _count(array: Array) -> int:
    return prod(length or 1 for length in array.shape)


def deferred_output(name: str, array: Array, encoding: str) -> dict[str, Any]:
    """An output's entry in a reply, with its values left for `json_pieces` to write."""
    content = {"b64": Base64(to_bytes(array))} if encoding == "b64" else {"data": Lists(name, array)}
    return {"dtype": type_name(array), "shape": array.shape, **content}


def json_pieces(content: Any) -> Iterator[bytes]:
    """The JSON of `content`, whose dictionaries and lists may hold `Lists` and `Base64`."""
    if isinstance(content, Lists):
        yield from _list_pieces(content, content.array)
    elif isinstance(content, Base64):
        yield b'"'
        yield from map(base64.b64encode, slices([content.raw]))
        yield b'"'
    elif isinstance(content, dict):
        yield b"{"
        for position, (key, value) in enumerate(content.items()):
            yield b"," * bool(position) + orjson.dumps(key) + b":"
            yield from json_pieces(value)
        yield b"}"
    elif isinstance(content, list):
        yield b"["
        for position, item in enumerate(content):
            yield b"," * bool(position)
            yield from json_pieces(item)
        yield b"]"
    else:
        yield orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def _list_pieces(output: Lists, array: Array) -> Iterator[bytes]:
    if _count(array) <= _PIECE_VALUES or not len(array):
        yield orjson.dumps(to_lists(output.name, array, output.not_a_number), option=orjson.OPT_SERIALIZE_NUMPY)
        return
    rows = _PIECE_VALUES // _count(array[0, ...])
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield next(_list_pieces(output, array[start : start + rows]))[1:-1]
        else:
            yield from _list_pieces(output, array[start])
    yield b"]"


def slices(buffers: Iterable[Buffer]) -> Iterator[memoryview]:
    for buffer in buffers:
        yield from (memoryview(buffer)[at : at + _PIECE_BYTES] for at in range(0, len(buffer), _PIECE_BYTES))


def compressed(pieces: Iterable[Buffer], window_bits: int) -> Iterator[bytes]:
    stream = zlib.compressobj(1, wbits=window_bits)
    yield from map(stream.compress, pieces)
    yield stream.flush()


def next_part(pieces: Iterator[Buffer]) -> bytes:
    """The next pieces, joined until they are worth a write. Empty at the end."""
    part, size = [], 0
    for piece in pieces:
        part.append(piece)
        if (size := size + len(piece)) > 2 * _PIECE_BYTES:
            break
    return b"".join(part)
