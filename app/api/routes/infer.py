from fastapi import APIRouter, Request, Response

from litesplit.api.codec import schemas
from litesplit.api.codec.tensors import encode_output
from litesplit.api.http.bodies import off_loop_if_heavy
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import json_response
from litesplit.api.http.run_requests import documented_body, read_sent
from litesplit.api.routes.models import Reference
from litesplit.api.service import service_of, signature_of
from litesplit.workers.ipc.messages import Compare

router = APIRouter(tags=["inference"])


@router.post(
    "/infer",
    response_model=schemas.InferReply,
    openapi_extra=documented_body(schemas.InferRequest),
    summary="Run a model",
)
async def infer(request: Request) -> Response:
    service, sent = service_of(request), await read_sent(request, schemas.InferRequest)
    asked = sent.fields
    record = await service.runnable(asked.model_id)
    signature = signature_of(record, asked.signature)
    inputs = await sent.inputs(signature, service.config.limits)
    with CancelOnDisconnect(request):
        inferred = await service.infer(record, signature, inputs, asked, asked.top_k or 0)

    def reply() -> Response:
        outputs = {name: encode_output(name, array, asked.output_encoding) for name, array in inferred.outputs.items()}
        top = {"top": inferred.top} if asked.top_k else {}
        return json_response({**top, "outputs": outputs, "execution": inferred.execution})

    return await off_loop_if_heavy(sum(array.nbytes for array in inferred.outputs.values()), reply)


@router.post(
    "/models/{id}/compare",
    response_model=schemas.Comparison,
    openapi_extra=documented_body(schemas.CompareRequest),
    summary="Compare a plan with LiteRT's reference kernels, tensor by tensor",
)
async def compare(request: Request, reference: Reference) -> Response:
    service, sent = service_of(request), await read_sent(request, schemas.CompareRequest)
    asked, record = sent.fields, await service.runnable(reference)
    signature, choice = signature_of(record, asked.signature), asked.choice(service.config.target)
    inputs = await sent.inputs(signature, service.config.limits) if asked.inputs or sent.files else None
    precision = asked.precision or choice.default_precision
    job = Compare(record["id"], signature["key"], inputs, choice, precision, asked.tolerance, asked.seed)
    with CancelOnDisconnect(request):
        return json_response(await service.pool.compute(job, service.deadline(asked.timeout_ms)))
