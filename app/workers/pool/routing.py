"""Choosing a worker for each job, and deciding what a lost worker means for it."""

import hashlib
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from litesplit.config import Limits
from litesplit.errors import (
    NoWorker,
    Quarantined,
    QueueFull,
    SequenceLost,
    StoreUnavailable,
    UnknownSequence,
    WorkerLost,
)
from litesplit.workers.ipc.messages import INFERENCE, INSPECTION, Infer, Inferred, Job, Status
from litesplit.workers.pool.link import Link, WorkerEnded

log = logging.getLogger(__name__)
# A request is retried when its worker ends: once if it was running, and up to this many tries if it only waited.
_MAX_ATTEMPTS = 4
_STORE_FAILING_SECONDS = 30
# A worker's name and its process.
_Owner = tuple[str, int | None]


class Pool:
    def __init__(self, links: Sequence[Link], limits: Limits) -> None:
        self.links: list[Link] = []
        self.limits = limits
        # Called with a model and the reason. Until `reset_deaths`, the pool itself keeps it from the workers.
        self.on_quarantine: Callable[[str, str], None] = lambda *_: None
        self._deaths: dict[str, int] = {}
        self._store_failing_until = 0.0
        for link in links:
            self.attach(link)
        # For each open sequence, the process that held it at its last step, and when that was.
        self._sequence_owners: OrderedDict[tuple[str, str], tuple[_Owner | None, float]] = OrderedDict()

    def attach(self, link: Link) -> None:
        self.links.append(link)
        if link.status.role == INFERENCE:
            link.on_death = self._count_death

    def detach(self, link: Link) -> None:
        self.links.remove(link)
        link.close()

    def _count_death(self, model_id: str) -> None:
        self._deaths[model_id] = self._deaths.get(model_id, 0) + 1
        if self._deaths[model_id] == self.limits.max_worker_deaths:
            self.on_quarantine(model_id, self._quarantine_reason)

    def reset_deaths(self, model_id: str) -> None:
        self._deaths.pop(model_id, None)

    @property
    def _quarantine_reason(self) -> str:
        return (
            "The model is quarantined, because the workers that crashed, hung or ran out of memory over it in a row "
            f"reached {self.limits.named('max_worker_deaths')}: see the server's log, and upload it again to lift this."
        )

    def _check_quarantine(self, model_id: str) -> None:
        if self._deaths.get(model_id, 0) >= self.limits.max_worker_deaths:
            raise Quarantined(self._quarantine_reason)

    @property
    def workers(self) -> list[Status]:
        return [link.status for link in self.links]

    @property
    def is_ready(self) -> bool:
        return any(status.role == INFERENCE and status.state == "ready" for status in self.workers)

    def close(self) -> None:
        for link in self.links:
            link.close()

    def forget(self, model_id: str) -> None:
        for link in self.links:
            link.forget(model_id)

    def note_store_failure(self, problem: str) -> None:
        """Keep each model on the workers that have it for a while, since another might fail to load it."""
        if time.monotonic() > self._store_failing_until:
            log.warning("Until the store recovers, models are served from the workers that have them. %s", problem)
        self._store_failing_until = time.monotonic() + _STORE_FAILING_SECONDS

    def _with_role(self, role: str) -> list[Link]:
        links = [link for link in self.links if link.status.role == role]
        if not links:
            raise NoWorker(f"No {role} worker is attached: try again shortly, and see /workers.")
        return links

    def _unless_full(self, link: Link) -> Link:
        if link.load >= self.limits.max_queue:
            raise QueueFull(f"The waiting requests have reached {self.limits.named('max_queue')}: try again shortly.")
        return link

    def _least_busy(self, role: str, model_id: str) -> Link:
        """The best worker for a job: one that has the model, unless its queue costs more than another's loading."""
        loading = 1.5 if time.monotonic() > self._store_failing_until else self.limits.max_queue + 1

        def cost(link: Link) -> tuple[bool, float]:
            return link.status.state != "ready", link.load + (0 if model_id in link.status.models else loading)

        return self._unless_full(min(self._with_role(role), key=cost))

    async def inspect(self, job: Job, deadline: float, file: int | None = None) -> Any:
        """Run a job on the inspection worker."""
        return await self._call(INSPECTION, job, deadline, file)

    async def infer(self, job: Infer, deadline: float) -> Inferred:
        inferred: Inferred = await (
            self._infer_step(job, deadline) if job.step else self._call(INFERENCE, job, deadline)
        )
        if self._deaths.get(job.model_id, 0) < self.limits.max_worker_deaths:
            self.reset_deaths(job.model_id)
        return inferred

    async def compute(self, job: Job, deadline: float) -> Any:
        """Run a job other than inference, such as timing or comparing, on an inference worker."""
        return await self._call(INFERENCE, job, deadline)

    async def _call(self, role: str, job: Job, deadline: float, file: int | None = None) -> Any:
        has_run = False
        for _ in range(_MAX_ATTEMPTS):
            if role == INFERENCE:
                self._check_quarantine(job.model_id)
            try:
                return await self._least_busy(role, job.model_id).call(job, deadline, file)
            except StoreUnavailable as error:
                self.note_store_failure(str(error))
                if not any(job.model_id in link.status.models for link in self._with_role(role)):
                    raise
            except WorkerEnded as ended:
                if ended.was_running and has_run:
                    break
                has_run |= ended.was_running
                job = job._replace(unbatched=True) if has_run and isinstance(job, Infer) else job
        raise WorkerLost("The workers that took this request ended before they answered: the server's log says why.")

    async def _infer_step(self, job: Infer, deadline: float) -> Inferred:
        assert job.step
        key = job.model_id, job.step.sequence_id
        # Rendezvous hashing: a sequence moves only when its worker leaves, or one with a higher hash joins.
        link = max(
            self._with_role(INFERENCE), key=lambda link: hashlib.sha256(repr((key, link.name)).encode()).digest()
        )
        lost = SequenceLost(
            f"The state of the sequence {key[1]!r} is gone, as its worker ended or gave way to another: start it again."
        )
        self._check_quarantine(job.model_id)
        self._expire_owners()
        # A worker that the sequence comes back to may still hold the state of an earlier start.
        if not job.step.starts and (owner := self._sequence_owners.get(key, (None,))[0]) and owner[0] != link.name:
            raise lost
        try:
            inferred: Inferred = await self._unless_full(link).call(job, deadline)
        except WorkerEnded:
            self._set_owner(key, None)
            raise lost from None
        except UnknownSequence:
            if key in self._sequence_owners and self._sequence_owners[key][0] != (link.name, link.status.pid):
                raise lost from None
            raise
        self._set_owner(key, (link.name, link.status.pid))
        if job.step.ends:
            del self._sequence_owners[key]
        return inferred

    def _set_owner(self, key: tuple[str, str], owner: _Owner | None) -> None:
        self._expire_owners()
        self._sequence_owners.pop(key, None)
        self._sequence_owners[key] = owner, time.monotonic()

    def _expire_owners(self) -> None:
        oldest = time.monotonic() - self.limits.sequence_idle_seconds
        while self._sequence_owners and next(iter(self._sequence_owners.values()))[1] < oldest:
            self._sequence_owners.popitem(last=False)
