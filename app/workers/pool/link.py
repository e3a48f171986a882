"""An HTTP process's connection to one worker, and how it tells that worker what became of a step's reply."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

from cachetools import LRUCache

from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import DeadlineExceeded
from litesplit.logs import request_id
from litesplit.workers.ipc.channel import CallerChannel
from litesplit.workers.ipc.codec import result_of
from litesplit.workers.ipc.messages import (
    Call,
    Cancel,
    Forget,
    Infer,
    Job,
    Message,
    Reply,
    Settle,
    Status,
    StatusUpdate,
    StepOutcome,
    WorkerEnded,
    ticket_of,
)
from litesplit.workers.ipc.shared_memory import SHARED_FROM_BYTES, STEP_BYTES, own_arena
from litesplit.workers.ipc.supervision import Heartbeat, WorkerSpec

# Unique among the processes that share a worker.
_CALL_IDS = count(secrets.randbits(62))
_REMEMBERED_REPLY_SIZES = 1024
# A reply's slot has room for aligning its arrays.
_SPARE_BYTES = 1024
# The slots of a link that was closed while its worker lived, which may still write to them.
_never_freed: list[Array] = []


class WorkerLink(Protocol):
    """The pool's interface to one worker, local or remote."""

    name: str
    status: Status
    # Called with the model that a worker was running when it ended.
    on_death: Callable[[str], None]
    # Called when the worker has reported its status.
    on_status: Callable[[], None]

    @property
    def load(self) -> int: ...

    @property
    def is_stalled(self) -> bool: ...

    async def call(self, job: Job, deadline: float, file: int | None = None) -> Any: ...

    def submit(self, job: Job, deadline: float) -> "asyncio.Future[Any]":
        """`call` as a future, which may be cancelled. It is not for a step."""

    def settle(self, message: Settle) -> None: ...

    def forget(self, model_id: str) -> None: ...

    def close(self) -> None: ...


def deadline_exceeded() -> DeadlineExceeded:
    return DeadlineExceeded("The deadline passed before a worker answered: raise timeout_ms or the server's --timeout.")


def is_step(job: Job) -> bool:
    return type(job) is Infer and job.step is not None


class _Pending(NamedTuple):
    """A call that the worker has yet to answer, even if nobody waits for that any more."""

    answer: "asyncio.Future[Any]"
    job: Job
    lent: list[Array]


