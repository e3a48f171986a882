"""A worker process: one thread that reads calls, does one piece of work, and answers."""

import gc
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from litesplit.config import Config, Limits
from litesplit.system.memory import PROCESS_MEMORY
from litesplit.workers.ipc.channel import Channel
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
from litesplit.workers.ipc.supervision import Heartbeat, WorkerSpec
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
    acceptor = socket.socket(fileno=accept_fd)
    _Loop(role=role, settle=settle, spec=spec, limits=config.limits, heartbeat=heartbeat, acceptor=acceptor).run()


@dataclass(eq=False, kw_only=True)
class _Loop:
    role: Role
    # None for a role that has no sequences.
    settle: _Settle | None
    spec: WorkerSpec
    limits: Limits
    heartbeat: Heartbeat
    acceptor: socket.socket

    def __post_init__(self) -> None:
        self.status = self.measure_status()
        self.measured_at = time.monotonic()
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.acceptor, selectors.EVENT_READ)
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
            for channel in self.send_status() | self.send_replies(replies):
                self.flush(channel)

    def send_status(self) -> set[Channel]:
        """Queue the status on every channel if it has changed or is a second old, and return those channels."""
        role, status = self.role, self.status
        has_changed = role.models != status.models or role.dropped_kernels != status.dropped_kernels
        if not has_changed and time.monotonic() <= self.measured_at + _IDLE_SECONDS:
            return set()
        self.status = self.measure_status()
        self.measured_at = time.monotonic()
        if self.spec.role == INFERENCE and self.spec.device == "cpu":
            follow_free_memory(self.limits)
        for channel in self.channels:
            channel.send(self.status)
        return self.channels

    def send_replies(self, replies: Sequence[Reply]) -> set[Channel]:
        """Queue each reply that is still awaited, and return the channels that got one."""
        used = set()
        for reply in replies:
            if (caller := self.callers.pop(reply.call_id, None)) is not None:
                caller.send(reply)
                used.add(caller)
                if (ticket := ticket_of(reply.result)) is not None:
                    self.unsettled[ticket] = caller
        return used

    def measure_status(self) -> Status:
        return Status(
            pid=os.getpid(),
            host=socket.gethostname(),
            device=self.spec.device,
            role=self.spec.role,
            state="ready",
            models=self.role.models,
            restarts=self.heartbeat.restarts,
            memory_bytes=resident_bytes(),
            gpu_memory_bytes=self.role.gpu_memory_bytes,
            name=self.spec.name,
            threads=self.spec.threads,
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
                    self.settle_step(*message)
                elif isinstance(message, Forget):
                    self.role.forget(message.model_id)
        except ConnectionError:
            self.drop(channel)

    def settle_step(self, ticket: int, outcome: StepOutcome) -> None:
        assert self.settle
        self.unsettled.pop(ticket, None)
        self.settle(ticket, outcome)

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
            self.settle_step(ticket, StepOutcome.IN_DOUBT)
