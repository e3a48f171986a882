"""An HTTP process's connection to one worker."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from itertools import count
from typing import Any, Protocol

from app.errors import DeadlineExceeded
from app.workers.channel import Channel
from app.workers.jobs import Call, Cancel, Forget, Job, Reply, Status
from app.workers.pulse import Pulse
from app.workers.seat import Seat

# Unique among the processes that share a worker.
_TICKETS = count(secrets.randbits(62))


class Lost(Exception):
    """The worker ended before it answered."""

    def __init__(self, was_running: bool, was_alone: bool = False) -> None:
        super().__init__(was_running, was_alone)
        self.was_running, self.was_alone = was_running, was_alone


class Link(Protocol):
    """All that the pool knows of a worker."""

    name: str
    status: Status

    @property
    def load(self) -> int: ...

    async def call(self, job: Job, deadline: float, file: int | None = None) -> Any: ...

    def forget(self, model_id: str) -> None: ...

    def close(self) -> None: ...


def too_late() -> DeadlineExceeded:
    return DeadlineExceeded("The deadline passed before a worker answered: raise timeout_ms or the server's --timeout.")


class LocalLink:
    """Calls that are made while the worker is being replaced wait for the new one."""

    def __init__(self, seat: Seat, on_status: Callable[[], None] = lambda: None) -> None:
        self.seat, self.name, self.on_status = seat, seat.name, on_status
        self._pulse = Pulse(seat.page)
        self._loop = asyncio.get_running_loop()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._connect()

    def _connect(self) -> None:
        self.status = Status(None, socket.gethostname(), self.seat.device, self.seat.role, "starting")
        ours, theirs = socket.socketpair()
        with theirs, socket.fromfd(self.seat.door, socket.AF_UNIX, socket.SOCK_DGRAM) as door:
            socket.send_fds(door, [b"!"], [theirs.fileno()])
        self._channel, self._is_backed_up = Channel(ours), False
        self._loop.add_reader(ours.fileno(), self._read)

    @property
    def load(self) -> int:
        return len(self._pending)

    async def call(self, job: Job, deadline: float, file: int | None = None) -> Any:
        ticket, now = next(_TICKETS), time.monotonic()
        answer = self._pending[ticket] = self._loop.create_future()
        timer = self._loop.call_later(deadline - now, self._expire, answer)
        try:
            self._send(Call(ticket, job, now, deadline), file)
            return await answer
        finally:
            timer.cancel()
            if self._pending.pop(ticket, None):
                self._send(Cancel(ticket))

    @staticmethod
    def _expire(answer: "asyncio.Future[Any]") -> None:
        if not answer.done():
            answer.set_exception(too_late())

    def forget(self, model_id: str) -> None:
        self._send(Forget(model_id))

    def _send(self, message: object, file: int | None = None) -> None:
        self._channel.send(message, file)
        if not self._is_backed_up:
            self._flush()

    def _flush(self) -> None:
        try:
            is_backed_up = not self._channel.flush()
        except ConnectionError:
            # Reading finds the end too, after the replies that came before it.
            is_backed_up = False
        if is_backed_up and not self._is_backed_up:
            self._loop.add_writer(self._channel.socket.fileno(), self._flush)
        elif self._is_backed_up and not is_backed_up:
            self._loop.remove_writer(self._channel.socket.fileno())
        self._is_backed_up = is_backed_up

    def _read(self) -> None:
        try:
            for message, _ in self._channel.receive():
                if isinstance(message, Reply):
                    self._settle(message.ticket, message.result, message.error)
                else:
                    self.status = message
                    self.on_status()
        except ConnectionError:
            running = self._pulse.tickets
            self.close()
            self._connect()
            for ticket in list(self._pending):
                self._settle(ticket, None, Lost(ticket in running, running == [ticket]))
            self.on_status()

    def _settle(self, ticket: int, result: Any, error: Exception | None) -> None:
        answer = self._pending.pop(ticket, None)
        if answer is None or answer.done():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(result)

    def close(self) -> None:
        descriptor = self._channel.socket.fileno()
        self._loop.remove_reader(descriptor)
        self._loop.remove_writer(descriptor)
        self._channel.close()
