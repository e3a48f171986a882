"""The operations that run a model: infer, compare, verify and fix."""

from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from litesplit.api.codec.schemas.inference import CompareRequest, FixRequest, StepFields, VerifyRequest
from litesplit.api.service.bundles import member_reports
from litesplit.api.service.names.spelling import check_name
from litesplit.api.service.service import Service
from litesplit.api.service.uploads import settle_fixed
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.options import Precision
from litesplit.engine.results.encoding import by_member, json_fields, to_json
from litesplit.engine.results.mobile import Fixed, verification_totals
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tasks.settings import Files
from litesplit.engine.tensors.outputs import joined
from litesplit.engine.tensors.samples import check_input_names, check_one_step, choose_signature, read_samples
from litesplit.engine.tflite.bundles import not_one_model
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.errors import MalformedRequest, NotRunnable
from litesplit.store.models import Record
from litesplit.workers.ipc.codec import packed_settings
from litesplit.workers.ipc.messages import Compare, Decode, Infer, Inferred, Rank, SequenceStep
from litesplit.workers.mobile_jobs import Fix, JobInput, Verify
from litesplit.workers.pool.decoders import retrying
from litesplit.workers.pool.link import Delivery

Signature = dict[str, Any]
InputValues = Mapping[str, Array | Files]


class Allowance(Protocol):
    """Counts what a request holds in this process against its limit."""

    def add(self, size: int, is_complete: bool = False) -> None: ...

    def remove(self, size: int) -> None: ...


class RawAnswer(NamedTuple):
    """A model's outputs in the form that the inputs came in, and what ran."""

    model_id: str
    outputs: dict[str, Array]
    execution: dict[str, Any]
    top: dict[str, Any] | None


def check_one_model(record: Record) -> None:
    if members := record.get("members"):
        raise not_one_model([member["path"] for member in members])


def signature_of(record: Record, key: str | None) -> Signature:
    check_one_model(record)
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


def execution_of(inferred: Inferred, partitions: tuple[PartitionRun, ...]) -> dict[str, Any]:
    return {
        "target": inferred.target,
        "precision": inferred.precision,
        "batch_size": inferred.batch_size,
        "queue_ms": inferred.queue_ms,
        "compute_ms": inferred.compute_ms,
        "partitions": _as_json(partitions),
    }


@lru_cache(1024)
def _as_json(partitions: tuple[PartitionRun, ...]) -> list[dict[str, Any]]:
    return [json_fields(partition) for partition in partitions]


def step_of(reference: str, record: Record, fields: StepFields, caller: str) -> SequenceStep | None:
    if fields.sequence_id is None:
        if fields.sequence_start or fields.sequence_end:
            raise MalformedRequest("sequence_start and sequence_end need a sequence_id: add one.")
        return None
    return SequenceStep(
        sequence_id=str(fields.sequence_id),
        starts=fields.sequence_start,
        ends=fields.sequence_end,
        name="" if reference == record["id"] else reference,
        caller=caller,
        has_explicit_target=fields.target is not None,
        has_explicit_precision=fields.precision is not None,
    )


async def _decoded(
    service: Service, model_id: str, key: str, inputs: InputValues, deadline: float, allowance: Allowance
) -> dict[str, Array]:
    """The inputs, with those that are files made arrays by a decoder."""
    arrays = {name: given for name, given in inputs.items() if not isinstance(given, Files)}
    if files := {name: given for name, given in inputs.items() if isinstance(given, Files)}:
        _, settings, saved = next(iter(files.values()))
        sent = {
            name: [(file.name, np.frombuffer(file.read(), np.uint8)) for file in given.files]
            for name, given in files.items()
        }
        job = Decode(model_id, key, settings=packed_settings(settings, saved), files=sent)
        decoded = await retrying(partial(service.decoders.call, job, deadline))
        allowance.add(sum(array.nbytes for array in decoded.values()), is_complete=True)
        arrays |= decoded
    return arrays


