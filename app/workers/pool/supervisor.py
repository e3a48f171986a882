"""Starting the worker processes of this machine, and replacing those that die or do not come back in time."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Self

from litesplit.config import Config
from litesplit.engine.requests import Kernels
from litesplit.logs import relay
from litesplit.workers.ipc.heartbeat import Heartbeat, new_page
from litesplit.workers.ipc.messages import INFERENCE, INSPECTION
from litesplit.workers.ipc.worker_spec import WorkerSpec
from litesplit.workers.processes import ending, isolated, spawn
from litesplit.workers.threads import default_threads, thread_environment, usable_cores

log = logging.getLogger(__name__)
START_SECONDS = 300
_POLL_SECONDS = 0.05
_PAUSE_AFTER_ERROR_SECONDS = 1.0
_LONGEST_BACKOFF = 10.0
_CORES_PER_WORKER = 4


def find_devices(name: str, kernels: Kernels) -> list[str]:
    """In a fork, so that this process loads neither torch nor CUDA."""

    def ask_torch() -> list[str]:
        from litesplit.engine.backends.torch.device import resolve_devices

        return resolve_devices(name, kernels)

    return ["cpu"] if name == "cpu" and kernels is not Kernels.TRITON else isolated(ask_torch, START_SECONDS)


def worker_devices(config: Config) -> list[str]:
    if config.ray_address:
        return []
    devices, cores = find_devices(config.device, Kernels(config.kernels)), usable_cores()
    usual = len(devices) if devices != ["cpu"] else max(min(cores, 2), cores // _CORES_PER_WORKER)
    return [devices[index % len(devices)] for index in range(config.workers or usual)]


def _work(config: Config, spec: WorkerSpec, entrance: int) -> None:
    from litesplit.workers.worker.loop import work

    work(config, spec, entrance)


@dataclass(eq=False)
class _Slot:
    spec: WorkerSpec
    # The worker's end of the door. Callers who knock while no worker lives wait here for the next.
    entrance: int
    heartbeat: Heartbeat
    process: "subprocess.Popen[bytes] | None" = None
    start_at: float = 0
    backoff: float = 0


class Supervisor:
    def __init__(self, config: Config, devices: list[str], inspects: bool = True, cores: int = 0) -> None:
        self.config = config
        threads = config.threads or cores or default_threads(len(devices))
        roles = [(INFERENCE, device, threads) for device in devices] + [(INSPECTION, "cpu", 1)] * inspects
        self._slots = []
        for index, (role, device, count) in enumerate(roles):
            (door, entrance), page = socket.socketpair(type=socket.SOCK_DGRAM), new_page()
            spec = WorkerSpec(f"{role}-{index}", role, device, count, devices.count(device), door.detach(), page)
            self._slots.append(_Slot(spec, entrance.detach(), Heartbeat(page)))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="supervisor", daemon=True)

    @property
    def specs(self) -> list[WorkerSpec]:
        return [slot.spec for slot in self._slots]

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        for slot in self._slots:
            for descriptor in (slot.entrance, *slot.spec.descriptors):
                os.close(descriptor)

    def _watch(self) -> None:
        while not self._stopping.is_set():
            for slot in self._slots:
                try:
                    self._tend(slot)
                except Exception:
                    # The workers would end with this thread, and nothing would replace them.
                    log.exception("Cannot supervise the worker %s", slot.spec.name)
                    self._stopping.wait(_PAUSE_AFTER_ERROR_SECONDS)
            self._stopping.wait(_POLL_SECONDS)
        for slot in self._slots:
            if slot.process:
                _kill(slot.process)

    def _tend(self, slot: _Slot) -> None:
        now, process = time.monotonic(), slot.process
        if process is None:
            if now >= slot.start_at:
                self._start(slot)
            return
        if process.poll() is None and not slot.heartbeat.is_overdue:
            return
        cause = "passed its deadline" if process.poll() is None else f"ended with {ending(process.returncode)}"
        log.warning("Replacing the %s worker %d, which %s", slot.spec.role, process.pid, cause)
        _kill(process)
        # One that fails by itself, and not over a request, would fail again at once.
        failed_alone = process.returncode > 0 and not slot.heartbeat.tickets
        slot.backoff = min(2 * slot.backoff + 0.25, _LONGEST_BACKOFF) if failed_alone else 0
        slot.process, slot.start_at = None, now + slot.backoff

    def _start(self, slot: _Slot) -> None:
        spec = slot.spec
        environment = thread_environment(spec.threads)
        if spec.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        slot.heartbeat.count_start()
        slot.heartbeat.promise(time.monotonic() + START_SECONDS)
        try:
            with os.fdopen(relay(spec.name), "wb") as relayed:
                slot.process = spawn(
                    _work,
                    self.config,
                    spec,
                    slot.entrance,
                    descriptors=(slot.entrance, spec.page),
                    env=os.environ | environment,
                    # The worker's own log lines are in form already.
                    stdout=sys.stderr.fileno(),
                    stderr=relayed,
                )
        except OSError as error:
            log.error("Cannot start the %s worker: %s", spec.role, error)
            slot.start_at = time.monotonic() + _LONGEST_BACKOFF


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """A worker holds nothing that is not in the store, so it needs no warning."""
    with process:
        process.kill()
