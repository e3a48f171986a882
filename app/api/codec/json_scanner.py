"""Reading a large JSON body without an object for each value.

The scanner reads the body's objects, which are few. Long lists and strings stay text until the model's types say what
they must become, and are then read a piece at a time, so that no step holds Python's lock for long.
"""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import simdjson
from pydantic_core import from_json

from litesplit.config import Limits
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import MalformedRequest, TooLarge

PIECE_BYTES = 1 << 18
# Two escapes make one character outside the basic plane.
_LONGEST_CHARACTER = len(rb"\ud83d\ude00")
_SEARCHED_BYTES = 1 << 22
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_SPACE = re.compile(rb"[ \t\r\n]{0,%d}" % PIECE_BYTES)
_SHORT_VALUE = re.compile(rb'"[^"\\]{0,256}+"|[\w.+-]{1,8192}+|\[[^\[\]{}"]{0,1024}+\]')
_SHORT_LIST = 32
_FIRST_WINDOW_BYTES = 512
# Of objects, and of lists that hold them.
_MOST_LEVELS = 64


def _not_json(problem: object, position: int) -> MalformedRequest:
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
                    raise _not_json(error, start) from error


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
            raise _not_json(error, piece.start) from error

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


def _rectangle(structure: bytes, most_axes: int) -> tuple[int, ...] | None:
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


class TooManyFields(Exception):
    pass


def too_deep(limits: Limits) -> TooLarge:
    return TooLarge(f"The JSON is nested deeper than {limits.named('max_json_depth')}: send flat data and a shape.")


def too_many_lists(limits: Limits) -> TooLarge:
    return TooLarge(f"The JSON has more lists than {limits.named('max_json_lists')}: send flat data, or b64.")


def unknown_field(name: str) -> MalformedRequest:
    return MalformedRequest(f"The field {name[:80]!r} is unknown: check its spelling against /docs.")


