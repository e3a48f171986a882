"""Reading a multipart form as it streams in, under the rules that every route shares.

This drives python-multipart's parser itself, since Starlette's reader makes a temporary file for each part, and refuses
nothing until it has read them all.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from fastapi import Request
from pydantic.fields import FieldInfo
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from litesplit.api.http.requests.bodies import chunks
from litesplit.api.http.requests.body_buffer import BodyBuffer
from litesplit.api.http.requests.state import header, service_of
from litesplit.config import Limits
from litesplit.errors import MalformedRequest, TooLarge

# It warns of each fault that it then raises, and that is the client's to read, in the reply.
logging.getLogger("python_multipart").setLevel(logging.ERROR)
_MAX_VALUE_BYTES = 1 << 16
# Of the parts that are no inputs, blank ones included.
_MAX_FIELDS = 64
# The parser takes microseconds for each part, so other requests get a turn after this many bytes that hold any.
_STEP_BYTES = 1 << 15
_FEW_PARTS = 16


@dataclass(frozen=True, kw_only=True)
class FormField:
    """A field for a file, or for a long text."""

    description: str = ""
    # Each part of such a field is an input, and counts against `max_samples`.
    repeats: bool = False
    # None leaves it to the limit on the whole body.
    max_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class FormLayout:
    """The fields that a route's form may have, by name. A name may be both among the texts and among the files."""

    description: str = ""
    # Short texts, which a schema then reads.
    values: Mapping[str, FieldInfo] = field(default_factory=dict)
    texts: Mapping[str, FormField] = field(default_factory=dict)
    files: Mapping[str, FormField] = field(default_factory=dict)
    # For files under any other name, which are inputs. None refuses them.
    other_files: FormField | None = None


class FormPart(NamedTuple):
    name: str
    # None for a text.
    filename: str | None
    content: bytes

    def text(self) -> str:
        try:
            return self.content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise MalformedRequest(f"The field {self.name!r} is not in UTF-8: send it in that encoding.") from error


class Form(NamedTuple):
    """What a form holds, less the fields that were left blank, which a browser sends too."""

    values: dict[str, str]
    # The long texts and the files, in order.
    parts: list[FormPart]

    def content(self, name: str) -> bytes | None:
        return next((part.content for part in self.parts if part.name == name), None)


def is_multipart(request: Request) -> bool:
    return header(request, b"content-type").lower().startswith(b"multipart/form-data")


def _unreadable(cause: object) -> MalformedRequest:
    return MalformedRequest(f"The multipart body cannot be read: {cause}.")


def _file_hint(name: str) -> str:
    return f"for a file with curl, put @ before the file's name, as in -F {name[:80]}=@FILE"


async def read_form(request: Request, layout: FormLayout, upload: IO[bytes] | None = None) -> Form:
    """The request's form. With `upload`, its file is written there as it arrives, and that part has no content."""
    boundary = parse_options_header(header(request, b"content-type")[:1024])[1].get(b"boundary")
    if not boundary:
        raise _unreadable("its Content-Type names no boundary")
    reader = _FormReader(layout, service_of(request).config.limits, is_upload=upload is not None)
    try:
        parser = reader.parser(boundary)
        size = 0
        async for chunk in chunks(request, is_upload=upload is not None):
            for start in range(0, len(chunk), _STEP_BYTES):
                parts_before = reader.part_count
                size += parser.write(chunk[start : start + _STEP_BYTES])
                if reader.part_count > max(parts_before, _FEW_PARTS):
                    await asyncio.sleep(0)
                elif not reader.part_count and size >= _STEP_BYTES:
                    raise _unreadable(f"no part begins within its first {_STEP_BYTES:,} bytes")
            if upload is not None and reader.unwritten:
                await asyncio.to_thread(upload.writelines, reader.unwritten)
                reader.unwritten.clear()
    except FormParserError as error:
        raise _unreadable(error) from error
    # The parser's own `finalize` takes a body that is cut short for a whole one.
    if not reader.has_ended:
        raise _unreadable("it ends before its closing boundary")
    return reader.form


