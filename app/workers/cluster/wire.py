"""A connection straight from a server to an actor. Ray places, names and watches actors, but its calls take 4 ms."""

import asyncio
import hmac
import pickle
import secrets
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

_LENGTH = struct.Struct("<Q")
_BUFFER_BYTES = 4 << 20
_GREETING_SECONDS = 5


class Entrance(NamedTuple):
    host: str
    port: int
    # Told only through Ray, so the port lets in no one whom Ray would not.
    secret: bytes


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            body = pickle.dumps(message, 5)
            self._writer.writelines([_LENGTH.pack(len(body)), body])

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Until the other side is gone."""
        with suppress(OSError, EOFError):
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                yield pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()


async def listen(host: str, serve: Callable[[Wire], Awaitable[None]]) -> tuple[asyncio.Server, Entrance]:
    secret = secrets.token_bytes(32)

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Wire(reader, writer)) as wire, suppress(OSError, EOFError):
            if hmac.compare_digest(await asyncio.wait_for(reader.readexactly(len(secret)), _GREETING_SECONDS), secret):
                await serve(wire)

    server = await asyncio.start_server(greet, host, 0, limit=_BUFFER_BYTES)
    return server, Entrance(host, server.sockets[0].getsockname()[1], secret)


async def dial(entrance: Entrance) -> Wire:
    opening = asyncio.open_connection(entrance.host, entrance.port, limit=_BUFFER_BYTES)
    reader, writer = await asyncio.wait_for(opening, _GREETING_SECONDS)
    writer.write(entrance.secret)
    return Wire(reader, writer)