def _without_escapes(text: bytes) -> bytes:
    """The text at the same length, with no quote left that a backslash escapes."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _without_strings(text: bytes) -> bytes:
    """The text at the same length, with zero bytes for what its strings hold."""
    codes = np.frombuffer(_without_escapes(text), np.uint8)
    return (codes * ~np.logical_xor.accumulate(codes == ord('"'))).tobytes()


def _before_any(text: bytes, stops: bytes) -> bytes:
    for stop in stops:
        if (found := text.find(stop)) >= 0:
            text = text[:found]
    return text


class Scanner:
    """One pass over a body. Raises `TooManyFields` rather than make more than `most_fields` fields and items."""

    def __init__(self, body: bytes, limits: Limits, most_fields: int) -> None:
        self.body = body
        self.limits = limits
        self.position = len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0
        self.fields_left = most_fields
        self.lists_left = limits.max_json_lists

    def document(self, known: Container[str] | None = None) -> Any:
        """The body's value. With `known`, any other field of the outermost object is refused where it stands."""
        content = self._object(0, known) if self._next() == b"{" else self._value(0)
        if self._next():
            raise _not_json("trailing characters", self.position)
        return content

    def _next(self) -> bytes:
        """Skip white space, and return the byte after it."""
        while (space := _SPACE.match(self.body, self.position)) and space.end() > self.position:
            self.position = space.end()
        return self.body[self.position : self.position + 1]

    def _takes(self, mark: bytes) -> bool:
        found = self._next() == mark
        self.position += found
        return found

    def _expect(self, mark: bytes) -> None:
        if not self._takes(mark):
            raise _not_json(f"expected `{mark.decode()}`", self.position)

    def _count_lists(self, count: int) -> None:
        self.lists_left -= count
        if self.lists_left < 0:
            raise too_many_lists(self.limits)

    def _parsed(self, end: int) -> Any:
        start, self.position = self.position, end
        try:
            return from_json(self.body[start:end], cache_strings=False)
        except ValueError as error:
            raise _not_json(error, start) from error

    def _value(self, level: int, is_item: bool = False) -> Any:
        self.fields_left -= 1
        if self.fields_left < 0:
            raise TooManyFields
        if level > _MOST_LEVELS:
            raise too_deep(self.limits)
        first = self._next()
        if first == b"{":
            return self._object(level)
        if first == b"[" and not _SHORT_VALUE.match(self.body, self.position):
            array = None if is_item else self._array()
            if array is None:
                return self._list(level)
            # A shape is wanted as a list, however it is spaced.
            is_short = array.shape is not None and len(array.shape) == 1 and array.shape[0] <= _SHORT_LIST
            return [value for piece in array.pieces for value in array.values(piece)] if is_short else array
        return self._scalar()

    def _scalar(self) -> Any:
        """A number, a word, a string, or a short and flat list of numbers."""
        if short := _SHORT_VALUE.match(self.body, self.position):
            return self._parsed(short.end())
        if self._next() != b'"':
            raise _not_json("expected a value", self.position)
        start = end = self.position + 1
        size = _FIRST_WINDOW_BYTES
        while (quote := (text := _without_escapes(self.body[end : end + size])).find(b'"')) < 0:
            if len(text) < size:
                raise _not_json("a string is not closed", self.position)
            end, size = end + size - text.endswith(b"\\"), min(2 * size, PIECE_BYTES)
        if (end := end + quote) - start <= PIECE_BYTES:
            return self._parsed(end + 1)
        self.position = end + 1
        return JsonString(self.body, start, end)

    def _object(self, level: int, known: Container[str] | None = None) -> dict[str, Any]:
        self._expect(b"{")
        self._count_lists(1)
        members: dict[str, Any] = {}
        while not self._takes(b"}"):
            if members:
                self._expect(b",")
            if self._next() != b'"' or not isinstance(key := self._scalar(), str):
                raise _not_json("expected a field's name", self.position)
            if known is not None and key not in known:
                raise unknown_field(key)
            self._expect(b":")
            members[key] = self._value(level + 1)
        return members

    def _list(self, level: int) -> list[Any]:
        self._expect(b"[")
        self._count_lists(1)
        items: list[Any] = []
        while not self._takes(b"]"):
            if items:
                self._expect(b",")
            items.append(self._value(level + 1, is_item=True))
        return items

    def _array(self) -> JsonArray | None:
        """The list that starts here, cut into pieces at commas. None, with nothing read, if it holds an object."""
        state_before = self.position, self.lists_left
        pieces = []
        structure = io.BytesIO()
        depth = 0
        size = PIECE_BYTES
        has_strings = False
        while True:
            start = self.position
            window = self.body[start : start + size]
            text = _before_any(_without_strings(window), b"{}:") if has_strings else _before_any(window, b'"{}')
            is_last = len(text) < size
            if not is_last and b"," not in text and size < PIECE_BYTES:
                size *= 2
                continue
            cut = len(text) if is_last else text.rfind(b",")
            if cut < 0:
                marks, values = self._long_piece()
            else:
                marks, values = text.translate(None, _ALL_BUT_STRUCTURE), None
                marks = marks if is_last else marks[: marks.rfind(b",")]
                self.position = start + cut
            codes = np.frombuffer(marks, np.uint8)
            opened = int(np.count_nonzero(codes == ord("[")))
            after = depth + opened - int(np.count_nonzero(codes == ord("]")))
            if after > 0 and (is_last or self._next() != b","):
                stop, self.position = self._next(), start
                if stop == b'"' and not has_strings:
                    size, has_strings = _FIRST_WINDOW_BYTES, True
                    continue
                if stop != b"{":
                    raise _not_json("a list is not closed", start)
                self.position, self.lists_left = state_before
                return None
            if after > self.limits.max_json_depth:
                raise too_deep(self.limits)
            self._count_lists(opened)
            if after <= 0 and values is None:
                self.position, marks = start + text.rfind(b"]", 0, cut) + 1, marks[: marks.rfind(b"]") + 1]
            pieces.append(
                ListPart(start=start, end=self.position, depth_before=depth, depth_after=max(after, 0), values=values)
            )
            structure.write(marks)
            if after <= 0:
                return self._with_shape(pieces, structure.getvalue())
            structure.write(b",")
            self.position += 1
            depth, size = after, min(2 * size, PIECE_BYTES)

    def _long_piece(self) -> tuple[bytes, list[Any]]:
        """The brackets and the value, if any, up to the next comma, which a long string or space puts far away."""
        opened = closed = 0
        while opened <= self.limits.max_json_depth and self._takes(b"["):
            opened += 1
        if opened > self.limits.max_json_depth:
            raise too_deep(self.limits)
        values = [] if opened and self._next() in (b"]", b"{") else [self._scalar()]
        while closed <= self.limits.max_json_depth and self._takes(b"]"):
            closed += 1
        return b"[" * opened + b"]" * closed, values

    def _with_shape(self, pieces: list[ListPart], structure: bytes) -> JsonArray:
        if structure.startswith(b"[" * (self.limits.max_json_depth + 1)):
            raise too_deep(self.limits)
        return JsonArray(self.body, pieces, _rectangle(structure, self.limits.max_json_depth))
