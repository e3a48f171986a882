from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from litesplit.api.codec import schemas
from litesplit.api.codec.offload import LARGE_BYTES, in_thread
from litesplit.api.codec.replies import deferred_output, encoded_size, json_pieces
from litesplit.api.codec.tensors import encode_output
from litesplit.api.http.direct_route import DirectRoute
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import ERROR_RESPONSES, json_response
from litesplit.api.http.request_state import delivery_of, service_of
from litesplit.api.http.run_requests import documented_body, read_run_request
from litesplit.api.http.streaming import StreamedResponse
from litesplit.api.service.core import signature_of
from litesplit.engine.tflite.dtypes import Array

router = APIRouter(tags=["inference"], responses=ERROR_RESPONSES, route_class=DirectRoute)


@router.post(
    "/infer",
    response_model=schemas.InferReply,
    openapi_extra=documented_body(schemas.InferRequest),
    summary="Run a model",
)
async def infer(request: Request) -> Response:
    service, parsed = service_of(request), await read_run_request(request, schemas.InferRequest)
    fields, delivery = parsed.fields, delivery_of(request)
    record = await service.model_for(fields.model_id, fields, delivery.caller)
    signature = signature_of(record, fields.signature)
    inputs = await parsed.inputs(signature, service.config.limits)
    with CancelOnDisconnect(request):
        inferred = await service.infer(fields.model_id, record, signature, inputs, fields, delivery, fields.top_k or 0)

    def reply(encode: Callable[[str, Array, str], Any]) -> dict[str, Any]:
        outputs = {name: encode(name, array, fields.output_encoding) for name, array in inferred.outputs.items()}
        top = {"top": inferred.top} if fields.top_k else {}
        return {"model_id": inferred.model_id, **top, "outputs": outputs, "execution": inferred.execution}

    if (size := encoded_size(inferred.outputs.values())) <= LARGE_BYTES:
        return json_response(reply(encode_output))
    pieces = json_pieces(await in_thread(lambda: reply(deferred_output)))
    return StreamedResponse(request, pieces, size, {"content-type": "application/json"})
