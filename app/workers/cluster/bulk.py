"""A bulk run, spread over a cluster. Files and results travel through Ray, so the nodes need no shared disk."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from litesplit.config import MIB, Limits
from litesplit.engine.requests import File, Kernels
from litesplit.errors import NoWorker
from litesplit.workers.bulk import BulkRunner, BulkSettings, Outcome
from litesplit.workers.cluster.connection import actor_specs, ray

log = logging.getLogger(__name__)
_CHUNK_BYTES = 32 * MIB
_CHUNKS_PER_ACTOR = 2
_ATTEMPTS = 3
_START_SECONDS = 120


def _chunks(files: Iterable[File], count: int) -> Iterator[list[File]]:
    chunk: list[File] = []
    for file in files:
        chunk.append(file)
        if len(chunk) >= count or sum(len(file.content) for file in chunk) > _CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


class ClusterRunner:
    def __init__(
        self,
        content: bytes,
        settings: BulkSettings,
        limits: Limits,
        batch_size: int,
        device: str,
        kernels: Kernels,
        threads: int | None,
    ) -> None:
        self.kernels, self.threads = kernels, threads
        self.arguments, self.device = (ray.put(content), settings, limits, batch_size), device
        self.actors: dict[str, Any] = {}
        # Each call that is under way: its actor's name, its files, and which attempt this is.
        self.calls: dict[Any, tuple[str, list[File], int]] = {}
        self.idle: deque[str] = deque()

    def _add_actors(self) -> None:
        """An actor gets files once it has answered an empty call, since the cluster may have no room for it."""
        runners: Any = ray.remote(BulkRunner)
        for spec in actor_specs(self.device, None):
            if spec.name not in self.actors:
                computing = spec.device, self.threads or spec.cores, self.kernels
                actor = runners.options(**spec.options).remote(*self.arguments, *computing)
                self.actors[spec.name] = actor
                for _ in range(_CHUNKS_PER_ACTOR):
                    self.calls[actor.run_all.remote([])] = spec.name, [], 0

    def _drop_actor(self, name: str, waiting: deque[tuple[list[File], int]]) -> None:
        """Its other calls were only queued, which counts as no attempt."""
        del self.actors[name]
        self.idle = deque(other for other in self.idle if other != name)
        for call, (owner, chunk, attempt) in list(self.calls.items()):
            if owner == name:
                del self.calls[call]
                waiting.extend([(chunk, attempt)] if chunk else [])

    def run(self, files: Iterable[File]) -> Iterator[Outcome]:
        chunks, next_search, last_heard = _chunks(files, self.arguments[-1]), 0.0, time.monotonic()
        waiting: deque[tuple[list[File], int]] = deque()
        while True:
            if not waiting and (chunk := next(chunks, None)):
                waiting.append((chunk, 1))
            is_busy = any(files for _, files, _ in self.calls.values())
            if not waiting and not is_busy:
                return
            if time.monotonic() > next_search:
                self._add_actors()
                next_search = time.monotonic() + 2
            if waiting and self.idle:
                name, (chunk, attempt) = self.idle.popleft(), waiting.popleft()
                self.calls[self.actors[name].run_all.remote(chunk)] = name, chunk, attempt
                continue
            if not is_busy and time.monotonic() > last_heard + _START_SECONDS:
                raise NoWorker(f"No worker has started on the Ray cluster in {_START_SECONDS} s: see `ray status`.")
            if not self.calls:
                time.sleep(1)
            for call in ray.wait(list(self.calls), timeout=1)[0]:
                name, chunk, attempt = self.calls.pop(call)
                try:
                    yield from ray.get(call)
                    self.idle.append(name)
                    last_heard = time.monotonic()
                except ray.exceptions.RayError as error:
                    log.warning("The Ray actor %s has failed: %s", name, error)
                    self._drop_actor(name, waiting)
                    if attempt < _ATTEMPTS:
                        # One by one, so that a file which ends its worker takes no other with it.
                        waiting.extend(([file], attempt + 1) for file in chunk)
                    else:
                        yield from (
                            Outcome(file.name, error=f"Its workers ended with {type(error).__name__}.")
                            for file in chunk
                        )
