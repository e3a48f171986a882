"""Reading multipart forms as they stream in.

Starlette's reader makes a temporary file for each part and looks at headers byte by byte, which for many small parts
takes seconds and many times the body's memory.
"""

import asyncio
import io
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import Request
from python_multipart.multipart import parse_options_header

from litesplit.api.http.bodies import chunks
from litesplit.api.http.request_state import header
from litesplit.errors import MalformedRequest

_MAX_HEAD_BYTES = 8192
_MAX_TEXT_FIELDS = 64
_HEAD_BYTES_BETWEEN_PAUSES = 8192


def is_multipart(request: Request) -> bool:
    return header(request, b"content-type").lower().startswith(b"multipart/form-data")


def _unreadable(cause: str) -> MalformedRequest:
    return MalformedRequest(f"The multipart body cannot be read: {cause}.")


def form_text(raw: bytes) -> str:
    """The text in UTF-8 or, as older clients send it, in Latin-1."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


@dataclass(slots=True)
class FormPart:
    name: str
    # None for a field of text.
    filename: str | None


class Form:
    """Gives each part's head from `parts`, and then its bytes from `content`, which must be read to its end."""

    def __init__(self, request: Request, is_upload: bool = False) -> None:
        boundary = parse_options_header(header(request, b"content-type")[:1024])[1].get(b"boundary")
        if not boundary:
            raise _unreadable("its Content-Type names no boundary")
        self._chunks, self._delimiter = chunks(request, is_upload), b"\r\n--" + boundary
        # The first delimiter needs no line break before it.
        self._buffer, self._at = b"\r\n", 0

    async def _read_more(self) -> None:
        if not (chunk := await anext(self._chunks, b"")):
            raise _unreadable("it ends before its closing boundary")
        self._buffer, self._at = self._buffer[self._at :] + chunk, 0

    async def _before(self, mark: bytes) -> bytes:
        """The few bytes up to the next `mark`, which is passed too."""
        while (end := self._buffer.find(mark, self._at, self._at + _MAX_HEAD_BYTES)) < 0:
            if len(self._buffer) - self._at >= _MAX_HEAD_BYTES:
                raise _unreadable(f"a part's headers, or what precedes the first, pass {_MAX_HEAD_BYTES:,} bytes")
            await self._read_more()
        found, self._at = self._buffer[self._at : end], end + len(mark)
        return found

    async def parts(self, max_texts: int = _MAX_TEXT_FIELDS) -> AsyncIterator[FormPart]:
        await self._before(self._delimiter)
        texts = head_bytes = 0
        while True:
            while len(self._buffer) - self._at < 2:
                await self._read_more()
            if self._buffer.startswith(b"--", self._at):
                break
            head = await self._before(b"\r\n\r\n")
            part = _part(head)
            if (texts := texts + (part.filename is None)) > max_texts:
                raise _unreadable(f"it has more than {max_texts} fields of text")
            yield part
            if (head_bytes := head_bytes + len(head)) > _HEAD_BYTES_BETWEEN_PAUSES:
                head_bytes = 0
                await asyncio.sleep(0)
        async for _ in self._chunks:
            pass

    async def content(self) -> AsyncIterator[bytes]:
        while (end := self._buffer.find(self._delimiter, self._at)) < 0:
            end = max(len(self._buffer) - len(self._delimiter), self._at)
            yield self._buffer[self._at : end]
            self._at = end
            await self._read_more()
        yield self._buffer[self._at : end]
        self._at = end + len(self._delimiter)

    async def whole(self) -> bytes:
        whole = io.BytesIO()
        async for chunk in self.content():
            whole.write(chunk)
        return whole.getvalue()

    async def text(self, part: FormPart, most: int) -> str:
        raw = b""
        async for chunk in self.content():
            if len(raw := raw + chunk) > most:
                raise MalformedRequest(
                    f"The field {part.name[:80]!r} is longer than {most:,} bytes: for a file with curl, put @ before "
                    "the file's name."
                )
        return form_text(raw)


def _part(head: bytes) -> FormPart:
    padding, *lines = head.split(b"\r\n", 16)
    if padding.strip():
        raise _unreadable("its boundary is also within a part")
    for line in lines:
        name, _, value = line.partition(b":")
        if name.lower() == b"content-disposition" and value.count(b";") < 64:
            options = parse_options_header(value)[1]
            if b"name" in options:
                filename = options.get(b"filename")
                return FormPart(form_text(options[b"name"]), None if filename is None else form_text(filename))
    raise _unreadable("a part has no Content-Disposition with a name")
