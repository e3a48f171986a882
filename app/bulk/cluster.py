"""A bulk run, spread over a cluster. Files and results travel through Ray, so the nodes need no shared disk."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import Any, Generic, Protocol, TypeVar

from litesplit.config import MIB, Limits
from litesplit.engine.media.formats import File
from litesplit.engine.options import Kernels
from litesplit.errors import NoWorker
from litesplit.workers.cluster.connection import ActorSpec, actor_specs, ray, why_pending

log = logging.getLogger(__name__)
_CHUNK_BYTES = 32 * MIB
_CHUNKS_PER_ACTOR = 2
_ATTEMPTS = 3
_START_SECONDS = 120
_PENDING_SECONDS = 30
T = TypeVar("T", covariant=True)


class ChunkRunner(Protocol[T]):
    def run_all(self, files: Iterable[File]) -> Sequence[T]: ...

    @staticmethod
    def lost(name: str, problem: str) -> T:
        """The outcome of a file that no worker lived to answer for."""


def _chunks(files: Iterable[File], count: int) -> Iterator[list[File]]:
    chunk: list[File] = []
    for file in files:
        assert isinstance(file.content, bytes), "the nodes may share no disk"
        chunk.append(file)
        if len(chunk) >= count or sum(len(file.read()) for file in chunk) > _CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


class ClusterRunner(Generic[T]):
    """Runs files through an actor of the class `runner` on each node or GPU. A file's outcomes stay together."""

    def __init__(
        self,
        runner: type[ChunkRunner[T]],
        content: bytes,
        settings: object,
        limits: Limits,
        batch_size: int,
        device: str,
        kernels: Kernels,
        threads: int | None,
    ) -> None:
        self.runner, self.kernels, self.threads = runner, kernels, threads
        self.arguments, self.device = (ray.put(content), settings, limits, batch_size), device
        self.actors: dict[str, Any] = {}
        # Each call that is under way: its actor's name, its files, and which attempt this is.
        self.calls: dict[Any, tuple[str, list[File], int]] = {}
        self.idle: deque[str] = deque()
        # Actors that have not answered yet, each with the time at which to say so.
        self.pending: dict[str, tuple[ActorSpec, float]] = {}

    def _add_actors(self) -> None:
        """An actor gets files once it has answered an empty call, since the cluster may have no room for it."""
        runners: Any = ray.remote(self.runner)
        for spec in actor_specs(self.device, None, is_bulk=True):
            if spec.name not in self.actors:
                computing = spec.device, self.threads or spec.cores, self.kernels
                actor = runners.options(**spec.options).remote(*self.arguments, *computing)
                self.actors[spec.name], self.pending[spec.name] = actor, (spec, time.monotonic() + _PENDING_SECONDS)
                for _ in range(_CHUNKS_PER_ACTOR):
                    self.calls[actor.run_all.remote([])] = spec.name, [], 0

    def _report_pending(self) -> None:
        for name, (spec, report_at) in self.pending.items():
            if time.monotonic() > report_at:
                log.warning("%s", why_pending(spec))
                self.pending[name] = spec, inf

    def _drop_actor(self, name: str, waiting: deque[tuple[list[File], int]]) -> None:
        """Its other calls were only queued, which counts as no attempt."""
        del self.actors[name]
        self.idle = deque(other for other in self.idle if other != name)
        for call, (owner, chunk, attempt) in list(self.calls.items()):
            if owner == name:
                del self.calls[call]
                waiting.extend([(chunk, attempt)] if chunk else [])

    def run(self, files: Iterable[File]) -> Iterator[T]:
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
                self._report_pending()
                next_search = time.monotonic() + 2
            if waiting and self.idle:
                name, (chunk, attempt) = self.idle.popleft(), waiting.popleft()
                self.calls[self.actors[name].run_all.remote(chunk)] = name, chunk, attempt
                continue
            if not is_busy and time.monotonic() > last_heard + _START_SECONDS:
                why = next(
                    (why_pending(spec) for spec, _ in self.pending.values()), "No node has the device to run on."
                )
                raise NoWorker(f"No worker has started on the Ray cluster in {_START_SECONDS} s. {why}")
            if not self.calls:
                time.sleep(1)
            for call in ray.wait(list(self.calls), timeout=1)[0]:
                name, chunk, attempt = self.calls.pop(call)
                self.pending.pop(name, None)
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
                            self.runner.lost(file.name, f"Its workers ended with {type(error).__name__}.")
                            for file in chunk
                        )
