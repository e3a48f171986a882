"""uvicorn's HTTP protocol, with an end for clients that stall, and fewer copies and system calls."""

import asyncio
import fcntl
import logging
import select
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from litesplit.api.http.buffers import BodyAllowance
from litesplit.errors import LitesplitError, MalformedRequest, QueueFull

log = logging.getLogger(__name__)
MIN_BYTES_A_SECOND = 500
_HEAD_SECONDS = 10
_MAX_HEAD_BYTES = 1 << 16
_MAX_PIPELINED = 256
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)


class _HeadHolder:
    """Stands in for a request's transport until it has had a reply's head and body, and writes them as one."""

    __slots__ = ("_cycle", "_head", "_transport")

    def __init__(self, cycle: Any) -> None:
        self._cycle = cycle
        self._transport = cycle.transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = data
            return
        self._cycle.transport = self._transport
        self._transport.writelines((self._head, data))

    def close(self) -> None:
        self._transport.close()


class HttpProtocol(HttpToolsProtocol):
    """One connection. A timer looks at it now and then, so that a prompt request pays for no timer of its own.

    The lifespan's state gives it `buffers`, and `timeout`: how many seconds a client may fall behind the least pace.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"connection": self}
        self._timeout: float = self.app_state["timeout"]
        self._interval = min(self._timeout / 4, 0.25)
        self._credit: float = self._timeout
        self._head_seconds = 0.0
        self._is_in_body = False
        self.on_lost: Callable[[], None] | None = None
        # What a streamed reply keeps in memory until it has been sent.
        self.reply_bytes = 0
        self._head_bytes = self._moved = self._unsent = 0
        self._unread_reply = BodyAllowance(self.app_state["buffers"], self._drop_reply, is_reply=True)
        self._timer = self.loop.call_later(self._interval, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self.on_lost:
            self.on_lost()
        self._unread_reply.release()
        # These refer back to the connection, which would then wait for the garbage collector.
        del self._unread_reply, self.app_state["connection"]
        super().connection_lost(exc)
        self.scope = self.cycle = None  # type: ignore[assignment]
        self.pipeline.clear()

    @property
    def _is_idle(self) -> bool:
        """Whether an earlier request has come, and nothing of the next one's headers."""
        return self.cycle is not None and not self._head_bytes

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._head_seconds = 0
        self._head_bytes += len(data)
        super().data_received(data)
        # The parser itself would gather headers, trailers and pipelined requests without end.
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are longer than {_MAX_HEAD_BYTES:,} bytes.")
        elif len(self.pipeline) > _MAX_PIPELINED:
            self._abort(f"pipelined more than {_MAX_PIPELINED} requests")
        elif self._is_in_body and self.cycle.response_complete:
            # The rest of a refused body is thrown away, one read for each turn of the loop.
            self.flow.pause_reading()
            self.loop.call_soon(self.flow.resume_reading)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._is_in_body = True
        self._credit = self._timeout
        self._head_seconds = 0

    def on_body(self, body: bytes) -> None:
        """Take in a part of the body, a large one without copying it.

        uvicorn copies each part into a bytearray and out again, but adding one to empty bytes copies nothing.
        """
        self._head_bytes = 0
        self._moved += len(body)
        cycle: Any = self.cycle
        if not cycle.body and len(body) > HIGH_WATER_LIMIT:
            cycle.body = b""
        elif type(cycle.body) is bytes:
            # Adding many small parts to bytes would take quadratic time.
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        self._head_bytes = 0
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._credit = self._timeout
        self._unread_reply.moved(self._unread_reply.held)
        super().resume_writing()

    def _check(self) -> None:
        self._timer = self.loop.call_later(self._interval, self._check)
        moved, self._moved = self._moved, 0
        if buffered := self.transport.get_write_buffer_size():
            before, self._unsent = self._unsent, buffered + self._bytes_in_kernel()
            read = max(before - self._unsent, 0)
            self._unread_reply.moved(read)
            self._unread_reply.add(buffered + self.reply_bytes - self._unread_reply.held)
            self._unread_reply.wait()
            if self._falls_behind(moved + read):
                self._abort("does not read its reply")
            return
        self._unread_reply.release()
        is_answered = self.cycle is None or self.cycle.response_complete
        if self._is_in_body:
            # While reading is paused, or the client waits to be told to go on, the delay is ours.
            is_our_turn = self.flow.read_paused or self.cycle.waiting_for_100_continue
            if not is_our_turn and self._falls_behind(moved):
                self._end_slow_body(is_answered)
        elif is_answered:
            self._head_seconds += self._interval
            # uvicorn's own timer for idle connections does not run if a body went on arriving after its reply.
            allowed = self.timeout_keep_alive if self._is_idle else min(self._timeout, _HEAD_SECONDS)
            if self._head_seconds > allowed:
                self.transport.close()

    def on_response_complete(self) -> None:
        self._head_seconds = 0
        super().on_response_complete()

    def join_head_and_body(self, scope: Scope) -> None:
        """Send the request's reply, which must come whole and at once, in one packet where two would cost double."""
        cycle: Any = self.cycle
        if cycle and cycle.scope is scope:
            cycle.transport = _HeadHolder(cycle)

    def watch(self, on_lost: Callable[[], None]) -> bool:
        """Have the function called when the connection ends, or return False if it has."""
        if self.transport.is_closing():
            return False
        self.on_lost = on_lost
        # A large body leaves reading paused, and the end would go unseen.
        self.flow.resume_reading()
        return True

    def has_client_left(self) -> bool:
        """Whether the client has closed the connection. This asks the kernel, which knows before the event loop."""
        if self.transport.is_closing():
            return True
        watcher = select.poll()
        watcher.register(self.transport.get_extra_info("socket").fileno(), _PEER_CLOSED)
        return bool(watcher.poll(0))

    def _falls_behind(self, moved: int) -> bool:
        self._credit = min(self._credit - self._interval + moved / MIN_BYTES_A_SECOND, self._timeout)
        return self._credit < 0

    def _bytes_in_kernel(self) -> int:
        """What the socket has yet to deliver. It holds megabytes, which would hide a slow reader's progress."""
        with suppress(OSError):
            queued = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(queued, sys.byteorder)
        return 0

    def _end_slow_body(self, is_answered: bool) -> None:
        if is_answered:
            self.transport.close()
            return
        pace = f"{self._timeout:g} s behind a pace of {MIN_BYTES_A_SECOND} bytes a second"
        self._interrupt(MalformedRequest(f"The body stopped, or fell {pace}: send it again."))

    def _interrupt(self, error: LitesplitError) -> None:
        """Wake the request that waits for its body, which then answers with the error, and closes."""
        if self.cycle:
            self.cycle.scope["state"]["interruption"] = error
            self.cycle.keep_alive = False
            self.cycle.message_event.set()

    def drop_body(self) -> None:
        limit = self.app_state["buffers"].limits.named("max_buffered_bytes")
        self._interrupt(QueueFull(f"The body was still arriving when other requests needed {limit}: send it again."))

    def _drop_reply(self) -> None:
        self._abort("reads its reply too slowly, while others need the memory")

    def _abort(self, reason: str) -> None:
        log.info("Closing a connection whose client %s", reason)
        self.transport.abort()
