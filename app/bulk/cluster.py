"""A bulk run, spread over a cluster. Files and results travel through Ray, so the nodes need no shared disk."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import inf
from typing import Any

from litesplit.bulk.inputs import LoadedInput
from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.pipelines import DEFAULT_BATCH_SIZE, ResultPart
from litesplit.config import MIB
from litesplit.errors import LitesplitError, NoWorker, WorkerLost
from litesplit.workers.cluster.connection import ActorSpec, actor_specs, ray, why_pending

# Gives a `BatchRunner` or a `LandmarkRunner`.
OpenRunner = Callable[[BulkJob, ComputeOptions], Any]
log = logging.getLogger(__name__)
_CHUNK_BYTES = 32 * MIB
_CHUNKS_PER_ACTOR = 2
_ATTEMPTS = 3
_START_SECONDS = 120
_PENDING_SECONDS = 30


class _BulkActor:
    def __init__(self, open_runner: OpenRunner, job: BulkJob, compute: ComputeOptions) -> None:
        self._runner = open_runner(job, compute)

    def run_all(self, inputs: list[LoadedInput]) -> list[ResultPart] | LitesplitError:
        """The results, or an error that every input would meet. Only the start of an input's bytes goes back."""
        try:
            return [part._replace(input=part.input.shortened()) for part in self._runner.run(inputs)]
        except LitesplitError as error:
            return error


def _chunks(inputs: Iterable[LoadedInput], count: int) -> Iterator[list[LoadedInput]]:
    chunk: list[LoadedInput] = []
    size = 0
    for each in inputs:
        assert isinstance(each.content, bytes), "the nodes may share no disk"
        chunk.append(each)
        size += len(each.content)
        if len(chunk) >= count or size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class ClusterRunner:
    """Runs inputs through a runner on each node or GPU. The parts of an input's results stay together."""

    def __init__(self, open_runner: OpenRunner, job: BulkJob, compute: ComputeOptions) -> None:
        self._open_runner = open_runner
        self._compute = compute
        self._batch_size = job.batch_size or DEFAULT_BATCH_SIZE
        self._job = ray.put(replace(job, batch_size=self._batch_size))
        self._actors: dict[str, Any] = {}
        # Each call that is under way: its actor's name, its files, and which attempt this is.
        self._calls: dict[Any, tuple[str, list[LoadedInput], int]] = {}
        self._idle: deque[str] = deque()
        # Actors that have not answered yet, each with the time at which to say so.
        self._pending: dict[str, tuple[ActorSpec, float]] = {}

    def _add_actors(self) -> None:
        """An actor gets files once it has answered an empty call, since the cluster may have no room for it."""
        runners: Any = ray.remote(_BulkActor)
        for spec in actor_specs(self._compute.device, None, is_bulk=True):
            if spec.name not in self._actors:
                compute = replace(self._compute, device=spec.device, threads=self._compute.threads or spec.cores)
                actor = runners.options(**spec.options).remote(self._open_runner, self._job, compute)
                self._actors[spec.name] = actor
                self._pending[spec.name] = spec, time.monotonic() + _PENDING_SECONDS
                for _ in range(_CHUNKS_PER_ACTOR):
                    self._calls[actor.run_all.remote([])] = spec.name, [], 0

    def _report_pending(self) -> None:
        for name, (spec, report_at) in self._pending.items():
            if time.monotonic() > report_at:
                log.warning("%s", why_pending(spec))
                self._pending[name] = spec, inf

    def _drop_actor(self, name: str, waiting: deque[tuple[list[LoadedInput], int]]) -> None:
        """Its other calls were only queued, which counts as no attempt."""
        del self._actors[name]
        self._idle = deque(other for other in self._idle if other != name)
        for call, (owner, chunk, attempt) in list(self._calls.items()):
            if owner == name:
                del self._calls[call]
                waiting.extend([(chunk, attempt)] if chunk else [])

    def run(self, inputs: Iterable[LoadedInput]) -> Iterator[ResultPart]:
        chunks = _chunks(inputs, self._batch_size)
        next_search = last_heard = time.monotonic()
        waiting: deque[tuple[list[LoadedInput], int]] = deque()
        while True:
            if not waiting and (chunk := next(chunks, None)):
                waiting.append((chunk, 1))
            is_busy = any(files for _, files, _ in self._calls.values())
            if not waiting and not is_busy:
                return
            if time.monotonic() >= next_search:
                self._add_actors()
                self._report_pending()
                next_search = time.monotonic() + 2
            if waiting and self._idle:
                name = self._idle.popleft()
                chunk, attempt = waiting.popleft()
                self._calls[self._actors[name].run_all.remote(chunk)] = name, chunk, attempt
                continue
            if not is_busy and time.monotonic() > last_heard + _START_SECONDS:
                why = next(
                    (why_pending(spec) for spec, _ in self._pending.values()), "No node has the device to run on."
                )
                raise NoWorker(f"No worker has started on the Ray cluster in {_START_SECONDS} s. {why}")
            if not self._calls:
                time.sleep(1)
            for call in ray.wait(list(self._calls), timeout=1)[0]:
                name, chunk, attempt = self._calls.pop(call)
                self._pending.pop(name, None)
                try:
                    if isinstance(answer := ray.get(call), LitesplitError):
                        raise answer
                    by_file = {(each.name, each.file): each for each in chunk}
                    yield from (part._replace(input=by_file[part.input.name, part.input.file]) for part in answer)
                    self._idle.append(name)
                    last_heard = time.monotonic()
                except ray.exceptions.RayError as error:
                    log.warning("The Ray actor %s has failed: %s", name, error)
                    self._drop_actor(name, waiting)
                    if attempt < _ATTEMPTS:
                        # One by one, so that a file which ends its worker takes no other with it.
                        waiting.extend(([file], attempt + 1) for file in chunk)
                    else:
                        lost = WorkerLost(f"Its workers ended with {type(error).__name__}.")
                        yield from (ResultPart(each, error=lost) for each in chunk)
