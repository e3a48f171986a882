from fastapi import APIRouter, Request, Response

from litesplit.api.codec import schemas
from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.tensors import encode_output
from litesplit.api.http.direct_route import DirectRoute
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import ERROR_RESPONSES, json_response
from litesplit.api.http.request_state import service_of
from litesplit.api.http.run_requests import documented_body, read_run_request
from litesplit.api.service import signature_of

router = APIRouter(tags=["inference"], responses=ERROR_RESPONSES, route_class=DirectRoute)


@router.post(
    "/infer",
    response_model=schemas.InferReply,
    openapi_extra=documented_body(schemas.InferRequest),
    summary="Run a model",
)
async def infer(request: Request) -> Response:
    service, parsed = service_of(request), await read_run_request(request, schemas.InferRequest)
    fields = parsed.fields
    record = await service.runnable(fields.model_id)
    signature = signature_of(record, fields.signature)
    inputs = await parsed.inputs(signature, service.config.limits)
    with CancelOnDisconnect(request):
        inferred = await service.infer(record, signature, inputs, fields, fields.top_k or 0)

    def reply() -> Response:
        outputs = {name: encode_output(name, array, fields.output_encoding) for name, array in inferred.outputs.items()}
        top = {"top": inferred.top} if fields.top_k else {}
        return json_response({**top, "outputs": outputs, "execution": inferred.execution})

    return await in_thread_if_large(sum(array.nbytes for array in inferred.outputs.values()), reply)
