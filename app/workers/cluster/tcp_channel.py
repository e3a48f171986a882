"""A connection straight from a server to an actor. Ray places, names and watches actors, but its calls take 4 ms."""

import asyncio
import hmac
import logging
import secrets
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, cast

from litesplit.engine.tflite.dtypes import Array
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.ipc.codec import Codec, Location, MalformedMessage, raw_bytes
from litesplit.workers.ipc.messages import Message

log = logging.getLogger(__name__)
# The body's length, and the count of the buffers that follow it.
_HEADER = struct.Struct("<QI")
# From this size, an array goes from its own memory to the socket, and from there into its own again.
_DIRECT_BYTES = 1 << 16
_HANDSHAKE_SECONDS = 5


class Endpoint(NamedTuple):
    host: str
    port: int
    # Handed out only through Ray, so only those with access to the cluster can use the port.
    secret: bytes


class TcpChannel(asyncio.BufferedProtocol):
    """Messages over TCP. With a `secret`, the peer must send that first, and then `on_authenticated` runs."""

    def __init__(self, secret: bytes = b"", on_authenticated: Callable[["TcpChannel"], None] = lambda _: None) -> None:
        self._secret = secret
        self._on_authenticated = on_authenticated
        self._arrived: asyncio.Queue[tuple[bytearray, list[bytearray]] | None] = asyncio.Queue()
        self._scratch = memoryview(bytearray(_DIRECT_BYTES))
        self._unfilled = memoryview(b"")
        self._parts = self._expected_parts()
        self._codec = Codec(self._place, lambda location: self._buffers[location[0]])
        # Those that follow the message that is being encoded or decoded.
        self._buffers: list[Any] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._advance(0)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:
            log.warning("A connection between a server and a Ray worker broke: %r", exc)
        self._arrived.put_nowait(None)

    def _expected_parts(self) -> Iterator[bytearray]:
        """The buffers to fill with the incoming bytes, in order. Each is full by the time the next is asked for."""
        timeout = asyncio.get_running_loop().call_later(_HANDSHAKE_SECONDS, self.close)
        yield (received_secret := bytearray(len(self._secret)))
        timeout.cancel()
        if not hmac.compare_digest(received_secret, self._secret):
            log.warning("Refusing a connection that did not send this Ray worker's secret")
            self.close()
            while True:
                yield bytearray(_DIRECT_BYTES)
        self._on_authenticated(self)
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

    def _place(self, array: Array) -> Location | None:
        if array.nbytes < _DIRECT_BYTES:
            return None
        self._buffers.append(raw_bytes(array))
        return len(self._buffers) - 1, 0

    def send(self, message: Message) -> None:
        try:
            body = self._codec.encode(message)
        finally:
            large, self._buffers = self._buffers, []
        sizes = struct.pack(f"<{len(large)}Q", *map(len, large))
        for part in memoryview(_HEADER.pack(len(body), len(large)) + sizes + body), *large:
            if not self._transport.is_closing():
                self._transport.write(part)

    async def __aiter__(self) -> AsyncIterator[Message]:
        """The messages that arrive, until the connection ends or brings something else."""
        while frame := await self._arrived.get():
            body, self._buffers = frame
            try:
                message = self._codec.decode(body)
            except MalformedMessage as error:
                log.error("Closing a connection between a server and a Ray worker, over a bad message: %s", error)
                self.close()
                return
            finally:
                self._buffers = []
            yield message

    def close(self) -> None:
        self._transport.abort()


async def listen(host: str, serve: Callable[[TcpChannel], Awaitable[None]]) -> tuple[asyncio.Server, Endpoint]:
    secret = secrets.token_bytes(32)

    async def serve_then_close(channel: TcpChannel) -> None:
        with closing(channel):
            await serve(channel)

    def start_serving(channel: TcpChannel) -> None:
        start_task(serve_then_close(channel), "Serving a server's connection")

    server = await asyncio.get_running_loop().create_server(lambda: TcpChannel(secret, start_serving), host, 0)
    return server, Endpoint(host, server.sockets[0].getsockname()[1], secret)


async def open_channel(endpoint: Endpoint) -> TcpChannel:
    opening = asyncio.get_running_loop().create_connection(TcpChannel, endpoint.host, endpoint.port)
    transport, channel = await asyncio.wait_for(opening, _HANDSHAKE_SECONDS)
    transport.write(endpoint.secret)
    return channel
