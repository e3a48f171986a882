from fastapi import APIRouter, Request, Response

from litesplit.api.codec import schemas
from litesplit.api.http.errors import json_response
from litesplit.api.http.request_state import service_of

router = APIRouter(tags=["health"])


@router.get("/healthz", response_model=schemas.Health, summary="Whether the process lives")
async def live() -> Response:
    return json_response({"status": "ok"})


@router.get("/readyz", response_model=schemas.Health, summary="Whether a worker can take work")
async def ready(request: Request) -> Response:
    service_of(request).check_ready()
    return json_response({"status": "ok"})


@router.get("/workers", response_model=list[schemas.Worker], summary="The worker processes and their models")
async def workers(request: Request) -> Response:
    return json_response([status._asdict() for status in service_of(request).pool.workers])
