from fastapi import APIRouter, Request, Response

from litesplit.api.codec import schemas
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import json_response
from litesplit.api.http.request_state import service_of
from litesplit.api.http.run_requests import documented_body, read_run_request
from litesplit.api.routes.models import Reference
from litesplit.api.service.core import signature_of

router = APIRouter(tags=["inference"])


@router.post(
    "/models/{id}/compare",
    response_model=schemas.ComparisonReply,
    openapi_extra=documented_body(schemas.CompareRequest),
    summary="Compare a plan with LiteRT's reference kernels, tensor by tensor",
)
async def compare(request: Request, reference: Reference) -> Response:
    service, parsed = service_of(request), await read_run_request(request, schemas.CompareRequest)
    fields, record = parsed.fields, await service.runnable(reference)
    signature = signature_of(record, fields.signature)
    inputs = await parsed.inputs(signature, service.config.limits) if fields.inputs or parsed.files else None
    with CancelOnDisconnect(request):
        return json_response(await service.compare(record, signature, inputs, fields))