async def infer(
    service: Service,
    reference: str,
    record: Record,
    signature: Signature,
    inputs: InputValues,
    fields: StepFields,
    delivery: Delivery,
    top_k: int = 0,
    allowance: Allowance | None = None,
) -> RawAnswer:
    """Run the model that `model_for` gave for the id or name `reference`. The front end settles `delivery`.

    Inputs that are files need the request's `allowance`.
    """
    check_runnable(signature)
    model_id, key = record["id"], signature["key"]
    step = step_of(reference, record, fields, delivery.caller)
    deadline = service.deadline(fields.timeout_ms)
    with service.usage.counting(model_id) as counted:
        arrays: Mapping[str, Any] = inputs
        if allowance and Files in map(type, inputs.values()):
            arrays = await _decoded(service, model_id, key, inputs, deadline, allowance)
        shapes = {x["name"]: None if x.get("any_rank") else tuple(x["shape"]) for x in signature["inputs"]}
        samples = read_samples(arrays, shapes, service.config.limits)
        if step:
            check_one_step(samples)
        target_options, precision = service.plan(fields)
        job = Infer(
            model_id=model_id,
            signature=key,
            inputs=samples.stacked,
            rows=samples.count,
            target_options=target_options,
            precision=precision,
            step=step,
        )
        inferred = await service.pool.infer(job, deadline, delivery)
        whole = joined(inferred.parts, samples.count > 1)
        top = None
        if top_k:
            rank = Rank(inferred.model_id, key, whole, shapes=samples.shapes, count=top_k, is_batch=samples.is_batch)
            top = await retrying(partial(service.decoders.call, rank, deadline))
        execution = execution_of(inferred, whole.partitions)
        counted.succeed(inferred.model_id, execution, samples.count)
    outputs = {name: samples.as_requested(array) for name, array in whole.arrays.items()}
    return RawAnswer(inferred.model_id, outputs, execution=execution, top=top)


async def compare(
    service: Service, record: Record, inputs: InputValues | None, fields: CompareRequest, allowance: Allowance
) -> bytes:
    """A plan's comparison with LiteRT's reference kernels, as JSON. Without inputs, the sample is random."""
    check_runnable(signature := signature_of(record, fields.signature))
    model_id, key = record["id"], signature["key"]
    deadline = service.deadline(fields.timeout_ms)
    target_options, precision = service.plan(fields, is_report=True)
    job = Compare(
        model_id=model_id,
        signature=key,
        inputs=None if inputs is None else await _decoded(service, model_id, key, inputs, deadline, allowance),
        target_options=target_options,
        precision=precision,
        tolerance=fields.tolerance,
        seed=fields.seed,
    )
    comparison: bytes = await service.pool.compute(job, deadline)
    return comparison


async def verify(service: Service, record: Record, inputs: InputValues | None, fields: VerifyRequest) -> bytes:
    """What LiteRT's real GPU accelerator does with the model, as JSON. Without inputs, they are random."""
    if record.get("members"):
        reports = await member_reports(service.catalog, record, lambda member: verify(service, member, None, fields))
        return to_json(by_member(reports, model_id=record["id"], **verification_totals(list(reports.values()))))
    subject = _subject(service, record, inputs, fields)
    job = Verify(
        subject,
        precision=Precision(fields.precision) if fields.precision else None,
        tolerance=fields.tolerance,
        seed=fields.seed,
        bisect=fields.bisect,
    )
    return to_json({"model_id": record["id"], **json_fields(await service.mobile_jobs.run(job))})


async def fix(service: Service, record: Record, inputs: InputValues | None, fields: FixRequest) -> bytes:
    """Store the fixed model, and return the report as JSON."""
    check_one_model(record)
    if fields.name:
        check_name(fields.name)
    shapes = {name: tuple(shape) for name, shape in fields.shapes.items()}
    options = FixOptions(
        target=fields.target,
        shapes=shapes,
        allow_io_changes=fields.allow_io_changes,
        on_accelerator=fields.verify,
        fp16=fields.precision == "fp16",
    )
    fixed: Fixed = await service.mobile_jobs.run(Fix(_subject(service, record, inputs, fields), options))
    name = None if fixed.report.timed_out else fields.name
    tail = (await service.upload_bytes(fixed.tail, None))[0]["id"] if fixed.tail else None
    stored = (await service.upload_bytes(fixed.content, None))[0]["id"]
    notes = await settle_fixed(service.catalog, fixed_id=stored, original_id=record["id"], name=name)
    if name != fields.name:
        notes = [*notes, f"It did not get the name {fields.name!r}, since its checks did not end."]
    ids = {"model_id": stored, "original_model_id": record["id"], "tail_model_id": tail}
    return to_json(ids | json_fields(fixed.report) | {"notes": [*fixed.report.notes, *notes]})


def _subject(
    service: Service, record: Record, inputs: InputValues | None, fields: VerifyRequest | FixRequest
) -> JobInput:
    return JobInput(
        store=service.config.store,
        limits=service.config.limits,
        model_id=record["id"],
        signature=fields.signature,
        inputs=inputs,
        deadline=service.deadline(fields.timeout_ms),
    )
