"""The routes that run a model: infer, predict, compare, verify and fix."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from litesplit.api.codec.offload import LARGE_BYTES, in_thread
from litesplit.api.codec.replies import deferred_output, encoded_size, json_pieces, slices
from litesplit.api.codec.schemas import inference as schemas
from litesplit.api.codec.tensors import encode_output
from litesplit.api.http.errors import ERROR_RESPONSES
from litesplit.api.http.openapi import request_body
from litesplit.api.http.replying import CancelOnDisconnect, DirectRoute, StreamedResponse, json_response
from litesplit.api.http.requests.forms import FormField
from litesplit.api.http.requests.inference import PREDICT_FORM, R, read_predict_request, read_run_request, run_form
from litesplit.api.http.requests.state import allowance_of, delivery_of, service_of
from litesplit.api.routes.models import Reference
from litesplit.api.service import inference, predicting
from litesplit.engine.tflite.dtypes import Array

direct_router = APIRouter(responses=ERROR_RESPONSES, route_class=DirectRoute)
router = APIRouter(prefix="/models/{id}")
_REFERENCE = {
    "name": "id",
    "in": "path",
    "required": True,
    "description": "A model's id or name.",
    "schema": {"type": "string", "examples": ["demo"]},
}
_OutputEncoder = Callable[[str, Array, str], Any]
_JSON = {"content-type": "application/json"}


def _json_or_form(schema: type[BaseModel]) -> dict[str, Any]:
    # Shown as one file, since /docs fills in a list of them with a word if none is chosen.
    return request_body(schema, replace(run_form(schema), files={"file": FormField()}))


@direct_router.post(
    "/infer",
    tags=["inference"],
    response_model=schemas.InferReply,
    openapi_extra=_json_or_form(schemas.InferRequest),
    summary="Run a model",
)
async def infer(request: Request) -> Response:
    service = service_of(request)
    delivery = delivery_of(request)
    parsed = await read_run_request(request, schemas.InferRequest)
    fields = parsed.fields
    record = await service.model_for(fields.model_id, fields, delivery.caller)
    signature = inference.signature_of(record, fields.signature)
    inputs = await parsed.inputs(service, record, signature)
    with CancelOnDisconnect(request):
        answer = await inference.infer(
            service,
            fields.model_id,
            record,
            signature,
            inputs,
            fields,
            delivery,
            fields.top_k or 0,
            allowance_of(request),
        )

    def reply(encode: _OutputEncoder) -> dict[str, Any]:
        outputs = {name: encode(name, array, fields.output_encoding) for name, array in answer.outputs.items()}
        top = {"top": answer.top} if fields.top_k else {}
        return {"model_id": answer.model_id, **top, "outputs": outputs, "execution": answer.execution}

    if (size := encoded_size(answer.outputs.values())) <= LARGE_BYTES:
        return json_response(reply(encode_output))
    pieces = json_pieces(await in_thread(lambda: reply(deferred_output)))
    return StreamedResponse(pieces, size, _JSON)


@direct_router.post(
    "/models/{id}/predict",
    tags=["predictions"],
    name="predictions",
    response_model=schemas.PredictReply,
    openapi_extra={"parameters": [_REFERENCE]} | request_body(form=PREDICT_FORM),
    summary="Get labels, boxes, masks, landmarks or embeddings for files or texts",
)
async def predict(request: Request) -> Response:
    parsed = await read_predict_request(request)
    with CancelOnDisconnect(request):
        pieces = await predicting.predict(
            service_of(request), request.path_params["id"], parsed, allowance_of(request), delivery_of(request)
        )
    if (size := sum(map(len, pieces))) <= LARGE_BYTES:
        return json_response(b"".join(pieces))
    return StreamedResponse(slices(pieces), size, _JSON)


@router.post(
    "/compare",
    tags=["inference"],
    response_model=schemas.ComparisonReply,
    openapi_extra=_json_or_form(schemas.CompareRequest),
    summary="Compare a plan with LiteRT's reference kernels, tensor by tensor",
)
async def compare(request: Request, reference: Reference) -> Response:
    return await _report(
        request, reference, schemas.CompareRequest, partial(inference.compare, allowance=allowance_of(request))
    )


@router.post(
    "/verify",
    tags=["inference"],
    response_model=schemas.VerificationReply | schemas.BundleVerification,
    openapi_extra=_json_or_form(schemas.VerifyRequest),
    summary="Run a model on LiteRT's real GPU accelerator, and compare it with the CPU",
)
async def verify(request: Request, reference: Reference) -> Response:
    # A model that cannot run here is still put to the accelerator, whose refusal is the answer.
    return await _report(request, reference, schemas.VerifyRequest, inference.verify, must_run=False)


@router.post(
    "/fix",
    tags=["models"],
    response_model=schemas.FixReply,
    openapi_extra=_json_or_form(schemas.FixRequest),
    summary="Rewrite a model so that a phone's GPU takes all of it, and store the result",
)
async def fix(request: Request, reference: Reference) -> Response:
    return await _report(request, reference, schemas.FixRequest, inference.fix)


async def _report(
    request: Request, reference: str, schema: type[R], operation: Callable[..., Awaitable[bytes]], must_run: bool = True
) -> Response:
    """Answer with the report of an operation on a model, for which inputs are optional."""
    service = service_of(request)
    parsed = await read_run_request(request, schema)
    record = await (service.runnable(reference) if must_run else service.catalog.record(reference))
    inputs = None
    if parsed.fields.inputs or parsed.files:
        inputs = await parsed.inputs(service, record, inference.signature_of(record, parsed.fields.signature))
    with CancelOnDisconnect(request):
        return json_response(await operation(service, record, inputs, parsed.fields))
