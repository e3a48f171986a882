from fastapi import APIRouter, Request, Response

from litesplit.api.codec import verify_schemas
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import json_response
from litesplit.api.http.request_state import service_of
from litesplit.api.http.run_requests import documented_body, read_run_request
from litesplit.api.routes.models import Reference
from litesplit.api.service import verifying
from litesplit.api.service.core import signature_of

router = APIRouter(tags=["models"])


@router.post(
    "/models/{id}/fix",
    response_model=verify_schemas.FixReply,
    openapi_extra=documented_body(verify_schemas.FixRequest),
    summary="Rewrite a model so that a phone's GPU takes all of it, and store the result",
)
async def fix(request: Request, reference: Reference) -> Response:
    service, parsed = service_of(request), await read_run_request(request, verify_schemas.FixRequest)
    fields, record, inputs = parsed.fields, await service.runnable(reference), None
    if fields.inputs or parsed.files:
        inputs = await parsed.inputs(signature_of(record, fields.signature), service.config.limits)
    with CancelOnDisconnect(request):
        return json_response(await verifying.fix(service, record, inputs, fields))
