"""Starting the worker processes of this machine, and replacing those that die or are stuck."""

import logging
import os
import socket
import sys
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from litesplit.config import Config
from litesplit.engine.options import Kernels
from litesplit.logs import configure_logging, log_pipe
from litesplit.system.processes import ChildProcess, describe_exit, isolated
from litesplit.system.threads import default_processes, default_threads, thread_environment, usable_cores
from litesplit.workers.ipc.messages import DECODER, INFERENCE, INSPECTION
from litesplit.workers.ipc.shared_memory import anonymous_file
from litesplit.workers.ipc.supervision import Heartbeat, WorkerSpec, new_heartbeat_file

log = logging.getLogger(__name__)
START_SECONDS = 300
_POLL_SECONDS = 0.05
_PAUSE_AFTER_ERROR_SECONDS = 1.0
_LONGEST_BACKOFF = 10.0
_CORES_PER_WORKER = 4
# torch's CPU convolutions keep code for every shape in two caches of oneDNN's, outside any model. An entry in both
# takes about 100 kB, and only these variables bound them.
_ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "512", "LRU_CACHE_CAPACITY": "512"}


def find_devices(name: str, kernels: Kernels) -> list[str]:
    """The devices that `name` stands for. A fork asks torch, so that this process loads neither it nor CUDA."""

    def ask_torch() -> list[str]:
        from litesplit.engine.runtime.backends.torch.device import resolve_devices

        return resolve_devices(name, kernels)

    return ["cpu"] if name == "cpu" and kernels is not Kernels.TRITON else isolated(ask_torch, START_SECONDS)


def worker_devices(config: Config) -> list[str]:
    if config.ray_address:
        return []
    devices = find_devices(config.device, Kernels(config.kernels))
    cores = usable_cores()
    usual = len(devices) if devices != ["cpu"] else max(min(cores, 2), cores // _CORES_PER_WORKER)
    return [devices[index % len(devices)] for index in range(config.workers or usual)]


def _work(config: Config, spec: WorkerSpec, accept_fd: int, log_fd: int) -> None:
    from litesplit.workers.worker.loop import work

    configure_logging(os.fdopen(log_fd, "w", encoding="utf-8"))
    work(config, spec, accept_fd)


@dataclass(eq=False)
class _Worker:
    spec: WorkerSpec
    # The other end of `spec.connect_fd`. Connections made while no worker runs wait in it for the next one.
    accept_fd: int
    heartbeat: Heartbeat
    process: ChildProcess | None = None
    start_at: float = 0
    backoff: float = 0


class Supervisor:
    def __init__(self, config: Config, devices: list[str], serves_http: bool = True, cores: int = 0) -> None:
        """Where HTTP is served, there are decoders and an inspection worker too."""
        # Workers run strangers' files, and have no use for the keys.
        self.config = replace(config, api_keys={})
        threads = config.threads or cores or default_threads(len(devices))
        roles = [(INFERENCE, device, threads) for device in devices]
        if serves_http:
            roles += [(INSPECTION, "cpu", 1)] + [(DECODER, "cpu", 1)] * (config.decoders or default_processes())
        self._workers = []
        for index, (role, device, count) in enumerate(roles):
            connector, acceptor = socket.socketpair(type=socket.SOCK_DGRAM)
            heartbeat_fd = new_heartbeat_file()
            spec = WorkerSpec(
                name=f"{role}-{index}",
                role=role,
                device=device,
                threads=count,
                workers_on_device=devices.count(device),
                connect_fd=connector.detach(),
                heartbeat_fd=heartbeat_fd,
                sequences_fd=anonymous_file(),
                workers_on_host=len(devices),
            )
            self._workers.append(_Worker(spec, acceptor.detach(), Heartbeat(heartbeat_fd)))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="supervisor", daemon=True)

    @property
    def specs(self) -> list[WorkerSpec]:
        return [worker.spec for worker in self._workers]

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        for worker in self._workers:
            for descriptor in (worker.accept_fd, worker.spec.sequences_fd, *worker.spec.descriptors):
                os.close(descriptor)

    def _watch(self) -> None:
        while not self._stopping.is_set():
            for worker in self._workers:
                try:
                    self._check(worker)
                except Exception:
                    # The workers would end with this thread, and nothing would replace them.
                    log.exception("Cannot supervise the worker %s", worker.spec.name)
                    self._stopping.wait(_PAUSE_AFTER_ERROR_SECONDS)
            self._stopping.wait(_POLL_SECONDS)
        for worker in self._workers:
            if worker.process:
                worker.process.close()

    def _check(self, worker: _Worker) -> None:
        now = time.monotonic()
        process = worker.process
        if process is None:
            if now >= worker.start_at:
                self._start(worker)
            return
        status = process.exit_status()
        if status is None and not worker.heartbeat.is_overdue:
            return
        cause = "is stuck" if status is None else f"ended with {describe_exit(status)}"
        log.warning("Replacing the %s worker %d, which %s", worker.spec.role, process.pid, cause)
        # To kill a worker without warning is safe, since all that lasts is in the store.
        process.close()
        # One that fails by itself, and not over a request, would fail again at once.
        failed_while_idle = (status or 0) > 0 and not worker.heartbeat.call_ids
        worker.backoff = min(2 * worker.backoff + 0.25, _LONGEST_BACKOFF) if failed_while_idle else 0
        worker.process = None
        worker.start_at = now + worker.backoff

    def _start(self, worker: _Worker) -> None:
        spec = worker.spec
        environment = {**_ONEDNN_CACHES, **os.environ, **thread_environment(spec.threads), "LITESPLIT_API_KEYS": ""}
        if spec.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        worker.heartbeat.count_start()
        worker.heartbeat.beat(START_SECONDS)
        try:
            # What the worker logs is formatted already, unlike what it prints.
            with (
                os.fdopen(log_pipe(spec.name), "wb") as printed,
                os.fdopen(os.dup(sys.stderr.fileno()), "wb") as logged,
            ):
                descriptors = worker.accept_fd, spec.heartbeat_fd, spec.sequences_fd, logged.fileno()
                process = ChildProcess(
                    spec.name, stderr=printed.fileno(), environment=environment, descriptors=descriptors
                )
                process.serve(partial(_work, self.config, spec, worker.accept_fd, logged.fileno()))
                worker.process = process
        except OSError as error:
            log.error("Cannot start the %s worker: %s", spec.role, error)
            worker.start_at = time.monotonic() + _LONGEST_BACKOFF
