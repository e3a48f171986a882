"""A connection straight from a server to an actor. Ray places, names and watches actors, but its calls take 4 ms."""

import asyncio
import hmac
import logging
import pickle
import secrets
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, cast

from litesplit.workers.background_tasks import start_task
from litesplit.workers.ipc.channel import pickled

log = logging.getLogger(__name__)
# The pickle's length, and the count of the buffers that follow it.
_HEADER = struct.Struct("<QI")
# From this size, an array goes from its own memory to the socket, and from there into its own again.
_DIRECT_BYTES = 1 << 16
_GREETING_SECONDS = 5


class Entrance(NamedTuple):
    host: str
    port: int
    # Told only through Ray, so the port lets in no one whom Ray would not.
    secret: bytes


class Wire(asyncio.BufferedProtocol):
    """With a `secret`, nothing is read or told to `on_admitted` until the other side has sent it."""

    def __init__(self, secret: bytes = b"", on_admitted: Callable[["Wire"], None] = lambda _: None) -> None:
        self._secret, self._on_admitted = secret, on_admitted
        self._arrived: asyncio.Queue[tuple[bytearray, list[bytearray]] | None] = asyncio.Queue()
        self._scratch, self._unfilled = memoryview(bytearray(_DIRECT_BYTES)), memoryview(b"")
        self._parts = self._expected_parts()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._advance(0)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:
            log.warning("A connection between a server and a Ray worker broke: %r", exc)
        self._arrived.put_nowait(None)

    def _expected_parts(self) -> Iterator[bytearray]:
        """Each is full by the time the next is asked for."""
        impatience = asyncio.get_running_loop().call_later(_GREETING_SECONDS, self.close)
        yield (greeting := bytearray(len(self._secret)))
        impatience.cancel()
        if not hmac.compare_digest(greeting, self._secret):
            log.warning("Refusing a connection that did not send this Ray worker's secret")
            self.close()
            while True:
                yield bytearray(_DIRECT_BYTES)
        self._on_admitted(self)
        while True:
            yield (header := bytearray(_HEADER.size))
            length, count = _HEADER.unpack(header)
            yield (sizes := bytearray(8 * count))
            yield (body := bytearray(length))
            yield from (buffers := [bytearray(size) for size in struct.unpack(f"<{count}Q", sizes)])
            self._arrived.put_nowait((body, buffers))
            del body, buffers

    def _advance(self, filled: int) -> None:
        self._unfilled = self._unfilled[filled:]
        while not self._unfilled:
            self._unfilled = memoryview(next(self._parts))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled if len(self._unfilled) >= _DIRECT_BYTES else self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if len(self._unfilled) >= _DIRECT_BYTES:
            self._advance(nbytes)
            return
        data = self._scratch[:nbytes]
        while size := min(len(data), len(self._unfilled)):
            self._unfilled[:size], data = data[:size], data[size:]
            self._advance(size)

    def send(self, message: Any) -> None:
        body, large = pickled(message, _DIRECT_BYTES)
        sizes = struct.pack(f"<{len(large)}Q", *map(len, large))
        for part in memoryview(_HEADER.pack(len(body), len(large)) + sizes + body), *large:
            if not self._transport.is_closing():
                self._transport.write(part)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Until the other side is gone."""
        while frame := await self._arrived.get():
            yield pickle.loads(frame[0], buffers=frame[1])

    def close(self) -> None:
        self._transport.abort()


async def listen(host: str, serve: Callable[[Wire], Awaitable[None]]) -> tuple[asyncio.Server, Entrance]:
    secret = secrets.token_bytes(32)

    async def serve_then_close(wire: Wire) -> None:
        with closing(wire):
            await serve(wire)

    def admit(wire: Wire) -> None:
        start_task(serve_then_close(wire), "Serving a server's connection")

    server = await asyncio.get_running_loop().create_server(lambda: Wire(secret, admit), host, 0)
    return server, Entrance(host, server.sockets[0].getsockname()[1], secret)


async def dial(entrance: Entrance) -> Wire:
    opening = asyncio.get_running_loop().create_connection(Wire, entrance.host, entrance.port)
    transport, wire = await asyncio.wait_for(opening, _GREETING_SECONDS)
    transport.write(entrance.secret)
    return wire