class _FormReader:
    """The parser's callbacks, which build a `Form`, and refuse a part as soon as it breaks a rule."""

    def __init__(self, layout: FormLayout, limits: Limits, is_upload: bool) -> None:
        self._layout = layout
        self._limits = limits
        self._is_upload = is_upload
        self.form = Form({}, [])
        # What has arrived of an upload's file.
        self.unwritten: list[memoryview] = []
        self.has_ended = False
        self.part_count = self._input_count = 0
        # The fields that may not come again.
        self._given: set[str] = set()
        self._header_name = self._header_value = self._disposition = b""

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._add_header_name,
                "on_header_value": self._add_header_value,
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._add_content,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def _add_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _add_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _begin_part(self) -> None:
        options = parse_options_header(self._disposition)[1]
        self._disposition = b""
        if b"name" not in options:
            raise _unreadable("a part has no Content-Disposition with a name")
        # A name only labels its part, so one in another encoding is shown with escapes, and costs no request.
        self._name = options[b"name"].decode(errors="backslashreplace")
        self._filename = options[b"filename"].decode(errors="backslashreplace") if b"filename" in options else None
        self._field = self._find_field()
        self._content = BodyBuffer()
        self._size = 0
        self._repeats = self._field is not None and self._field.repeats
        if self._name in self._given and not self._repeats:
            raise MalformedRequest(f"The field {self._name[:80]!r} is given twice: send it once.")
        self.part_count += 1
        self._input_count += self._repeats or (self._field is not None and self._field is self._layout.other_files)
        if self._input_count > self._limits.max_samples:
            raise TooLarge(f"The form has more inputs than {self._limits.named('max_samples')}: send fewer at once.")
        if self.part_count - self._input_count > _MAX_FIELDS:
            raise _unreadable(f"it has more than {_MAX_FIELDS} fields")

    def _find_field(self) -> FormField | None:
        """The part's field, or None for a short text."""
        layout, name = self._layout, self._name
        if self._filename is not None:
            if found := layout.files.get(name, layout.other_files):
                return found
            fields = " or ".join(map(repr, layout.files))
            raise MalformedRequest(f"The field {name[:80]!r} takes no file: send it under {fields}.")
        # /docs sends a file that was not chosen as a blank text.
        if name in layout.texts or name in layout.values or name in layout.files:
            return layout.texts.get(name)
        known = ", ".join({**layout.files, **layout.texts, **layout.values})
        raise MalformedRequest(f"The field {name[:80]!r} is unknown: use one of {known} or, {_file_hint(name)}.")

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        self._size += end - start
        if self._field is None:
            if self._size > _MAX_VALUE_BYTES:
                raise MalformedRequest(
                    f"The field {self._name!r} is longer than {_MAX_VALUE_BYTES:,} bytes: {_file_hint(self._name)}."
                )
        elif self._field.max_bytes and self._size > self._field.max_bytes:
            raise TooLarge(f"The field {self._name!r} is longer than {self._field.max_bytes:,} bytes: shorten it.")
        if self._is_upload and self._filename is not None:
            self.unwritten.append(memoryview(data)[start:end])
        else:
            self._content.add(memoryview(data)[start:end])

    def _end_part(self) -> None:
        part = FormPart(self._name, self._filename, self._content.whole())
        if self._is_blank(part):
            return
        if not self._repeats:
            self._given.add(part.name)
        if self._field is not None:
            self.form.parts.append(part)
        elif part.name in self._layout.values:
            self.form.values[part.name] = part.text().strip()
        else:
            raise MalformedRequest(f"The field {part.name!r} is no file: {_file_hint(part.name)}.")

    def _is_blank(self, part: FormPart) -> bool:
        if part.filename is not None:
            return not part.filename and not self._size
        # A text that is an input keeps its place among the others.
        return not self._repeats and self._size <= _MAX_VALUE_BYTES and not part.content.strip()

    def _end(self) -> None:
        self.has_ended = True
