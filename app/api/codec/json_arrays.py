"""Large JSON, in which a rectangular block of numbers becomes an array with no Python object for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import simdjson

from litesplit.engine.dtypes import Array

_SMALLEST_ARRAY = 256
_MOST_MEMBERS = 256
_MOST_DEPTH = 8
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


class Irregular(Exception):
    """The body needs the plain parser, which also says what is wrong with it."""


@dataclass(frozen=True, slots=True, repr=False)
class JsonArray:
    parsed: Any
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return "a list"

    def as_lists(self) -> Any:
        return self.parsed.as_list()

    def as_array(self, dtype: np.dtype[Any]) -> Array | None:
        """None unless the type plainly holds every value."""
        if dtype.kind not in "fiu":
            return None
        code, wide_type = ("d", np.float64) if dtype.kind == "f" else ("i", np.int64)
        try:
            wide = np.frombuffer(self.parsed.as_buffer(of_type=code), wide_type)
        except (TypeError, ValueError):
            return None
        held = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        fits = wide.size == prod(self.shape) and held.min <= wide.min() and wide.max() <= held.max
        return wide.astype(dtype).reshape(self.shape) if fits else None


def parse_with_arrays(body: bytes) -> Any:
    """A grid's shape is read off its first elements. The body's own brackets and commas then show whether it holds."""
    try:
        content, structure = _unpacked(simdjson.Parser().parse(body), len(body), 0)
    except (ValueError, RuntimeError, KeyError) as error:
        raise Irregular from error
    if structure != _structure(body):
        raise Irregular
    return content


def _structure(text: bytes) -> bytes:
    return text.translate(None, _ALL_BUT_STRUCTURE)


def _unpacked(value: Any, room: int, depth: int) -> tuple[Any, bytes]:
    """The value, and the brackets and commas that it must have been written with. `room` bounds their count."""
    if type(value) not in (simdjson.Array, simdjson.Object):
        return value, _structure(value.encode()) if isinstance(value, str) else b""
    shape, first = [], value
    while isinstance(first, simdjson.Array) and len(first):
        shape.append(len(first))
        first = first[0]
    if type(first) in (int, float) and len(shape) <= _MOST_DEPTH and _SMALLEST_ARRAY <= prod(shape) <= room:
        structure = b""
        for length in reversed(shape):
            structure = b"[" + (structure + b",") * (length - 1) + structure + b"]"
        return JsonArray(value, tuple(shape)), structure
    if depth > _MOST_DEPTH or len(value) > _MOST_MEMBERS:
        raise Irregular
    is_array = type(value) is simdjson.Array
    keys: Iterable[Any] = range(len(value)) if is_array else dict.fromkeys(value.keys())
    members, structures = {}, []
    for key in keys:
        members[key], structure = _unpacked(value[key], room, depth + 1)
        if is_array and isinstance(members[key], JsonArray):
            raise Irregular
        structures.append(structure if is_array else _structure(key.encode()) + structure)
        if (room := room - len(structure) - 1) < 0:
            raise Irregular
    joined = b",".join(structures)
    return (list(members.values()), b"[" + joined + b"]") if is_array else (members, joined)
