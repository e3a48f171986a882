"""A worker process: one thread that reads calls, does one piece of work, and answers."""

import gc
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from litesplit.config import Config
from litesplit.system.memory import PROCESS_MEMORY
from litesplit.workers.ipc.channel import Channel
from litesplit.workers.ipc.heartbeat import Heartbeat
from litesplit.workers.ipc.messages import (
    INFERENCE,
    Call,
    Cancel,
    Forget,
    Reply,
    Settle,
    Status,
    StepOutcome,
    ticket_of,
)
from litesplit.workers.ipc.worker_spec import WorkerSpec
from litesplit.workers.worker.memory import follow_free_memory, limit_memory, resident_bytes

_IDLE_SECONDS = 1.0
# An idle worker that is silent for this long has been stopped or is stuck.
_IDLE_TIMEOUT_SECONDS = 5.0
_MAX_READS_IN_A_ROW = 1024
_REST_OF_MESSAGE_SECONDS = 0.005
_Settle = Callable[[int, StepOutcome], None]


class Role(Protocol):
    """The work that the loop drives: inference or inspection."""

    @property
    def models(self) -> Sequence[str]: ...

    @property
    def gpu_memory_bytes(self) -> int: ...

    @property
    def dropped_kernels(self) -> int: ...

    @property
    def has_work(self) -> bool: ...

    def accept(self, call: Call, file: int | None) -> None: ...

    def cancel(self, call_id: int) -> None: ...

    def forget(self, model_id: str) -> None: ...

    def advance(self) -> Iterator[Reply]:
        """Do one piece of work, or only housekeeping if there is none."""


def work(config: Config, spec: WorkerSpec, accept_fd: int) -> None:
    # A service manager signals every process of the service, and the parent needs its workers to finish up.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    limit_memory(config.limits, spec.device)
    if spec.device == "cpu":
        # The HTTP processes feed every worker and answer health checks, so on shared cores they go first.
        os.nice(5)
    heartbeat = Heartbeat(spec.heartbeat_fd)
    role: Role
    settle: _Settle | None = None
    if spec.role == INFERENCE:
        from litesplit.workers.worker.inference import InferenceWorker

        role = worker = InferenceWorker(config, spec, heartbeat)
        settle = worker.steps.settle
        PROCESS_MEMORY.begin_serving(spec.workers_on_host, worker.cache.reclaiming)
    else:
        from litesplit.workers.worker.inspection import InspectionWorker

        role = InspectionWorker(config, heartbeat)
    # Else each full collection would walk through all of torch.
    gc.freeze()
    loop = _Loop(role=role, settle=settle, spec=spec, heartbeat=heartbeat, acceptor=socket.socket(fileno=accept_fd))
    if spec.role == INFERENCE and spec.device == "cpu":
        loop.on_status = partial(follow_free_memory, config.limits)
    loop.run()


class _Loop:
    def __init__(
        self, role: Role, settle: _Settle | None, spec: WorkerSpec, heartbeat: Heartbeat, acceptor: socket.socket
    ) -> None:
        """`settle` is None for a role that has no sequences."""
        self._settle = settle
        # Called each time that the status is measured, which is about once a second.
        self.on_status: Callable[[], None] = lambda: None
        self.role, self.heartbeat, self.acceptor = role, heartbeat, acceptor
        self.status = Status(
            os.getpid(), socket.gethostname(), spec.device, spec.role, "ready", name=spec.name, threads=spec.threads
        )
        self.status = self.current_status()._replace(restarts=heartbeat.restarts)
        self.measured_at = time.monotonic()
        self.selector = selectors.DefaultSelector()
        self.selector.register(acceptor, selectors.EVENT_READ)
        self.channels: set[Channel] = set()
        self.callers: dict[int, Channel] = {}
        # By ticket, where the replies to steps have gone that are not settled yet.
        self.unsettled: dict[int, Channel] = {}

    def run(self) -> None:
        while True:
            self.heartbeat.beat(_IDLE_TIMEOUT_SECONDS)
            self.receive()
            replies = list(self.role.advance())
            self.heartbeat.set_running(())
            self.heartbeat.beat(_IDLE_TIMEOUT_SECONDS)
            to_flush = set()
            has_changed = (self.role.models, self.role.dropped_kernels) != (
                self.status.models,
                self.status.dropped_kernels,
            )
            if has_changed or time.monotonic() > self.measured_at + _IDLE_SECONDS:
                self.status, self.measured_at = self.current_status(), time.monotonic()
                self.on_status()
                to_flush |= self.channels
                for channel in self.channels:
                    channel.send(self.status)
            for reply in replies:
                if (caller := self.callers.pop(reply.call_id, None)) is not None:
                    caller.send(reply)
                    to_flush.add(caller)
                    if (ticket := ticket_of(reply.result)) is not None:
                        self.unsettled[ticket] = caller
            for channel in to_flush:
                self.flush(channel)

    def current_status(self) -> Status:
        return self.status._replace(
            models=self.role.models,
            memory_bytes=resident_bytes(),
            gpu_memory_bytes=self.role.gpu_memory_bytes,
            dropped_kernels=self.role.dropped_kernels,
        )

    def receive(self) -> None:
        """Read every message that has arrived, so that the requests among them can share a batch."""
        timeout = 0 if self.role.has_work else _IDLE_SECONDS
        for _ in range(_MAX_READS_IN_A_ROW):
            ready = self.selector.select(timeout)
            if not ready:
                return
            for key, events in ready:
                if key.data is None:
                    self.accept_connection()
                elif events & selectors.EVENT_READ:
                    self.read(key.data)
                else:
                    self.flush(key.data)
            # A long message would otherwise cross one socket buffer a turn, and hold up all those behind it.
            timeout = _REST_OF_MESSAGE_SECONDS if any(channel.is_mid_message for channel in self.channels) else 0

    def accept_connection(self) -> None:
        for descriptor in socket.recv_fds(self.acceptor, 1, 1)[1]:
            channel = Channel(socket.socket(fileno=descriptor))
            self.channels.add(channel)
            self.selector.register(channel.socket, selectors.EVENT_READ, channel)
            channel.send(self.status)
            self.flush(channel)

    def read(self, channel: Channel) -> None:
        try:
            for message, file in channel.receive():
                if isinstance(message, Call):
                    self.callers[message.call_id] = channel
                    self.role.accept(message, file)
                elif isinstance(message, Cancel):
                    self.callers.pop(message.call_id, None)
                    self.unsettled.pop(message.call_id, None)
                    self.role.cancel(message.call_id)
                elif isinstance(message, Settle):
                    self.settle(*message)
                elif isinstance(message, Forget):
                    self.role.forget(message.model_id)
        except ConnectionError:
            self.drop(channel)

    def settle(self, ticket: int, outcome: StepOutcome) -> None:
        assert self._settle
        self.unsettled.pop(ticket, None)
        self._settle(ticket, outcome)

    def flush(self, channel: Channel) -> None:
        try:
            wanted = selectors.EVENT_READ | (0 if channel.flush() else selectors.EVENT_WRITE)
            self.selector.modify(channel.socket, wanted, channel)
        except ConnectionError:
            self.drop(channel)

    def drop(self, channel: Channel) -> None:
        self.selector.unregister(channel.socket)
        self.channels.remove(channel)
        channel.close()
        for call_id in [call_id for call_id, caller in self.callers.items() if caller is channel]:
            del self.callers[call_id]
            self.role.cancel(call_id)
        for ticket in [ticket for ticket, caller in self.unsettled.items() if caller is channel]:
            self.settle(ticket, StepOutcome.IN_DOUBT)
