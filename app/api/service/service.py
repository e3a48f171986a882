"""What every front end calls: the parts of one HTTP process's service, and its operations on stored models."""

import asyncio
import time
from typing import IO

from litesplit.api.codec.schemas.common import PlanFields
from litesplit.api.codec.schemas.inference import RunFields, StepFields
from litesplit.api.service.bundles import member_reports
from litesplit.api.service.catalog import Catalog, can_run, require_runnable
from litesplit.api.service.counters import Counters
from litesplit.api.service.names.rollouts import Rollouts
from litesplit.api.service.names.warming import Warmer
from litesplit.api.service.unpacking import temporary_file
from litesplit.api.service.uploads import add_file
from litesplit.api.service.usage import Usage
from litesplit.config import Config
from litesplit.engine.options import Precision, TargetName, TargetOptions
from litesplit.engine.results.encoding import by_member, to_json
from litesplit.engine.tasks.settings import Settings
from litesplit.errors import NotRunnable, NoWorker
from litesplit.store.models import Record
from litesplit.store.names import MODEL_ID
from litesplit.workers.ipc.messages import CheckSettings, Explain, SequenceId, Tune
from litesplit.workers.mobile_jobs import MobileJobQueue
from litesplit.workers.pool.decoders import Decoders
from litesplit.workers.pool.routing import Pool


class Service:
    def __init__(self, config: Config, pool: Pool, counters: Counters) -> None:
        self.config = config
        self._reports_target = config.target or TargetName.TORCH
        self.pool = pool
        self.decoders = Decoders(pool)
        self.catalog = Catalog(config, pool, counters)
        self.usage = Usage(counters)
        self.mobile_jobs = MobileJobQueue()
        self.rollouts = Rollouts(self.catalog, Warmer(config, pool, self.catalog), self.usage)

    @property
    def is_ready(self) -> bool:
        return self.pool.is_ready and self.rollouts.warmer.has_started

    def check_ready(self) -> None:
        if not self.is_ready:
            raise NoWorker("No worker is ready and warm yet: try again shortly, and see /workers.")

    async def check_model_ready(self, reference: str) -> None:
        await self.catalog.check_ready(record := await self.runnable(reference))
        if self.usage.totals().is_unloaded(record["id"], reference):
            raise NotRunnable("The model was unloaded: load it, or send it a request.")
        self.check_ready()

    async def upload(self, file: IO[bytes], name: str | None) -> tuple[Record, bool]:
        """Store a model or a bundle. Returns its description, and whether any of its bytes are new."""
        uploaded, is_new = await add_file(self.catalog, file, name)
        for model in [uploaded, *uploaded.get("models", ())]:
            self.usage.note_loaded(model["id"])
        return uploaded, is_new

    async def upload_bytes(self, content: bytes, name: str | None) -> tuple[Record, bool]:
        with temporary_file() as file:
            await asyncio.to_thread(file.write, content)
            return await self.upload(file, name)

    async def describe_bytes(self, content: bytes) -> Record:
        """The record of a model, which is not stored. Raises unless it can run."""
        with temporary_file() as file:
            await asyncio.to_thread(file.write, content)
            return require_runnable(await self.catalog.describe_file(file))

    async def describe(self, reference: str) -> Record:
        return (await self.catalog.summaries(await self.catalog.record(reference)))[0]

    async def save_settings(self, reference: str, settings: Settings) -> None:
        """Keep the settings, unless they do not fit the model."""
        model_id = (await self.catalog.record(reference))["id"]
        if settings.given():
            await self.catalog.inspect(CheckSettings(model_id, settings))
        await self.catalog.change_store(self.catalog.store.save_settings, model_id, settings.given())

    async def unload(self, reference: str) -> None:
        """Free the workers' memory of a model, which stays stored."""
        record = await self.catalog.record(reference)
        for each in record, *record.get("members", ()):
            self.pool.forget(each["id"])
        self.usage.note_unloaded(record["id"], reference)

    async def explain(self, reference: str, fields: PlanFields, as_advice: bool = False) -> bytes:
        """The report on a model's split, or the advice on it, as JSON."""
        record = await self.catalog.record(reference)
        if not record.get("members"):
            return await self._explain(record, fields, as_advice)
        reports = await member_reports(self.catalog, record, lambda member: self._explain(member, fields, as_advice))
        totals = {} if as_advice else {"whole": all(report["summary"]["whole"] for report in reports.values())}
        return to_json(by_member(reports, model_id=record["id"], **totals))

    async def _explain(self, record: Record, fields: PlanFields, as_advice: bool) -> bytes:
        target_options = fields.target_options(self._reports_target)
        timings = []
        if target_options.target == TargetName.AUTO and can_run(record):
            timings = await self.pool.compute(Tune(record["id"], target_options), self.deadline())
        job = Explain(model_id=record["id"], target_options=target_options, as_advice=as_advice, timings=timings)
        explained: bytes = await self.catalog.inspect(job)
        return explained

    async def runnable(self, reference: str) -> Record:
        """The record of a model that can run. Raises if it is unknown, quarantined or not runnable."""
        return require_runnable(await self.catalog.cached_record(reference))

    async def model_for(self, reference: str, fields: StepFields, caller: str) -> Record:
        """The model that runs a request. An open sequence stays on its own, wherever its name has moved since."""
        if fields.sequence_id is not None and not fields.sequence_start and not MODEL_ID.fullmatch(reference):
            named = await self.catalog.cached_record(reference)
            sequence = SequenceId(caller, str(fields.sequence_id))
            own = await self.pool.model_of_sequence(reference, sequence, named["id"], self.deadline(fields.timeout_ms))
            return require_runnable(named) if own == named["id"] else await self.runnable(own)
        return await self.runnable(reference)

    def plan(self, fields: RunFields, is_report: bool = False) -> tuple[TargetOptions, Precision]:
        """The target and the precision under which a request computes. A report is about `torch` on any device."""
        default = self._reports_target if is_report else self.pool.default_target(self.config, fields.precision)
        target_options = fields.target_options(default)
        return target_options, fields.precision or target_options.default_precision

    def deadline(self, timeout_ms: float | None = None) -> float:
        return time.monotonic() + (min(timeout_ms / 1000, self.config.timeout) if timeout_ms else self.config.timeout)
