"""The server's operations, apart from any protocol. A front end parses a request, calls these, and serialises."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import IO, Any

from litesplit.api.catalog import Catalog
from litesplit.api.codec.schemas import CompareRequest, PlanFields, StepFields
from litesplit.api.uploads import add_file, temporary_file
from litesplit.api.usage import Usage
from litesplit.config import Config
from litesplit.engine.dtypes import Array, DType
from litesplit.engine.requests import Files, TargetName
from litesplit.engine.signatures import check_input_names, choose_signature
from litesplit.errors import MalformedRequest, NotRunnable, NoWorker, Quarantined
from litesplit.store.models import Record
from litesplit.workers.ipc.messages import Compare, Infer, Inferred, Report, Step, Tune
from litesplit.workers.pool.routing import Pool

Signature = dict[str, Any]


@dataclass(slots=True)
class Service:
    config: Config
    pool: Pool
    catalog: Catalog
    usage: Usage
    buffered_bytes: int = 0

    def check_ready(self) -> None:
        if not self.pool.is_ready:
            raise NoWorker("No worker is ready yet: try again shortly, and see /workers.")

    async def check_model_ready(self, reference: str) -> None:
        await self.runnable(reference)
        self.check_ready()

    async def upload(self, file: IO[bytes], name: str | None) -> tuple[Record, bool]:
        """Store a model or a bundle. Returns its description, and whether any of its bytes are new."""
        return await add_file(self.catalog, file, name)

    async def upload_bytes(self, content: bytes, name: str | None) -> tuple[Record, bool]:
        with temporary_file() as file:
            await asyncio.to_thread(file.write, content)
            return await self.upload(file, name)

    async def describe(self, reference: str) -> Record:
        return (await self.catalog.summaries(await self.catalog.record(reference)))[0]

    async def unload(self, reference: str) -> None:
        """Free the workers' memory of a model, which stays stored."""
        self.pool.forget((await self.catalog.record(reference))["id"])

    async def explain(self, reference: str, fields: PlanFields, as_advice: bool = False) -> bytes:
        """The report on a model's split, or the advice on it, as JSON."""
        record, choice = await self.catalog.record(reference), fields.choice(self.config.target)
        timings = []
        if choice.target == TargetName.AUTO and record["runnable"] and not record.get("quarantine"):
            timings = await self.pool.compute(Tune(record["id"], choice), self.deadline())
        explained: bytes = await self.pool.inspect(Report(record["id"], choice, as_advice, timings), self.deadline())
        return explained

    async def runnable(self, reference: str) -> Record:
        """The record of a model that can run. Raises if it is unknown, quarantined or not runnable."""
        record = await self.catalog.cached_record(reference)
        if record.get("quarantine"):
            raise Quarantined(record["quarantine"])
        if not record["runnable"]:
            raise NotRunnable(record["problem"])
        return record

    def deadline(self, timeout_ms: float | None = None) -> float:
        return time.monotonic() + (min(timeout_ms / 1000, self.config.timeout) if timeout_ms else self.config.timeout)

    async def infer(
        self,
        record: Record,
        signature: Signature,
        inputs: Mapping[str, Array | Files],
        fields: StepFields,
        top_k: int = 0,
    ) -> Inferred:
        choice = fields.choice(self.config.target)
        step = None
        if fields.sequence_id is not None:
            step = Step(str(fields.sequence_id), fields.sequence_start, fields.sequence_end)
        elif fields.sequence_start or fields.sequence_end:
            raise MalformedRequest("sequence_start and sequence_end need a sequence_id: add one.")
        job = Infer(
            record["id"],
            signature["key"],
            inputs,
            choice,
            fields.precision or choice.default_precision,
            step,
            has_explicit_target=fields.target is not None,
            has_explicit_precision=fields.precision is not None,
            top_k=top_k,
        )
        start, inferred = time.monotonic(), None
        self.usage.inference_began()
        try:
            inferred = await self.pool.infer(job, self.deadline(fields.timeout_ms))
        finally:
            self.usage.inference_ended(job.model_id, time.monotonic() - start, inferred)
        return inferred

    async def compare(
        self, record: Record, signature: Signature, inputs: Mapping[str, Array | Files] | None, fields: CompareRequest
    ) -> bytes:
        """A plan's comparison with LiteRT's reference kernels, as JSON. Without inputs, the sample is random."""
        choice = fields.choice(self.config.target)
        precision = fields.precision or choice.default_precision
        job = Compare(record["id"], signature["key"], inputs, choice, precision, fields.tolerance, fields.seed)
        comparison: bytes = await self.pool.compute(job, self.deadline(fields.timeout_ms))
        return comparison


def signature_of(record: Record, key: str | None) -> Signature:
    signatures: dict[str, Signature] = {signature["key"]: signature for signature in record["signatures"]}
    return signatures[choose_signature(signatures, key)]


def input_types(signature: Signature, given: Collection[str]) -> dict[str, DType]:
    types = {tensor["name"]: DType(tensor["dtype"]) for tensor in signature["inputs"]}
    check_input_names(types, given)
    return types
