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
from litesplit.engine.tflite.dtypes import Array
from litesplit.logs import log_internal_error
from litesplit.system.memory import PROCESS_MEMORY
from litesplit.workers.ipc.channel import WorkerChannel
from litesplit.workers.ipc.messages import (
    DECODER,
    INFERENCE,
    INSPECTION,
    Call,
    Cancel,
    Forget,
    Reply,
    Settle,
    Status,
    StatusUpdate,
    StepOutcome,
    ticket_of,
)
from litesplit.workers.ipc.shared_memory import map_memory_file
from litesplit.workers.ipc.supervision import Heartbeat, WorkerSpec
from litesplit.workers.worker.memory import follow_free_memory, limit_memory, resident_bytes

_IDLE_SECONDS = 1.0
# An idle worker that is silent for this long has been stopped or is stuck.
_IDLE_TIMEOUT_SECONDS = 5.0
_MAX_READS_IN_A_ROW = 1024
_REST_OF_MESSAGE_SECONDS = 0.005
_Settle = Callable[[int, StepOutcome, bytes | None], None]
_Pin = Callable[[Array], None]


class Role(Protocol):
    """The work that the loop drives: inference, decoding or inspection."""

    @property
    def models(self) -> Sequence[str]: ...

    @property
    def gpu_memory_bytes(self) -> int: ...

    @property
    def dropped_kernels(self) -> int: ...

    @property
    def has_work(self) -> bool: ...

    def accept(self, call: Call, file: int | None) -> None: ...

    def cancel(self, call_id: int) -> bool:
        """Give the call up. Returns whether it still gets a reply, as it must if its inputs may yet be read."""

    def forget(self, model_id: str) -> None: ...

    def advance(self) -> Iterator[Reply]:
        """Do one piece of work, or only housekeeping if there is none."""


def work(config: Config, spec: WorkerSpec, accept_fd: int) -> None:
    # A service manager signals every process of the service, and the parent needs its workers to finish up.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    limit_memory(config.limits, spec.device, spec.role == DECODER)
    if spec.device == "cpu":
        # The HTTP processes feed every worker and answer health checks, so on shared cores they go first.
        os.nice(5)
    heartbeat = Heartbeat(spec.heartbeat_fd)
    role: Role
    settle: _Settle | None = None
    pin: _Pin | None = None
    if spec.role == INFERENCE:
        from litesplit.workers.worker.inference import InferenceWorker

        role = worker = InferenceWorker(config, spec, heartbeat)
        settle = worker.steps.settle
        pin = worker.pin
        PROCESS_MEMORY.begin_serving(spec.workers_on_host, worker.cache.reclaiming)
    elif spec.role == DECODER:
        from litesplit.workers.worker.decoder import DecoderWorker

        role = DecoderWorker(config, heartbeat)
    else:
        from litesplit.workers.worker.inspection import InspectionWorker

        role = InspectionWorker(config, heartbeat)
    # Else each full collection would walk through all of torch.
    gc.freeze()
    acceptor = socket.socket(fileno=accept_fd)
    _Loop(
        role=role, settle=settle, pin=pin, spec=spec, limits=config.limits, heartbeat=heartbeat, acceptor=acceptor
    ).run()


