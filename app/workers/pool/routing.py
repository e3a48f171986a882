"""Choosing a worker for each job, and deciding what a lost worker means for it."""

import hashlib
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cachetools import Cache, LRUCache
from msgspec.structs import replace

from litesplit.config import Config, Limits
from litesplit.engine.options import Precision, TargetOptions, default_target
from litesplit.errors import (
    DamagedModel,
    NoWorker,
    Quarantined,
    QueueFull,
    SequenceLost,
    StoreUnavailable,
    UnknownSequence,
    WorkerLost,
)
from litesplit.workers.ipc.messages import (
    INFERENCE,
    INSPECTION,
    FindSequence,
    Infer,
    Inferred,
    Job,
    SequenceId,
    SequenceOnOtherModel,
    Settle,
    Status,
    StepOutcome,
    Warm,
    WorkerEnded,
    state_gone,
)
from litesplit.workers.pool.link import Delivery, WorkerLink
from litesplit.workers.pool.merging import Merger

# A model's id or name, and a sequence on it.
OwnerKey = tuple[str, SequenceId]


class Owner(NamedTuple):
    worker: str
    # None where the process is known to have ended.
    pid: int | None


class SequenceOwners:
    """The worker that held each open sequence at its last step, so that a lost one can be told from an unknown one."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._entries: OrderedDict[OwnerKey, tuple[Owner, float]] = OrderedDict()

    def find(self, keys: Iterable[OwnerKey]) -> Owner | None:
        """The owner under the first of the keys that has one."""
        oldest = time.monotonic() - self._idle_seconds
        while self._entries and next(iter(self._entries.values()))[1] < oldest:
            self._entries.popitem(last=False)
        return next((self._entries[key][0] for key in keys if key in self._entries), None)

    def exchange(self, owners: Mapping[OwnerKey, Owner | None]) -> dict[OwnerKey, Owner | None]:
        """Set these owners, where None removes one, and return those that were there."""
        before = {key: self._entries.pop(key, (None,))[0] for key in owners}
        self._entries.update((key, (owner, time.monotonic())) for key, owner in owners.items() if owner)
        return before


log = logging.getLogger(__name__)
# A request is retried when its worker ends: once if it was running, and up to this many tries if it only waited.
_MAX_ATTEMPTS = 4
_STORE_FAILING_SECONDS = 30
# The waiting requests that a stalled worker counts as.
_STALLED_LOAD = 16
_REMEMBERED_MODELS, _REMEMBERED_PLANS = 4096, 4
RunPlan = tuple[TargetOptions, Precision]


class Pool:
    def __init__(self, links: Sequence[WorkerLink], limits: Limits) -> None:
        self.links: list[WorkerLink] = []
        self.limits = limits
        self.has_gpu = False
        self._mergers: dict[WorkerLink, Merger] = {}
        # Called with a model and the reason. Until `reset_deaths`, the pool itself keeps it from the workers.
        self.on_quarantine: Callable[[str, str], None] = lambda *_: None
        # Awaited with a model whose stored bytes a worker could not use, and the reason.
        self.on_damage: Callable[[str, str], Awaitable[None]] | None = None
        self.on_status: Callable[[WorkerLink], None] = lambda _: None
        # Workers that Ray has not started, and the names of those that have started and are not warm yet.
        self.pending: dict[str, Status] = {}
        self.warming: set[str] = set()
        self._warm_ups: Counter[str] = Counter()
        self._plans: LRUCache[str, dict[RunPlan, None]] = LRUCache(_REMEMBERED_MODELS)
        self._last_noted: tuple[str, RunPlan] | None = None
        self._deaths: dict[str, int] = {}
        self._store_failing_until = 0.0
        for link in links:
            self.attach(link)
        self._owners = SequenceOwners(limits.sequence_idle_seconds)

    def attach(self, link: WorkerLink) -> None:
        self.links.append(link)
        self._mergers[link] = Merger(link)
        self.has_gpu |= link.status.device != "cpu"
        link.on_status = lambda: self.on_status(link)
        if link.status.role == INFERENCE:
            link.on_death = self._count_death

    def detach(self, link: WorkerLink) -> None:
        self.links.remove(link)
        del self._mergers[link]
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
        return [*map(self._status, self.links), *self.pending.values()]

    def _status(self, link: WorkerLink) -> Status:
        is_warming = link.name in self.warming and link.status.state == "ready"
        return link.status._replace(state="warming") if is_warming else link.status

    def default_target(self, config: Config, precision: Precision | None = None) -> str:
        """The target of a request that computes and names none. One worker with a GPU makes it that for a GPU."""
        return config.target or default_target(self.has_gpu, precision, config.kernels)

    def plans_used(self, model_id: str) -> list[RunPlan]:
        """The latest plans under which this process has had the model run."""
        # Asking about a model, as a restart does about all of them, is no use of it.
        return list(Cache.__getitem__(self._plans, model_id)) if model_id in self._plans else []

    def _note_plan(self, model_id: str, plan: RunPlan) -> None:
        if (model_id, plan) == self._last_noted:
            return
        self._last_noted = model_id, plan
        plans = self._plans.setdefault(model_id, {})
        plans[plan] = plans.pop(plan, None)
        if len(plans) > _REMEMBERED_PLANS:
            del plans[next(iter(plans))]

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

    def with_role(self, role: str) -> list[WorkerLink]:
        links = [link for link in self.links if link.status.role == role]
        if not links:
            if role == INFERENCE and self.pending:
                raise NoWorker(next(iter(self.pending.values())).problem)
            raise NoWorker(f"No {role} worker is attached: try again shortly, and see /workers.")
        return links

    def _load(self, link: WorkerLink) -> int:
        return link.load + self._mergers[link].extra_load

    def _unless_full(self, link: WorkerLink) -> WorkerLink:
        if self._load(link) >= self.limits.max_queue:
            raise QueueFull(f"The waiting requests have reached {self.limits.named('max_queue')}: try again shortly.")
        return link

    def least_busy(self, role: str, model_id: str) -> WorkerLink:
        """The best worker for a job: one that has the model, unless its queue costs more than another's loading."""
        links = self.with_role(role)
        if len(links) == 1:
            return self._unless_full(links[0])
        loading = 1.5 if time.monotonic() > self._store_failing_until else self.limits.max_queue + 1

        def cost(link: WorkerLink) -> tuple[bool, bool, float]:
            # A stalled worker's load says little: its one call may take a minute, or have been given up.
            waiting = self._load(link) + _STALLED_LOAD * bool(link.is_stalled or self._warm_ups[link.name])
            is_down, is_cold = link.status.state != "ready", link.name in self.warming
            return is_down, is_cold, waiting + (0 if model_id in link.status.models else loading)

        return self._unless_full(min(links, key=cost))

    async def inspect(self, job: Job, deadline: float, file: int | None = None) -> Any:
        """Run a job on the inspection worker."""
        return await self._call(INSPECTION, job, deadline, file)

    async def infer(self, job: Infer, deadline: float, delivery: Delivery | None = None) -> Inferred:
        """Run inference. A step of a sequence takes effect only once the caller has settled its `delivery`."""
        inferred: Inferred = await (
            self._infer_step(job, deadline, delivery) if job.step and delivery else self._call(INFERENCE, job, deadline)
        )
        self._note_plan(job.model_id, (job.target_options, job.precision))
        if 0 < self._deaths.get(job.model_id, 0) < self.limits.max_worker_deaths:
            self.reset_deaths(job.model_id)
        return inferred

    async def compute(self, job: Job, deadline: float) -> Any:
        """Run a job other than inference, such as timing or comparing, on an inference worker."""
        return await self._call(INFERENCE, job, deadline)

    async def warm(self, link: WorkerLink, job: Warm, deadline: float) -> list[str]:
        """Warm a model on one worker, which gets fewer requests meanwhile. Returns the worker's notes."""
        self._check_quarantine(job.model_id)
        self._warm_ups[link.name] += 1
        try:
            notes: list[str] = await link.call(job, deadline)
        except DamagedModel as error:
            await self._report_damage(job.model_id, error)
            raise
        finally:
            self._warm_ups[link.name] -= 1
        for plan in job.plans:
            self._note_plan(job.model_id, plan)
        return notes

    async def _call(self, role: str, job: Job, deadline: float, file: int | None = None) -> Any:
        has_run = False
        for _ in range(_MAX_ATTEMPTS):
            if role == INFERENCE:
                self._check_quarantine(job.model_id)
            try:
                link = self.least_busy(role, job.model_id)
                if isinstance(job, Infer):
                    return await self._mergers[link].call(job, deadline)
                return await link.call(job, deadline, file)
            except (StoreUnavailable, DamagedModel) as error:
                await self.note_load_failure(role, job.model_id, error)
            except WorkerEnded as ended:
                if ended.was_running and has_run:
                    break
                has_run |= ended.was_running
                job = replace(job, unbatched=True) if has_run and isinstance(job, Infer) else job
        raise WorkerLost("The workers that took this request ended before they answered: the server's log says why.")

    async def note_load_failure(self, role: str, model_id: str, error: StoreUnavailable | DamagedModel) -> None:
        """Raise the error of a worker that could not load the model, unless another in its role is worth a try."""
        if isinstance(error, DamagedModel):
            await self._report_damage(model_id, error)
            raise error
        self.note_store_failure(str(error))
        if not any(model_id in link.status.models for link in self.with_role(role)):
            raise error

    async def _report_damage(self, model_id: str, error: DamagedModel) -> None:
        if self.on_damage:
            await self.on_damage(model_id, str(error))

    def _worker_of(self, sequence: SequenceId) -> WorkerLink:
        """The sequence's worker, by rendezvous hashing: it changes only if it leaves, or one with a higher hash joins.

        The model has no part in it, since a step that comes under a name may not know its model.
        """
        links = self.with_role(INFERENCE)
        return max(links, key=lambda link: hashlib.sha256(repr((*sequence, link.name)).encode()).digest())

    async def model_of_sequence(self, name: str, sequence: SequenceId, named: str, deadline: float) -> str:
        """The model that a sequence is open on under the name, or else `named`, which the name holds now."""
        if self._owners.find([(named, sequence)]):
            return named
        link = self._unless_full(self._worker_of(sequence))
        try:
            return await link.call(FindSequence("", name, sequence), deadline) or named
        except WorkerEnded:
            raise state_gone(sequence.id) from None

    async def _infer_step(self, job: Infer, deadline: float, delivery: Delivery) -> Inferred:
        for _ in range(_MAX_ATTEMPTS):
            try:
                return await self._try_step(job, deadline, delivery)
            except SequenceOnOtherModel as other:
                job = replace(job, model_id=other.args[0])
        raise SequenceLost("Other requests keep starting the sequence on other models: give each its own sequence_id.")

    async def _try_step(self, job: Infer, deadline: float, delivery: Delivery) -> Inferred:
        assert job.step
        sequence = job.step.sequence
        keys = [(reference, sequence) for reference in (job.model_id, job.step.name) if reference]
        link = self._worker_of(sequence)
        owner = self._owners.find(keys)
        self._check_quarantine(job.model_id)
        # A worker that the sequence comes back to may still hold the state of an earlier start.
        if not job.step.starts and owner and owner.worker != link.name:
            raise state_gone(sequence.id)
        try:
            inferred: Inferred = await self._unless_full(link).call(job, deadline)
        except WorkerEnded:
            self._owners.exchange(dict.fromkeys(keys, Owner(link.name, None)))
            raise state_gone(sequence.id) from None
        except DamagedModel as error:
            await self._report_damage(job.model_id, error)
            raise
        except UnknownSequence:
            if (owner := self._owners.find(keys)) and owner != (link.name, link.status.pid):
                raise state_gone(sequence.id) from None
            raise
        before = self._owners.exchange(
            dict.fromkeys(keys, None if job.step.ends else Owner(link.name, link.status.pid))
        )

        def tell_worker(outcome: StepOutcome) -> None:
            assert inferred.ticket is not None
            link.settle(Settle(inferred.ticket, outcome, delivery.state))
            if outcome is StepOutcome.NOT_SENT:
                self._owners.exchange(before)

        delivery.tell_worker = tell_worker
        return inferred
