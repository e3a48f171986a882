"""Warming models: for a name that is about to move, and in each worker that starts."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from cachetools import LRUCache

from litesplit.api.service.bundles import members_of
from litesplit.api.service.catalog import Catalog, can_run
from litesplit.config import Config
from litesplit.engine.options import TargetOptions
from litesplit.errors import LitesplitError, NoWorker, StoreUnavailable, UnknownModel, WorkerLost
from litesplit.store.models import Record
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.ipc.messages import DECODER, INFERENCE, Warm, WorkerEnded
from litesplit.workers.pool.link import WorkerLink
from litesplit.workers.pool.routing import Pool

log = logging.getLogger(__name__)
# A warm-up has many steps, each of which may take the server's timeout.
_TIMEOUTS_PER_WARM_UP = 10
_LEAST_SECONDS = 600
# A worker that has not started by then no longer keeps the server from being ready.
_START_SECONDS = 60
_REMEMBERED_NAMES = 4096
_ATTEMPTS = 4


@dataclass
class _WorkerState:
    """What is kept about a worker from one of its processes to the next."""

    pid: int | None = None
    models: Sequence[str] = ()
    # The ids and names that it has still to warm.
    cold: list[str] = field(default_factory=list)
    task: "asyncio.Task[None] | None" = None


class Warmer:
    def __init__(self, config: Config, pool: Pool, catalog: Catalog) -> None:
        self.config = config
        self.pool = pool
        self.catalog = catalog
        # What a new worker warms: the models of --load and --warm, and the names that have been rolled out here.
        self.kept_warm = dict.fromkeys(config.warm)
        self._workers: dict[str, _WorkerState] = {}
        # For each name, the model that was last warmed for it.
        self._warmed_for: LRUCache[str, str] = LRUCache(_REMEMBERED_NAMES)
        self._has_started = not config.warm
        self._start_ends = time.monotonic() + _START_SECONDS
        pool.on_status = self._note_status
        catalog.on_name_read = self._note_name

    @property
    def has_started(self) -> bool:
        """Whether the workers have all, at some time, warmed the models that the server started with."""
        if not self._has_started:
            states = {status.state for status in self.pool.workers if status.role == INFERENCE}
            is_waiting = "warming" in states or ("starting" in states and time.monotonic() < self._start_ends)
            self._has_started = "ready" in states and not is_waiting
        return self._has_started

    def _job(self, record: Record, like: str = "") -> Warm:
        """The job that warms the default plan, and those that requests have used on this model or on `like`."""
        default = TargetOptions(self.pool.default_target(self.config))
        plans = [(default, default.default_precision), *self.pool.plans_used(like), *self.pool.plans_used(record["id"])]
        keys = [signature["key"] for signature in record["signatures"] if not signature.get("problem")]
        return Warm(record["id"], signatures=keys, plans=list(dict.fromkeys(plans)), timeout=self.config.timeout)

    async def _jobs(self, record: Record, like: str = "") -> list[Warm]:
        """What the inference workers warm: the model, or a bundle's members."""
        models = (await members_of(self.catalog, record)).values() if record.get("members") else [record]
        return [self._job(each, like) for each in models]

    def _deadline(self) -> float:
        return time.monotonic() + max(_TIMEOUTS_PER_WARM_UP * self.config.timeout, _LEAST_SECONDS)

    async def warm(self, name: str, record: Record, like: str) -> list[str]:
        """Warm the model that takes the name from `like`, and return notes on what random inputs could not warm.

        One worker goes first and alone, so that a model which crashes ends only that one, and the others find its
        timings stored. They follow half at a time, while the other half serves.
        """
        self._warmed_for[name] = record["id"]
        deadline = self._deadline()
        notes = []
        for job in await self._jobs(record, like):
            first, own = await self._warm_first(job, deadline)
            notes += own
            others = [link for link in self.pool.with_role(INFERENCE) if link is not first]
            for group in others[::2], others[1::2]:
                await asyncio.gather(*(self._warm_other(link, job, deadline) for link in group))
        await self._warm_decoders(self._job(record), deadline)
        return notes

    async def _warm_decoders(self, job: Warm, deadline: float) -> None:
        """Have the decoders read the model, one at a time since each holds all of it meanwhile."""
        for link in [link for link in self.pool.links if link.status.role == DECODER]:
            if job.model_id not in link.status.models:
                try:
                    await link.call(job, deadline)
                except (LitesplitError, WorkerEnded) as error:
                    log.warning(
                        "The decoder %s will read model %s at its first use: %r", link.name, job.model_id, error
                    )

    async def _warm_first(self, job: Warm, deadline: float) -> tuple[WorkerLink, list[str]]:
        """Warm the least busy worker. It may end for other reasons, so it takes two ends to blame the model."""
        ends = 0
        link = None
        for _ in range(_ATTEMPTS):
            links = self.pool.with_role(INFERENCE)
            # The worker that ended is waited for, so that the model costs no second one.
            if not (link and ends and link in links):
                link = min(links, key=lambda each: (each.status.state != "ready", each.load))
            try:
                return link, await self.pool.warm(link, job, deadline)
            except WorkerEnded as ended:
                if (ends := ends + ended.was_running) == 2:
                    raise WorkerLost("Its warm-up ended a worker twice: the server's log says why.") from None
        raise NoWorker("The workers ended before they could warm the model: try again shortly, and see /workers.")

    async def _warm_other(self, link: WorkerLink, job: Warm, deadline: float) -> None:
        """Warm a further worker. One that is down is not waited for, and warms the model once it is back."""
        if link.status.state == "ready":
            try:
                await self.pool.warm(link, job, deadline)
                return
            except WorkerEnded:
                log.warning("The worker %s ended while it warmed model %s", link.name, job.model_id)
        state = self._workers.setdefault(link.name, _WorkerState(cold=list(self.kept_warm)))
        state.cold.append(job.model_id)
        self._note_status(link)

    def _note_status(self, link: WorkerLink) -> None:
        if link.status.role != INFERENCE or link.status.state != "ready":
            return
        state = self._workers.setdefault(link.name, _WorkerState(cold=list(self.kept_warm)))
        if state.pid != link.status.pid:
            # A model that never ran may be what ended the process before this one.
            state.cold += [model for model in state.models if self.pool.plans_used(model) and model not in state.cold]
        state.pid, state.models = link.status.pid, link.status.models
        if state.cold and not state.task:
            self.pool.warming.add(link.name)
            state.task = start_task(self._warm_worker(link, state), f"Warming the worker {link.name}")

    async def _warm_worker(self, link: WorkerLink, state: _WorkerState) -> None:
        start = time.monotonic()
        count = 0
        try:
            while state.cold:
                # Taken off first, so that a model which ends the worker is not tried on its replacement too.
                reference = state.cold.pop(0)
                try:
                    record = await self.catalog.cached_record(reference)
                    if can_run(record):
                        for job in await self._jobs(record):
                            for note in await self.pool.warm(link, job, self._deadline()):
                                log.warning("Model %s: %s", reference, note)
                        await self._warm_decoders(self._job(record), self._deadline())
                        count += 1
                except LitesplitError as error:
                    log.warning("The worker %s cannot warm model %s: %s", link.name, reference, error)
                except WorkerEnded:
                    log.warning("The worker %s ended while it warmed model %s", link.name, reference)
                    state.models = [model for model in state.models if model != record["id"]]
                    return
            log.info("The worker %s has warmed %d model(s) in %.1f s", link.name, count, time.monotonic() - start)
        finally:
            state.task = None
            self.pool.warming.discard(link.name)

    def _note_name(self, name: str, before: str, now: str) -> None:
        if self.pool.plans_used(before):
            start_task(self._follow(name, before, now), f"Warming the next model of the name {name}")

    async def _follow(self, name: str, before: str, now: str) -> None:
        """Warm what a name that is in use here has been moved to, or what another server is warming for it."""
        model_id = now
        if before == now:
            # A store that is away is reported by the reading of the name itself.
            with suppress(StoreUnavailable):
                model_id = await self.catalog.call_store(self.catalog.store.naming.upcoming, name) or now
        if model_id not in (before, self._warmed_for.get(name)):
            # The announcement of a server that died may outlast its model.
            with suppress(UnknownModel):
                record = await self.catalog.cached_record(model_id)
                if can_run(record):
                    await self.warm(name, record, before)
