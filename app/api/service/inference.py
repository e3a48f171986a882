"""The operations that run a model: infer, predict, compare, verify and fix."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from litesplit.api.codec.schemas.inference import CompareRequest, FixRequest, RunFields, StepFields, VerifyRequest
from litesplit.api.service.names.spelling import check_name
from litesplit.api.service.service import Service
from litesplit.api.service.uploads import settle_fixed
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.options import Precision
from litesplit.engine.results.encoding import json_fields, to_json
from litesplit.engine.results.mobile import Fixed
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.engine.tensors.samples import check_input_names, choose_signature
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.errors import MalformedRequest, NotRunnable
from litesplit.store.models import Record
from litesplit.workers.ipc.messages import Compare, Infer, Inferred, Predict, PredictInput, SequenceStep
from litesplit.workers.mobile_jobs import Fix, JobInput, Verify
from litesplit.workers.pool.link import Delivery

Signature = dict[str, Any]
InputValues = Mapping[str, Array | Files]


@dataclass(frozen=True, slots=True, kw_only=True)
class PredictRequest:
    fields: RunFields
    settings: Settings
    inputs: Sequence[PredictInput]
    # Files under any other name, which must be that of one of the model's inputs.
    other_inputs: Mapping[str, Array]


def signature_of(record: Record, key: str | None) -> Signature:
    signatures: dict[str, Signature] = {signature["key"]: signature for signature in record["signatures"]}
    return signatures[choose_signature(signatures, key)]


def _check_runnable(signature: Signature) -> None:
    if problem := signature.get("problem"):
        raise NotRunnable(problem)


def input_types(signature: Signature, given: Collection[str]) -> dict[str, DType]:
    _check_runnable(signature)
    types = {tensor["name"]: DType(tensor["dtype"]) for tensor in signature["inputs"]}
    check_input_names(types, given)
    return types


async def infer(
    service: Service,
    reference: str,
    record: Record,
    signature: Signature,
    inputs: InputValues,
    fields: StepFields,
    delivery: Delivery,
    top_k: int = 0,
) -> Inferred:
    """Run the model that `model_for` gave for the id or name `reference`. The front end settles `delivery`."""
    _check_runnable(signature)
    step = None
    if fields.sequence_id is not None:
        step = SequenceStep(
            sequence_id=str(fields.sequence_id),
            starts=fields.sequence_start,
            ends=fields.sequence_end,
            name="" if reference == record["id"] else reference,
            caller=delivery.caller,
        )
    elif fields.sequence_start or fields.sequence_end:
        raise MalformedRequest("sequence_start and sequence_end need a sequence_id: add one.")
    target_options, precision = fields.plan(service.config.target)
    job = Infer(
        model_id=record["id"],
        signature=signature["key"],
        inputs=inputs,
        target_options=target_options,
        precision=precision,
        step=step,
        has_explicit_target=fields.target is not None,
        has_explicit_precision=fields.precision is not None,
        top_k=top_k,
    )
    with service.usage.counting(job.model_id) as succeeded:
        inferred = await service.pool.infer(job, service.deadline(fields.timeout_ms), delivery)
        succeeded(inferred)
    return inferred


async def predict(service: Service, reference: str, request: PredictRequest) -> Array:
    """Run a model on files or texts, and return the bytes of the reply's JSON."""
    fields, others = request.fields, request.other_inputs
    record = await service.runnable(reference)
    _check_runnable(signature := signature_of(record, fields.signature))
    names = [tensor["name"] for tensor in signature["inputs"]]
    if unknown := [name for name in others if name not in names or len(others) == len(names)]:
        raise MalformedRequest(
            f"The field {unknown[0][:80]!r} is unknown: send what to predict on as file"
            + (f", and each further input under its name among {names}." if len(names) > 1 else ".")
        )
    target_options, precision = fields.plan(service.config.target)
    job = Predict(
        model_id=record["id"],
        signature=signature["key"],
        inputs=request.inputs,
        other_inputs=others,
        target_options=target_options,
        precision=precision,
        settings=request.settings,
        saved=await service.catalog.cached_settings(record["id"]),
    )
    with service.usage.counting(job.model_id) as succeeded:
        reply, execution, samples = await service.pool.predict(job, service.deadline(fields.timeout_ms))
        # Where no input could be read, the model did not run.
        if execution["batch_size"]:
            succeeded(Inferred({}, execution, samples))
    return reply


async def compare(service: Service, record: Record, inputs: InputValues | None, fields: CompareRequest) -> bytes:
    """A plan's comparison with LiteRT's reference kernels, as JSON. Without inputs, the sample is random."""
    _check_runnable(signature := signature_of(record, fields.signature))
    target_options, precision = fields.plan(service.config.target)
    job = Compare(
        model_id=record["id"],
        signature=signature["key"],
        inputs=inputs,
        target_options=target_options,
        precision=precision,
        tolerance=fields.tolerance,
        seed=fields.seed,
    )
    comparison: bytes = await service.pool.compute(job, service.deadline(fields.timeout_ms))
    return comparison


async def verify(service: Service, record: Record, inputs: InputValues | None, fields: VerifyRequest) -> bytes:
    """What LiteRT's real GPU accelerator does with the model, as JSON. Without inputs, they are random."""
    subject = _subject(service, record, inputs, fields)
    job = Verify(
        subject,
        precision=Precision(fields.precision),
        tolerance=fields.tolerance,
        seed=fields.seed,
        bisect=fields.bisect,
    )
    return to_json({"model_id": record["id"], **json_fields(await service.mobile_jobs.run(job))})


async def fix(service: Service, record: Record, inputs: InputValues | None, fields: FixRequest) -> bytes:
    """Store the fixed model, and return the report as JSON."""
    if fields.name:
        check_name(fields.name)
    shapes = {name: tuple(shape) for name, shape in fields.shapes.items()}
    options = FixOptions(
        target=fields.target, shapes=shapes, allow_io_changes=fields.allow_io_changes, on_accelerator=fields.verify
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
