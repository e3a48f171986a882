"""Reading a large JSON body's objects, which are few, and finding where its long lists and strings lie."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Container
from typing import Any

import numpy as np
from pydantic_core import from_json

from litesplit.api.codec.json_scanner.arrays import PIECE_BYTES, JsonArray, JsonString, ListPart, not_json, rectangle
from litesplit.config import Limits
from litesplit.errors import MalformedRequest, TooLarge

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_SPACE = re.compile(rb"[ \t\r\n]{0,%d}" % PIECE_BYTES)
_SHORT_VALUE = re.compile(rb'"[^"\\]{0,256}+"|[\w.+-]{1,8192}+|\[[^\[\]{}"]{0,1024}+\]')
_SHORT_LIST = 32
_FIRST_WINDOW_BYTES = 512
# Of objects, and of lists that hold them.
_MOST_LEVELS = 64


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
        self.body, self.limits = body, limits
        self.position = len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0
        self.fields_left, self.lists_left = most_fields, limits.max_json_lists

    def document(self, known: Container[str] | None = None) -> Any:
        """The body's value. With `known`, any other field of the outermost object is refused where it stands."""
        content = self._object(0, known) if self._next() == b"{" else self._value(0)
        if self._next():
            raise not_json("trailing characters", self.position)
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
            raise not_json(f"expected `{mark.decode()}`", self.position)

    def _count_lists(self, count: int) -> None:
        self.lists_left -= count
        if self.lists_left < 0:
            raise too_many_lists(self.limits)

    def _parsed(self, end: int) -> Any:
        start, self.position = self.position, end
        try:
            return from_json(self.body[start:end], cache_strings=False)
        except ValueError as error:
            raise not_json(error, start) from error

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
            raise not_json("expected a value", self.position)
        start = end = self.position + 1
        size = _FIRST_WINDOW_BYTES
        while (quote := (text := _without_escapes(self.body[end : end + size])).find(b'"')) < 0:
            if len(text) < size:
                raise not_json("a string is not closed", self.position)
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
                raise not_json("expected a field's name", self.position)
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
        first, lists_left, pieces, structure = self.position, self.lists_left, [], io.BytesIO()
        depth, size, has_strings = 0, PIECE_BYTES, False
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
                    raise not_json("a list is not closed", start)
                self.position, self.lists_left = first, lists_left
                return None
            if after > self.limits.max_json_depth:
                raise too_deep(self.limits)
            self._count_lists(opened)
            if after <= 0 and values is None:
                self.position, marks = start + text.rfind(b"]", 0, cut) + 1, marks[: marks.rfind(b"]") + 1]
            pieces.append(ListPart(start, self.position, depth, max(after, 0), values))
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
        return JsonArray(self.body, pieces, rectangle(structure, self.limits.max_json_depth))
