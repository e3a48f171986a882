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
from litesplit.workers.pool.link import Link, Lost

log = logging.getLogger(__name__)
# A request that was only waiting did its worker no harm, and may follow several.
_MOST_ATTEMPTS = 4
_STORE_DOUBT_SECONDS = 30
# A worker's name and its process.
_Holder = tuple[str, int | None]


class Pool:
    def __init__(self, links: Sequence[Link], limits: Limits) -> None:
        self.links: list[Link] = []
        self.limits = limits
        # Called with a model and the reason. Until `pardon`, the pool itself keeps it from the workers.
        self.on_quarantine: Callable[[str, str], None] = lambda *_: None
        self._deaths: dict[str, int] = {}
        self._doubts_store_until = 0.0
        for link in links:
            self.attach(link)
        # For each open sequence, the process that held it at its last step, and when that was.
        self._holders: OrderedDict[tuple[str, str], tuple[_Holder | None, float]] = OrderedDict()

    def attach(self, link: Link) -> None:
        self.links.append(link)
        if link.status.role == INFERENCE:
            link.on_death = self._blame

    def detach(self, link: Link) -> None:
        self.links.remove(link)
        link.close()

    def _blame(self, model_id: str) -> None:
        self._deaths[model_id] = self._deaths.get(model_id, 0) + 1
        if self._deaths[model_id] == self.limits.max_worker_deaths:
            self.on_quarantine(model_id, self._quarantine_reason)

    def pardon(self, model_id: str) -> None:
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

    def doubt_store(self, problem: str) -> None:
        """For a while, a model stays with the workers that have it, since another might fail to load it."""
        if time.monotonic() > self._doubts_store_until:
            log.warning("Until the store recovers, models are served from the workers that have them. %s", problem)
        self._doubts_store_until = time.monotonic() + _STORE_DOUBT_SECONDS

    def _with_role(self, role: str) -> list[Link]:
        links = [link for link in self.links if link.status.role == role]
        if not links:
            raise NoWorker(f"No {role} worker is attached: try again shortly, and see /workers.")
        return links

    def _admitting(self, link: Link) -> Link:
        if link.load >= self.limits.max_queue:
            raise QueueFull(f"The waiting requests have reached {self.limits.named('max_queue')}: try again shortly.")
        return link

    def _least_busy(self, role: str, model_id: str) -> Link:
        """A worker that has the model is preferred, until waiting there costs more than loading it elsewhere."""
        loading = 1.5 if time.monotonic() > self._doubts_store_until else self.limits.max_queue + 1

        def cost(link: Link) -> tuple[bool, float]:
            return link.status.state != "ready", link.load + (0 if model_id in link.status.models else loading)

        return self._admitting(min(self._with_role(role), key=cost))

    async def inspect(self, job: Job, deadline: float, file: int | None = None) -> Any:
        return await self._call(INSPECTION, job, deadline, file)

    async def infer(self, job: Infer, deadline: float) -> Inferred:
        inferred: Inferred = await (self._step(job, deadline) if job.step else self._call(INFERENCE, job, deadline))
        if self._deaths.get(job.model_id, 0) < self.limits.max_worker_deaths:
            self.pardon(job.model_id)
        return inferred

    async def compute(self, job: Job, deadline: float) -> Any:
        return await self._call(INFERENCE, job, deadline)

    async def _call(self, role: str, job: Job, deadline: float, file: int | None = None) -> Any:
        has_run = False
        for _ in range(_MOST_ATTEMPTS):
            if role == INFERENCE:
                self._check_quarantine(job.model_id)
            try:
                return await self._least_busy(role, job.model_id).call(job, deadline, file)
            except StoreUnavailable as error:
                self.doubt_store(str(error))
                if not any(job.model_id in link.status.models for link in self._with_role(role)):
                    raise
            except Lost as lost:
                if lost.was_running and has_run:
                    break
                has_run |= lost.was_running
                job = job._replace(alone=True) if has_run and isinstance(job, Infer) else job
        raise WorkerLost("The workers that took this request ended before they answered: the server's log says why.")

    async def _step(self, job: Infer, deadline: float) -> Inferred:
        assert job.step
        key = job.model_id, job.step.sequence_id
        # The highest hash wins, so a sequence moves only when its own worker leaves or a new one outbids it.
        link = max(
            self._with_role(INFERENCE), key=lambda link: hashlib.sha256(repr((key, link.name)).encode()).digest()
        )
        lost = SequenceLost(
            f"The state of the sequence {key[1]!r} is gone, as its worker ended or gave way to another: start it again."
        )
        self._check_quarantine(job.model_id)
        self._expire_holders()
        # A worker that the sequence comes back to may still hold the state of an earlier start.
        if not job.step.starts and (holder := self._holders.get(key, (None,))[0]) and holder[0] != link.name:
            raise lost
        try:
            inferred: Inferred = await self._admitting(link).call(job, deadline)
        except Lost:
            self._remember(key, None)
            raise lost from None
        except UnknownSequence:
            if key in self._holders and self._holders[key][0] != (link.name, link.status.pid):
                raise lost from None
            raise
        self._remember(key, (link.name, link.status.pid))
        if job.step.ends:
            del self._holders[key]
        return inferred

    def _remember(self, key: tuple[str, str], holder: _Holder | None) -> None:
        self._expire_holders()
        self._holders.pop(key, None)
        self._holders[key] = holder, time.monotonic()

    def _expire_holders(self) -> None:
        oldest = time.monotonic() - self.limits.sequence_idle_seconds
        while self._holders and next(iter(self._holders.values()))[1] < oldest:
            self._holders.popitem(last=False)