class LocalLink:
    """A link to a worker on this machine. Calls made while the worker is being replaced wait for the new one."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec, self.name = spec, spec.name
        self.on_death: Callable[[str], None] = lambda _: None
        self.on_status: Callable[[], None] = lambda: None
        self._heartbeat = Heartbeat(spec.heartbeat_fd)
        self._loop = asyncio.get_running_loop()
        self._arena = own_arena()
        self._pending: dict[int, _Pending] = {}
        # The calls that someone waits for.
        self.load = 0
        # By kind of job and model, the bytes for each row that recent replies' arrays took.
        self._reply_bytes: LRUCache[tuple[type, str], int] = LRUCache(_REMEMBERED_REPLY_SIZES)
        self._flushing: asyncio.Handle | None = None
        self._connect()

    def _connect(self) -> None:
        spec = self.spec
        self.status = Status(
            pid=None,
            host=socket.gethostname(),
            device=spec.device,
            role=spec.role,
            state="starting",
            restarts=self._heartbeat.restarts,
            name=spec.name,
        )
        ours, theirs = socket.socketpair()
        with theirs, socket.fromfd(spec.connect_fd, socket.AF_UNIX, socket.SOCK_DGRAM) as connector:
            socket.send_fds(connector, [b"!"], [theirs.fileno(), self._arena.descriptor])
        self._channel = CallerChannel(ours, self._arena)
        self._is_backed_up = False
        self._loop.add_reader(ours.fileno(), self._read)

    @property
    def is_stalled(self) -> bool:
        return self._heartbeat.is_stalled

    async def call(self, job: Job, deadline: float, file: int | None = None) -> Any:
        answer = self.submit(job, deadline, file)
        try:
            return await answer
        except asyncio.CancelledError:
            # A step's reply may have arrived in the same turn of the loop, and nothing else would settle it.
            if not (answer.cancelled() or answer.exception()) and (ticket := ticket_of(answer.result())) is not None:
                self.cancel(ticket)
            raise

    def submit(self, job: Job, deadline: float, file: int | None = None) -> "asyncio.Future[Any]":
        call_id = next(_CALL_IDS)
        now = time.monotonic()
        slot = self._reply_slot(job)
        call = Call(call_id, job, sent=now, deadline=deadline, request_id=request_id.get(), reply_slot=slot)
        answer = self._loop.create_future()
        self._pending[call_id] = _Pending(answer, job, lent=self._send(call, file))
        self.load += 1
        timer = self._loop.call_later(deadline - now, self._give_up, call_id)
        answer.add_done_callback(partial(self._finish, call_id, timer))
        return answer

    def _reply_slot(self, job: Job) -> Array | None:
        size = self._reply_bytes.get((type(job), job.model_id), 0) * _rows(job)
        found = self._arena.allocate(min(size + _SPARE_BYTES, STEP_BYTES)) if size >= SHARED_FROM_BYTES else None
        return found[1] if found else None

    def _note_reply_size(self, job: Job, size: int) -> None:
        if size:
            key = type(job), job.model_id
            self._reply_bytes[key] = max(-(-size // _rows(job)), self._reply_bytes.get(key, 0) * 7 // 8)

    def _finish(self, call_id: int, timer: asyncio.TimerHandle, answer: "asyncio.Future[Any]") -> None:
        self.load -= 1
        timer.cancel()
        if answer.cancelled():
            self.cancel(call_id)

    def _give_up(self, call_id: int, error: Exception | None = None) -> None:
        if (pending := self._pending.get(call_id)) and not pending.answer.done():
            pending.answer.set_exception(error or deadline_exceeded())
            self.cancel(call_id)

    def withdraw(self, answer: "asyncio.Future[Any]") -> None:
        """End a call as if the worker had, unless it is the one that is running."""
        call_id = next(call_id for call_id, pending in self._pending.items() if pending.answer is answer)
        if call_id not in self._heartbeat.call_ids:
            self._give_up(call_id, WorkerEnded(was_running=False))

    def cancel(self, call_id: int) -> None:
        if self._channel.socket.fileno() >= 0:
            self._send(Cancel(call_id))

    def settle(self, message: Settle) -> None:
        self._send(message)

    def forget(self, model_id: str) -> None:
        self._send(Forget(model_id))

    def _send(self, message: Message, file: int | None = None) -> list[Array]:
        lent = self._channel.send(message, file)
        if not (self._is_backed_up or self._flushing):
            # Deferred, so that the requests of one turn of the event loop share a write.
            self._flushing = self._loop.call_soon(self._flush)
        return lent

    def _flush(self) -> None:
        self._flushing = None
        try:
            is_backed_up = not self._channel.flush()
        except ConnectionError:
            # `_read` handles the worker's end, after the replies that came before it.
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
                    self._resolve(message)
                elif isinstance(message, StatusUpdate):
                    self.status = message.status
                    self.on_status()
        except ConnectionError:
            self._reconnect()

    def _reconnect(self) -> None:
        """Connect to the worker's next process. The last has ended, so its slots are free."""
        running = self._heartbeat.call_ids
        ended, self._pending = self._pending, {}
        self.close()
        self._connect()
        if len(running_models := {ended[call_id].job.model_id for call_id in running if call_id in ended}) == 1:
            self.on_death(running_models.pop())
        for call_id, pending in ended.items():
            if not pending.answer.done():
                pending.answer.set_exception(WorkerEnded(call_id in running))

    def _resolve(self, reply: Reply) -> None:
        answer, job, _ = self._pending.pop(reply.call_id)
        self._note_reply_size(job, self._channel.codec.array_bytes)
        if answer.done():
            return
        if reply.error:
            answer.set_exception(reply.error)
        else:
            answer.set_result(result_of(job, reply))

    def close(self) -> None:
        _never_freed.extend(slot for pending in self._pending.values() for slot in pending.lent)
        if self._flushing:
            self._flushing.cancel()
            self._flushing = None
        descriptor = self._channel.socket.fileno()
        self._loop.remove_reader(descriptor)
        self._loop.remove_writer(descriptor)
        self._channel.close()


def _rows(job: Job) -> int:
    return max(job.rows, 1) if type(job) is Infer else 1


class Delivery:
    """One request's caller and, if it is a step that has run, the way to settle that step.

    The worker holds the sequence's next step back until then, so a front end must call `settle` on every path.
    """

    __slots__ = ("_outcome", "caller", "state", "tell_worker")

    def __init__(self, caller: str) -> None:
        self.caller = caller
        # What a step of no rows leaves for the next.
        self.state: bytes | None = None
        self.tell_worker: Callable[[StepOutcome], None] | None = None
        self._outcome: StepOutcome | None = None

    @property
    def is_sent(self) -> bool:
        return self._outcome is StepOutcome.SENT

    def settle(self, outcome: StepOutcome) -> None:
        """Only the first outcome counts, except that a reply which was sent can still come into doubt."""
        if self.tell_worker and (self._outcome is None or (self.is_sent and outcome is StepOutcome.IN_DOUBT)):
            self._outcome = outcome
            self.tell_worker(outcome)
