"""Reading request bodies, with their size capped as they stream in."""

import asyncio
import io
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from litesplit.api.http.request_state import header, service_of
from litesplit.api.uploads import TEMPORARY_FOLDER
from litesplit.config import MIB, Limits
from litesplit.errors import MalformedRequest, QueueFull, TooLarge
from litesplit.store.objects import storage_errors

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
# This many parts are joined, which copies each byte once. A buffer that grows copies it several times.
_JOINED_PARTS = 16


def too_large(limits: Limits, limit: str) -> TooLarge:
    return TooLarge(f"The body has more bytes than {limits.named(limit)}: send less, or raise the limit.")


def _reserve_buffer(request: Request, size: int) -> None:
    """Count bytes against `max_buffered_bytes`, until `RequestMiddleware` releases them at the request's end.

    A request that is alone is never refused.
    """
    service, state = service_of(request), request.scope["state"]
    state["buffered_bytes"] += size
    service.buffered_bytes += size
    if service.buffered_bytes > max(service.config.limits.max_buffered_bytes, state["buffered_bytes"]):
        limit = service.config.limits.named("max_buffered_bytes")
        raise QueueFull(f"The bytes of waiting requests have reached {limit}: try again shortly.")


def _limited_receive(request: Request, is_upload: bool) -> Receive:
    """The request's `receive`, under the size limit of an upload, which goes to disk, or of a body held in memory."""
    config, limit = service_of(request).config, "max_upload_bytes" if is_upload else "max_request_bytes"
    most, size = getattr(config.limits, limit), 0
    if int(header(request, b"content-length") or 0) > most:
        raise too_large(config.limits, limit)

    async def receive_with_timeout() -> Message:
        try:
            return await asyncio.wait_for(request.receive(), config.timeout)
        except TimeoutError:
            raise MalformedRequest(f"No more of the body came for {config.timeout:g} s: send it again.") from None

    async def receive() -> Message:
        nonlocal size
        message = await (receive_with_timeout() if size > MIB else request.receive())
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if (size := size + len(message["body"])) > most:
            raise too_large(config.limits, limit)
        if not is_upload:
            _reserve_buffer(request, len(message["body"]))
        return message

    return receive


def chunks(request: Request, is_upload: bool = False) -> AsyncIterator[bytes]:
    return Request(request.scope, _limited_receive(request, is_upload)).stream()


async def read_body(request: Request) -> bytes:
    receive = _limited_receive(request, is_upload=False)
    message = await receive()
    parts = [message["body"]]
    while message.get("more_body") and len(parts) < _JOINED_PARTS:
        message = await receive()
        parts.append(message["body"])
    # BytesIO takes and returns its buffer without a copy, whereas joining all parts would hold a large body twice.
    whole = io.BytesIO(b"".join(parts))
    del parts
    whole.seek(0, io.SEEK_END)
    while message.get("more_body"):
        message = await receive()
        whole.write(message["body"])
    body, encoding = whole.getvalue(), header(request, b"content-encoding").lower()
    if encoding in (b"", b"identity"):
        return body
    body = await asyncio.to_thread(_decompressed, body, encoding, service_of(request).config.limits)
    _reserve_buffer(request, len(body))
    return body


def _decompressed(body: bytes, encoding: bytes, limits: Limits) -> bytes:
    if encoding not in WINDOW_BITS:
        raise MalformedRequest(
            f"The Content-Encoding {encoding[:40].decode('latin-1')!r} is unknown: use gzip or deflate."
        )
    stream = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, limits.max_request_bytes + 1)
    except zlib.error as error:
        raise MalformedRequest(f"The body is not valid {encoding.decode()}: {error}.") from error
    if len(plain) > limits.max_request_bytes:
        raise too_large(limits, "max_request_bytes")
    if not stream.eof or stream.unused_data:
        raise MalformedRequest(f"The body is not one whole {encoding.decode()} stream: compress it again.")
    return plain


def is_multipart(request: Request) -> bool:
    return header(request, b"content-type").lower().startswith(b"multipart/form-data")


@asynccontextmanager
async def read_form(request: Request, is_upload: bool = False) -> AsyncIterator[FormData]:
    limits = service_of(request).config.limits
    files, field_bytes = (1, MIB) if is_upload else (limits.max_samples, limits.max_request_bytes)
    stream: Any = chunks(request, is_upload)
    parser = MultiPartParser(request.headers, stream, max_files=files, max_fields=64, max_part_size=field_bytes)
    try:
        with storage_errors(TEMPORARY_FOLDER):
            form = await parser.parse()
    except (MultiPartException, FormParserError, UnicodeError) as error:
        raise MalformedRequest(f"The multipart body cannot be read: {str(error).rstrip('.')}.") from error
    try:
        yield form
    finally:
        await form.close()
