"""Parsing large JSON so that a rectangular block of numbers becomes an array, with no Python object for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import simdjson

from litesplit.engine.dtypes import Array

_SMALLEST_ARRAY = 256
_MAX_MEMBERS = 256
_MAX_DEPTH = 8
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


class Irregular(Exception):
    """The body needs the plain parser, which also says what is wrong with it."""


@dataclass(frozen=True, slots=True, repr=False)
class JsonArray:
    """A rectangular block of numbers that is still in the parser's memory."""

    parsed: Any
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return "a list"

    def as_lists(self) -> Any:
        return self.parsed.as_list()

    def as_array(self, dtype: np.dtype[Any]) -> Array | None:
        """The values as an array of that type, or None unless the type plainly holds them all."""
        if dtype.kind not in "fiu":
            return None
        code, wide_type = ("d", np.float64) if dtype.kind == "f" else ("i", np.int64)
        try:
            wide = np.frombuffer(self.parsed.as_buffer(of_type=code), wide_type)
        except (TypeError, ValueError):
            return None
        bounds = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        fits = wide.size == prod(self.shape) and bounds.min <= wide.min() and wide.max() <= bounds.max
        return wide.astype(dtype).reshape(self.shape) if fits else None


def parse_with_arrays(body: bytes) -> Any:
    """Parse JSON, with a `JsonArray` for each large block of numbers. Raises `Irregular` if that cannot be done.

    A block's shape is read off its first elements, and then checked against the body's own brackets and commas.
    """
    try:
        content, structure = _convert(simdjson.Parser().parse(body), len(body), 0)
    except (ValueError, RuntimeError, KeyError) as error:
        raise Irregular from error
    if structure != _structure(body):
        raise Irregular
    return content


def _structure(text: bytes) -> bytes:
    """The text's brackets and commas."""
    return text.translate(None, _ALL_BUT_STRUCTURE)


def _convert(value: Any, budget: int, depth: int) -> tuple[Any, bytes]:
    """The value in Python's types, and the brackets and commas that it must have been written with.

    `budget` bounds their count.
    """
    if type(value) not in (simdjson.Array, simdjson.Object):
        return value, _structure(value.encode()) if isinstance(value, str) else b""
    shape, first = [], value
    while isinstance(first, simdjson.Array) and len(first):
        shape.append(len(first))
        first = first[0]
    if type(first) in (int, float) and len(shape) <= _MAX_DEPTH and _SMALLEST_ARRAY <= prod(shape) <= budget:
        structure = b""
        for length in reversed(shape):
            structure = b"[" + (structure + b",") * (length - 1) + structure + b"]"
        return JsonArray(value, tuple(shape)), structure
    if depth > _MAX_DEPTH or len(value) > _MAX_MEMBERS:
        raise Irregular
    is_array = type(value) is simdjson.Array
    keys: Iterable[Any] = range(len(value)) if is_array else dict.fromkeys(value.keys())
    members, structures = {}, []
    for key in keys:
        members[key], structure = _convert(value[key], budget, depth + 1)
        if is_array and isinstance(members[key], JsonArray):
            raise Irregular
        structures.append(structure if is_array else _structure(key.encode()) + structure)
        if (budget := budget - len(structure) - 1) < 0:
            raise Irregular
    joined = b",".join(structures)
    return (list(members.values()), b"[" + joined + b"]") if is_array else (members, joined)
