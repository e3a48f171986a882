"""Long lists and strings of a JSON body, which stay text until the model's types say what they must become.

Each is read a piece at a time, so that no step holds Python's lock for long or makes an object for every value.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import simdjson
from pydantic_core import from_json

from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import MalformedRequest

PIECE_BYTES = 1 << 18
# Two escapes make one character outside the basic plane.
_LONGEST_CHARACTER = len(rb"\ud83d\ude00")
_SEARCHED_BYTES = 1 << 22


def not_json(problem: object, position: int) -> MalformedRequest:
    cause = str(problem).partition(" at line ")[0]
    return MalformedRequest(f"The body is not JSON in UTF-8: {cause}, at or soon after byte {position:,}.")


@dataclass(frozen=True, slots=True, repr=False)
class JsonString:
    """A string that lies between `start` and `end`, without its quotes."""

    body: bytes
    start: int
    end: int

    def __repr__(self) -> str:
        return f"a string of {self.end - self.start:,} bytes"

    def pieces(self) -> Iterator[bytes]:
        """The string in UTF-8, with its escapes undone."""
        position = self.start
        while position < self.end:
            text, position = self._piece(position)
            yield text.encode()

    def _piece(self, start: int) -> tuple[str, int]:
        """The text from `start`, and where it ends. A cut within a character does not parse, and is moved back."""
        end = min(start + PIECE_BYTES, self.end)
        earliest = end if end == self.end else end - _LONGEST_CHARACTER
        while True:
            try:
                return from_json(b'"%b"' % self.body[start:end], cache_strings=False), end
            except ValueError as error:
                if (end := end - 1) < earliest:
                    raise not_json(error, start) from error


class ListPart(NamedTuple):
    """The part of a list between two of its commas, and how many lists are open before and after it."""

    start: int
    end: int
    depth_before: int
    depth_after: int
    # Set for a piece that is too long to parse at once, and so has one value at most.
    values: list[Any] | None = None


@dataclass(slots=True, repr=False)
class JsonArray:
    """Nested lists without objects. `shape` is None unless their brackets and commas are those of a rectangle.

    A last axis of 1 may turn out to be empty, since only values tell the two apart.
    """

    body: bytes
    pieces: list[ListPart]
    shape: tuple[int, ...] | None

    def __repr__(self) -> str:
        return "a list"

    def _document(self, piece: ListPart) -> bytes:
        """The piece as JSON of its own, with a 0 in place of each part that was cut off."""
        start, end, before, after, _ = piece
        rank = len(self.shape) if self.shape else max(before, after)
        head = b"[" * rank + b"0" + b"]" * (rank - before) + b"," if before else b""
        tail = b"," + b"[" * (rank - after) + b"0" + b"]" * rank if after else b""
        return b"".join((head, memoryview(self.body)[start:end], tail))

    def parsed(self, piece: ListPart) -> Any:
        try:
            return piece.values if piece.values is not None else from_json(self._document(piece), cache_strings=False)
        except ValueError as error:
            raise not_json(error, piece.start) from error

    def values(self, piece: ListPart) -> list[Any]:
        """The values in a piece of a rectangle, as one flat list."""
        assert self.shape
        level: list[Any] = self.parsed(piece)
        if piece.values is not None:
            return level
        for _ in self.shape[1:]:
            level = reduce(iadd, level, [])
        return level[bool(piece.depth_before) : -1 if piece.depth_after else None]

    def numbers(self, piece: ListPart, dtype: np.dtype[Any]) -> Array | None:
        """The values in a piece as 64-bit numbers, or None unless `dtype` plainly holds them all."""
        if piece.values is not None or dtype.kind not in "fiu":
            return None
        with suppress(TypeError, ValueError, RuntimeError):
            document: Any = simdjson.Parser().parse(self._document(piece))
            code = "d" if dtype.kind == "f" else dtype.kind
            wide = np.frombuffer(document.as_buffer(of_type=code), f"{dtype.kind}8")
            wide = wide[bool(piece.depth_before) : -1 if piece.depth_after else None]
            bounds = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            if bounds.min <= wide.min() and wide.max() <= bounds.max:
                return wide
        return None


def rectangle(structure: bytes, most_axes: int) -> tuple[int, ...] | None:
    """The shape of the nested lists that have these brackets and commas, or None if they are no rectangle."""
    head, marks = structure[: most_axes + 1], np.frombuffer(structure, np.uint8)
    rank = len(head) - len(head.lstrip(b"["))
    shape: list[int] = []
    end, item = rank, 0
    # The first list of each level, from the innermost out, must repeat its own first item.
    for level in range(1, rank + 1):
        start, closing = rank - level, b"]" * level
        searches = (
            structure.find(closing, at, at + _SEARCHED_BYTES + level)
            for at in range(end - level + 1, len(structure), _SEARCHED_BYTES)
        )
        end = next((found + level for found in searches if found >= 0), 0)
        length, left_over = divmod(end - start - 1, item + 1)
        items = marks[start + 1 : end - 1]
        if not end or left_over or (length > 1 and not _repeats(items, item)):
            return None
        shape.insert(0, length)
        item = end - start
    return tuple(shape) if end == len(structure) else None


def _repeats(items: Array, size: int) -> bool:
    """Whether `items` is its first `size` bytes again and again, with commas between."""
    return bool(items[size] == ord(",") and np.array_equal(items[size + 1 :], items[: len(items) - size - 1]))
