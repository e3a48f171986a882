"""An HTTP process's connection to one worker, and how it tells that worker what became of a step's reply."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from itertools import count
from typing import Any, Protocol

from litesplit.errors import DeadlineExceeded
from litesplit.logs import request_id
from litesplit.workers.ipc.channel import Channel
from litesplit.workers.ipc.messages import Call, Cancel, Forget, Infer, Job, Reply, Settle, Status, StepOutcome
from litesplit.workers.ipc.supervision import Heartbeat, WorkerSpec

# Unique among the processes that share a worker.
_CALL_IDS = count(secrets.randbits(62))


class WorkerEnded(Exception):
    """The worker ended before it answered."""

    def __init__(self, was_running: bool) -> None:
        super().__init__(was_running)
        self.was_running = was_running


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

    def settle(self, message: Settle) -> None: ...

    def forget(self, model_id: str) -> None: ...

    def close(self) -> None: ...


def deadline_exceeded() -> DeadlineExceeded:
    return DeadlineExceeded("The deadline passed before a worker answered: raise timeout_ms or the server's --timeout.")


def is_step(job: Job) -> bool:
    return type(job) is Infer and job.step is not None


class LocalLink:
    """A link to a worker on this machine. Calls made while the worker is being replaced wait for the new one."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec, self.name = spec, spec.name
        self.on_death: Callable[[str], None] = lambda _: None
        self.on_status: Callable[[], None] = lambda: None
        self._heartbeat = Heartbeat(spec.heartbeat_fd)
        self._loop = asyncio.get_running_loop()
        self._pending: dict[int, tuple[asyncio.Future[Any], str]] = {}
        # The models of calls that were given up while the worker ran them, in case it dies over one of them.
        self._abandoned: dict[int, str] = {}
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
            socket.send_fds(connector, [b"!"], [theirs.fileno()])
        self._channel = Channel(ours, is_paced=True)
        self._is_backed_up = False
        self._loop.add_reader(ours.fileno(), self._read)

    @property
    def load(self) -> int:
        return len(self._pending)

    @property
    def is_stalled(self) -> bool:
        return self._heartbeat.is_stalled

    async def call(self, job: Job, deadline: float, file: int | None = None) -> Any:
        call_id = next(_CALL_IDS)
        now = time.monotonic()
        answer = self._loop.create_future()
        self._pending[call_id] = answer, job.model_id
        timer = self._loop.call_later(deadline - now, self._expire, answer)
        try:
            self._send(Call(call_id=call_id, job=job, sent=now, deadline=deadline, request_id=request_id.get()), file)
            return await answer
        except BaseException:
            # A step's reply may have arrived in the same turn of the loop, and nothing else would settle it.
            if is_step(job) and call_id not in self._pending:
                self._send(Cancel(call_id))
            raise
        finally:
            timer.cancel()
            if self._pending.pop(call_id, None):
                self._send(Cancel(call_id))
                running = self._heartbeat.call_ids
                abandoned = self._abandoned | {call_id: job.model_id}
                self._abandoned = {call_id: abandoned[call_id] for call_id in running if call_id in abandoned}

    @staticmethod
    def _expire(answer: "asyncio.Future[Any]") -> None:
        if not answer.done():
            answer.set_exception(deadline_exceeded())

    def settle(self, message: Settle) -> None:
        self._send(message)

    def forget(self, model_id: str) -> None:
        self._send(Forget(model_id))

    def _send(self, message: object, file: int | None = None) -> None:
        self._channel.send(message, file)
        if not (self._is_backed_up or self._flushing):
            # Deferred, so that the requests of one turn of the event loop share a write.
            self._flushing = self._loop.call_soon(self._flush)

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
                    self._resolve(message.call_id, message.result, message.error)
                else:
                    self.status = message
                    self.on_status()
        except ConnectionError:
            running = self._heartbeat.call_ids
            self.close()
            self._connect()
            models = self._abandoned | {call_id: model_id for call_id, (_, model_id) in self._pending.items()}
            self._abandoned = {}
            if len(running_models := {models[call_id] for call_id in running if call_id in models}) == 1:
                self.on_death(running_models.pop())
            for call_id in list(self._pending):
                self._resolve(call_id, None, WorkerEnded(call_id in running))

    def _resolve(self, call_id: int, result: Any, error: Exception | None) -> None:
        answer, _ = self._pending.pop(call_id, (None, ""))
        if answer is None or answer.done():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(result)

    def close(self) -> None:
        if self._flushing:
            self._flushing.cancel()
            self._flushing = None
        descriptor = self._channel.socket.fileno()
        self._loop.remove_reader(descriptor)
        self._loop.remove_writer(descriptor)
        self._channel.close()


class Delivery:
    """One request's caller and, if it is a step that has run, the way to settle that step.

    The worker holds the sequence's next step back until then, so a front end must call `settle` on every path.
    """

    __slots__ = ("_outcome", "caller", "tell_worker")

    def __init__(self, caller: str) -> None:
        self.caller = caller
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
