"""Reading request bodies, with their size capped as they stream in."""

import io
import zlib
from collections.abc import AsyncIterator
from functools import partial

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from litesplit.api.codec.offload import in_thread
from litesplit.api.codec.parsing import M, read_json, validated
from litesplit.api.http.buffers import BodyAllowance
from litesplit.api.http.requests.body_buffer import BodyBuffer
from litesplit.api.http.requests.state import header, service_of
from litesplit.config import MIB, Limits
from litesplit.errors import MalformedRequest, TooLarge

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_INFLATED_BYTES = 8 * MIB


def _too_large(limits: Limits, limit: str) -> TooLarge:
    return TooLarge(f"The body has more bytes than {limits.named(limit)}: send less, or raise the limit.")


def _limited_receive(request: Request, is_upload: bool) -> Receive:
    """The request's `receive`, under the size limit of an upload, which goes to disk, or of a body held in memory.

    The latter counts against `max_buffered_bytes`, until `RequestMiddleware` releases it at the request's end.
    """
    limits = service_of(request).config.limits
    limit = "max_upload_bytes" if is_upload else "max_request_bytes"
    most = getattr(limits, limit)
    size = 0
    state = request.scope["state"]
    allowance: BodyAllowance = state["allowance"]
    if int(header(request, b"content-length") or 0) > most:
        raise _too_large(limits, limit)

    async def receive() -> Message:
        nonlocal size
        allowance.wait()
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if "interruption" in state:
            raise state.pop("interruption")
        length = len(message["body"])
        allowance.moved(length)
        if (size := size + length) > most:
            raise _too_large(limits, limit)
        if not is_upload:
            allowance.add(length, is_complete=not message.get("more_body"))
        return message

    return receive


def chunks(request: Request, is_upload: bool = False) -> AsyncIterator[bytes]:
    return Request(request.scope, _limited_receive(request, is_upload)).stream()


async def read_body(request: Request) -> bytes:
    receive = _limited_receive(request, is_upload=False)
    message = await receive()
    body: bytes = message["body"]
    if message.get("more_body"):
        (buffer := BodyBuffer()).add(body)
        while message.get("more_body"):
            buffer.add((message := await receive())["body"])
        body = buffer.whole()
    encoding = header(request, b"content-encoding").lower()
    if encoding in (b"", b"identity"):
        return body
    return await _decompressed(body, encoding, request.scope["state"]["allowance"], service_of(request).config.limits)


async def read_fields(request: Request, schema: type[M]) -> M:
    """The body as JSON of this schema, whatever its content type, since `curl -d` calls it a form."""
    return validated(schema, await read_json(await read_body(request) or b"{}", service_of(request).config.limits))


async def _decompressed(body: bytes, encoding: bytes, allowance: BodyAllowance, limits: Limits) -> bytes:
    """The body decompressed a step at a time, each counted against the limits before the next is taken."""
    if encoding not in WINDOW_BITS:
        raise MalformedRequest(
            f"The Content-Encoding {encoding[:40].decode('latin-1')!r} is unknown: use gzip or deflate."
        )
    stream = zlib.decompressobj(WINDOW_BITS[encoding])
    packed = io.BytesIO(body)
    plain = BodyBuffer()
    while not stream.eof:
        given = stream.unconsumed_tail or packed.read(MIB)
        try:
            step = await in_thread(partial(stream.decompress, given, _INFLATED_BYTES))
        except zlib.error as error:
            raise MalformedRequest(f"The body is not valid {encoding.decode()}: {error}.") from error
        if not given and not step:
            break
        if plain.size + len(step) > limits.max_request_bytes:
            raise _too_large(limits, "max_request_bytes")
        allowance.add(len(step))
        plain.add(step)
    if not stream.eof or stream.unused_data or packed.read(1):
        raise MalformedRequest(f"The body is not one whole {encoding.decode()} stream: compress it again.")
    return plain.whole()
