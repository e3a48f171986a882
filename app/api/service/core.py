"""The server's operations, apart from any protocol. A front end parses a request, calls these, and serialises."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from litesplit.api.codec.schemas import CompareRequest, PlanFields, StepFields
from litesplit.api.service.catalog import Catalog
from litesplit.api.service.rollouts import Rollouts
from litesplit.api.service.uploads import add_file, temporary_file
from litesplit.api.service.usage import Usage
from litesplit.api.service.warming import Warmer
from litesplit.config import Config
from litesplit.engine.options import TargetName
from litesplit.engine.tasks.settings import Files
from litesplit.engine.tensors.samples import check_input_names, choose_signature
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.errors import MalformedRequest, NotRunnable, NoWorker, Quarantined
from litesplit.store.models import Record
from litesplit.store.names import MODEL_ID
from litesplit.workers.ipc.messages import Compare, Explain, Infer, Inferred, SequenceId, SequenceStep, Tune
from litesplit.workers.pool.delivery import Delivery
from litesplit.workers.pool.routing import Pool
from litesplit.workers.side_process import SideProcess

Signature = dict[str, Any]


@dataclass(slots=True)
class Service:
    config: Config
    pool: Pool
    catalog: Catalog
    usage: Usage
    side_process: SideProcess = field(default_factory=SideProcess)
    rollouts: Rollouts = field(init=False)

    def __post_init__(self) -> None:
        self.rollouts = Rollouts(self.catalog, Warmer(self.config, self.pool, self.catalog), self.usage)

    def check_ready(self) -> None:
        if not (self.pool.is_ready and self.rollouts.warmer.has_started):
            raise NoWorker("No worker is ready and warm yet: try again shortly, and see /workers.")

    async def check_model_ready(self, reference: str) -> None:
        await self.catalog.check_ready(record := await self.runnable(reference))
        if self.usage.totals().is_unloaded(record["id"], reference):
            raise NotRunnable("The model was unloaded: load it, or send it a request.")
        self.check_ready()

    async def upload(self, file: IO[bytes], name: str | None) -> tuple[Record, bool]:
        """Store a model or a bundle. Returns its description, and whether any of its bytes are new."""
        uploaded, is_new = await add_file(self.catalog, file, name)
        for model in uploaded.get("models", [uploaded]):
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
            return _if_runnable(await self.catalog.describe_file(file))

    async def describe(self, reference: str) -> Record:
        return (await self.catalog.summaries(await self.catalog.record(reference)))[0]

    async def unload(self, reference: str) -> None:
        """Free the workers' memory of a model, which stays stored."""
        self.pool.forget(model_id := (await self.catalog.record(reference))["id"])
        self.usage.note_unloaded(model_id, reference)

    async def explain(self, reference: str, fields: PlanFields, as_advice: bool = False) -> bytes:
        """The report on a model's split, or the advice on it, as JSON."""
        record, target_options = await self.catalog.record(reference), fields.target_options(self.config.target)
        timings = []
        if target_options.target == TargetName.AUTO and record["runnable"] and not record.get("quarantine"):
            timings = await self.pool.compute(Tune(record["id"], target_options), self.deadline())
        explained: bytes = await self.pool.inspect(
            Explain(record["id"], target_options, as_advice, timings), self.deadline()
        )
        return explained

    async def runnable(self, reference: str) -> Record:
        """The record of a model that can run. Raises if it is unknown, quarantined or not runnable."""
        return _if_runnable(await self.catalog.cached_record(reference))

    async def model_for(self, reference: str, fields: StepFields, caller: str) -> Record:
        """The model that runs a request. An open sequence stays on its own, wherever its name has moved since."""
        if fields.sequence_id is not None and not fields.sequence_start and not MODEL_ID.fullmatch(reference):
            named, deadline = await self.catalog.cached_record(reference), self.deadline(fields.timeout_ms)
            sequence = SequenceId(caller, str(fields.sequence_id))
            own = await self.pool.model_of_sequence(reference, sequence, named["id"], deadline)
            return _if_runnable(named) if own == named["id"] else await self.runnable(own)
        return await self.runnable(reference)

    def deadline(self, timeout_ms: float | None = None) -> float:
        return time.monotonic() + (min(timeout_ms / 1000, self.config.timeout) if timeout_ms else self.config.timeout)

    async def infer(
        self,
        reference: str,
        record: Record,
        signature: Signature,
        inputs: Mapping[str, Array | Files],
        fields: StepFields,
        delivery: Delivery,
        top_k: int = 0,
    ) -> Inferred:
        """Run the model that `model_for` gave for the id or name `reference`. The front end settles `delivery`."""
        check_runnable(signature)
        target_options = fields.target_options(self.config.target)
        step = None
        if fields.sequence_id is not None:
            name = "" if reference == record["id"] else reference
            step = SequenceStep(
                sequence_id=str(fields.sequence_id),
                starts=fields.sequence_start,
                ends=fields.sequence_end,
                name=name,
                caller=delivery.caller,
            )
        elif fields.sequence_start or fields.sequence_end:
            raise MalformedRequest("sequence_start and sequence_end need a sequence_id: add one.")
        job = Infer(
            record["id"],
            signature["key"],
            inputs,
            target_options,
            fields.precision or target_options.default_precision,
            step,
            has_explicit_target=fields.target is not None,
            has_explicit_precision=fields.precision is not None,
            top_k=top_k,
        )
        start, inferred = time.monotonic(), None
        self.usage.inference_began()
        try:
            inferred = await self.pool.infer(job, self.deadline(fields.timeout_ms), delivery)
        finally:
            self.usage.inference_ended((inferred or job).model_id, time.monotonic() - start, inferred)
        return inferred

    async def compare(
        self, record: Record, signature: Signature, inputs: Mapping[str, Array | Files] | None, fields: CompareRequest
    ) -> bytes:
        """A plan's comparison with LiteRT's reference kernels, as JSON. Without inputs, the sample is random."""
        check_runnable(signature)
        target_options = fields.target_options(self.config.target)
        precision = fields.precision or target_options.default_precision
        job = Compare(record["id"], signature["key"], inputs, target_options, precision, fields.tolerance, fields.seed)
        comparison: bytes = await self.pool.compute(job, self.deadline(fields.timeout_ms))
        return comparison


def _if_runnable(record: Record) -> Record:
    if record.get("quarantine"):
        raise Quarantined(record["quarantine"])
    if not record["runnable"]:
        raise NotRunnable(record["problem"])
    return record


def signature_of(record: Record, key: str | None) -> Signature:
    signatures: dict[str, Signature] = {signature["key"]: signature for signature in record["signatures"]}
    return signatures[choose_signature(signatures, key)]


def check_runnable(signature: Signature) -> None:
    if problem := signature.get("problem"):
        raise NotRunnable(problem)


def input_types(signature: Signature, given: Collection[str]) -> dict[str, DType]:
    check_runnable(signature)
    types = {tensor["name"]: DType(tensor["dtype"]) for tensor in signature["inputs"]}
    check_input_names(types, given)
    return types