@dataclass(eq=False, kw_only=True)
class _Loop:
    role: Role
    # Both are None but for inference.
    settle: _Settle | None
    pin: _Pin | None
    spec: WorkerSpec
    limits: Limits
    heartbeat: Heartbeat
    acceptor: socket.socket

    def __post_init__(self) -> None:
        self.status = self.measure_status()
        self.measured_at = time.monotonic()
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.acceptor, selectors.EVENT_READ)
        self.channels: set[WorkerChannel] = set()
        # For each call that has had no reply, where it came from, and the slot for that reply.
        self.callers: dict[int, tuple[WorkerChannel, Array | None]] = {}
        # The replies to cancelled calls of which the role holds nothing more.
        self.receipts: list[Reply] = []
        # By ticket, where the replies to steps have gone that are not settled yet.
        self.unsettled: dict[int, WorkerChannel] = {}

    def run(self) -> None:
        while True:
            self.heartbeat.beat(_IDLE_TIMEOUT_SECONDS)
            self.receive()
            for channel in self.send_replies(self.receipts):
                self.flush(channel)
            self.receipts.clear()
            replies = list(self.role.advance())
            self.heartbeat.set_running(())
            self.heartbeat.beat(_IDLE_TIMEOUT_SECONDS)
            for channel in self.send_status() | self.send_replies(replies):
                self.flush(channel)

    def send_status(self) -> set[WorkerChannel]:
        """Queue the status on every channel if it has changed or is a second old, and return those channels."""
        role, status = self.role, self.status
        has_changed = role.models != status.models or role.dropped_kernels != status.dropped_kernels
        if not has_changed and time.monotonic() <= self.measured_at + _IDLE_SECONDS:
            return set()
        self.status = self.measure_status()
        self.measured_at = time.monotonic()
        if self.spec.role != INSPECTION and self.spec.device == "cpu":
            follow_free_memory(self.limits)
        for channel in self.channels:
            channel.send(StatusUpdate(self.status))
        return self.channels

    def send_replies(self, replies: Sequence[Reply]) -> set[WorkerChannel]:
        """Queue each reply that is still awaited, and return the channels that got one."""
        used = set()
        for reply in replies:
            if reply.call_id not in self.callers:
                continue
            caller, slot = self.callers.pop(reply.call_id)
            try:
                caller.send(reply, slot)
            except (TypeError, ValueError, OverflowError) as error:
                caller.send(Reply(reply.call_id, error=log_internal_error(error)))
                self.role.cancel(reply.call_id)
            else:
                if (ticket := ticket_of(reply.result)) is not None:
                    self.unsettled[ticket] = caller
            used.add(caller)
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
        connection, arena = socket.recv_fds(self.acceptor, 1, 2)[1]
        channel = WorkerChannel(socket.socket(fileno=connection), map_memory_file(arena))
        if self.pin:
            self.pin(channel.arena)
        self.channels.add(channel)
        self.selector.register(channel.socket, selectors.EVENT_READ, channel)
        channel.send(StatusUpdate(self.status))
        self.flush(channel)

    def read(self, channel: WorkerChannel) -> None:
        try:
            for message, file in channel.receive():
                if isinstance(message, Call):
                    self.callers[message.call_id] = channel, message.reply_slot
                    self.role.accept(message, file)
                elif isinstance(message, Cancel):
                    self.unsettled.pop(message.call_id, None)
                    if not self.role.cancel(message.call_id):
                        self.receipts.append(Reply(message.call_id))
                elif isinstance(message, Settle):
                    self.settle_step(message.ticket, message.outcome, message.state)
                elif isinstance(message, Forget):
                    self.role.forget(message.model_id)
        except ConnectionError:
            self.drop(channel)

    def settle_step(self, ticket: int, outcome: StepOutcome, state: bytes | None = None) -> None:
        assert self.settle
        self.unsettled.pop(ticket, None)
        self.settle(ticket, outcome, state)

    def flush(self, channel: WorkerChannel) -> None:
        try:
            wanted = selectors.EVENT_READ | (0 if channel.flush() else selectors.EVENT_WRITE)
            self.selector.modify(channel.socket, wanted, channel)
        except ConnectionError:
            self.drop(channel)

    def drop(self, channel: WorkerChannel) -> None:
        self.selector.unregister(channel.socket)
        self.channels.remove(channel)
        channel.close()
        for call_id in [call_id for call_id, (caller, _) in self.callers.items() if caller is channel]:
            del self.callers[call_id]
            self.role.cancel(call_id)
        for ticket in [ticket for ticket, caller in self.unsettled.items() if caller is channel]:
            self.settle_step(ticket, StepOutcome.IN_DOUBT)
