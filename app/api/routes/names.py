"""Reading, moving and removing names."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from litesplit.api.codec.schemas import models as schemas
from litesplit.api.http.errors import json_response
from litesplit.api.http.openapi import request_body
from litesplit.api.http.requests.bodies import read_fields
from litesplit.api.http.requests.state import service_of
from litesplit.api.routes.models import NoQuery

router = APIRouter(prefix="/names", tags=["names"])
Name = Annotated[str, Path(examples=["demo-live"])]


@router.get("", response_model=schemas.NamePage, summary="List the names")
async def list_names(request: Request, query: Annotated[schemas.NamePageQuery, Query()]) -> Response:
    names, next_after = await service_of(request).catalog.names_page(query.limit, query.after)
    return json_response({"names": names, "next": next_after})


@router.get("/{name}", response_model=schemas.NameWithHistory, summary="Read a name's model and its history")
async def read_name(request: Request, name: Name, _: NoQuery) -> Response:
    return json_response(await service_of(request).rollouts.read(name))


@router.put(
    "/{name}",
    response_model=schemas.MovedName,
    openapi_extra=request_body(schemas.MoveRequest),
    summary="Check and warm a model, then move the name to it",
)
async def move_name(request: Request, name: Name, _: NoQuery) -> Response:
    return json_response(await service_of(request).rollouts.move(name, await read_fields(request, schemas.MoveRequest)))


@router.post(
    "/{name}/rollback",
    response_model=schemas.MovedName,
    openapi_extra=request_body(schemas.RollbackRequest, required=False),
    summary="Move the name one step back in its history",
)
async def roll_back(request: Request, name: Name, _: NoQuery) -> Response:
    fields = await read_fields(request, schemas.RollbackRequest)
    return json_response(await service_of(request).rollouts.roll_back(name, fields))


@router.delete("/{name}", status_code=204, summary="Remove a name, and keep its model")
async def remove_name(request: Request, name: Name, _: NoQuery) -> None:
    await service_of(request).rollouts.remove(name)
