"""The operation of `/predict`: checking a request against its model, running it, and putting the reply together."""

from dataclasses import replace

import orjson

from litesplit.api.codec.replies import Buffer
from litesplit.api.service.inference import Allowance, Signature, check_runnable, execution_of, signature_of, step_of
from litesplit.api.service.landmarks import LandmarkRun
from litesplit.api.service.predictions import PredictRequest, PredictRun
from litesplit.api.service.service import Service
from litesplit.engine.tasks.settings import check_one_frame, check_only_pictures, nothing_to_track
from litesplit.errors import MalformedRequest
from litesplit.store.models import Record
from litesplit.workers.pool.link import Delivery


async def predict(
    service: Service, reference: str, request: PredictRequest, allowance: Allowance, delivery: Delivery
) -> list[Buffer]:
    """Run a model on files or texts, and return the reply's JSON in pieces. The front end settles `delivery`."""
    fields = request.fields
    record = await service.model_for(reference, fields, delivery.caller)
    step = step_of(reference, record, fields, delivery.caller)
    if fields.timestamp is not None and not step:
        raise MalformedRequest("A timestamp is that of a sequence's frame: add a sequence_id, or leave it out.")
    if is_bundle := bool(record.get("members")):
        check_only_pictures(fields.signature, request.other_inputs)
        signature: Signature = {"key": "", "inputs": []}
    elif step:
        raise nothing_to_track()
    else:
        signature = _checked_signature(record, request)
    if not _may_take_text(record, signature) and not all(isinstance(given, str) for given in request.inputs):
        # Beside files, an empty text is a field that was left blank, as /docs sends it.
        request = replace(request, inputs=[given for given in request.inputs if not isinstance(given, str) or given])
    saved = await service.catalog.cached_settings(record["id"])
    run_class = LandmarkRun if is_bundle else PredictRun
    run = run_class(service, record, signature["key"], request=request, saved=saved, allowance=allowance)
    with service.usage.counting(record["id"]) as counted:
        if step and isinstance(run, LandmarkRun):
            check_one_frame(len(request.inputs))
            await run.begin_step(step, delivery)
        results = await run.results()
        execution = execution_of(run.ran._replace(compute_ms=run.compute_ms), run.partitions)
        # Where no input could be read, the model did not run.
        if run.ran.batch_size:
            counted.succeed(run.model_id, execution, run.result_count)
    pieces: list[Buffer] = [run.summary[:-1], b',"results":[']
    for result in results:
        pieces += result.data, b","
    pieces[-1] = b'],"execution":%s}' % orjson.dumps(execution)
    return pieces


def _checked_signature(record: Record, request: PredictRequest) -> Signature:
    others = request.other_inputs
    check_runnable(signature := signature_of(record, request.fields.signature))
    names = [tensor["name"] for tensor in signature["inputs"]]
    if unknown := [name for name in others if name not in names or len(others) == len(names)]:
        raise MalformedRequest(
            f"The field {unknown[0][:80]!r} is unknown: send what to predict on as file"
            + (f", and each further input under its name among {names}." if len(names) > 1 else ".")
        )
    return signature


def _may_take_text(record: Record, signature: Signature) -> bool:
    if record["takes"] in (None, "array"):
        return any(tensor["dtype"] in ("string", "int32", "int64") for tensor in signature["inputs"])
    return bool(record["takes"] == "text")
