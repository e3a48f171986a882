from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Path, Query, Request, Response

from litesplit.api.codec import name_schemas as schemas
from litesplit.api.codec.parsing import read_json, validated
from litesplit.api.http.bodies import read_body
from litesplit.api.http.errors import json_response
from litesplit.api.http.request_state import service_of
from litesplit.api.routes.models import NoQuery

router = APIRouter(prefix="/names", tags=["names"])
Name = Annotated[str, Path(examples=["demo-live"])]
R = TypeVar("R", bound=schemas.RollbackRequest)


def _documented(schema: type[R], is_required: bool) -> dict[str, Any]:
    content = {"application/json": {"schema": schema.model_json_schema()}}
    return {"requestBody": {"required": is_required, "content": content}}


async def _body(request: Request, schema: type[R]) -> R:
    """The body as JSON whatever its content type, since `curl -d` calls it a form."""
    return validated(schema, await read_json(await read_body(request) or b"{}", service_of(request).config.limits))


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
    openapi_extra=_documented(schemas.MoveRequest, is_required=True),
    summary="Check and warm a model, then move the name to it",
)
async def move_name(request: Request, name: Name, _: NoQuery) -> Response:
    return json_response(await service_of(request).rollouts.move(name, await _body(request, schemas.MoveRequest)))


@router.post(
    "/{name}/rollback",
    response_model=schemas.MovedName,
    openapi_extra=_documented(schemas.RollbackRequest, is_required=False),
    summary="Move the name one step back in its history",
)
async def roll_back(request: Request, name: Name, _: NoQuery) -> Response:
    fields = await _body(request, schemas.RollbackRequest)
    return json_response(await service_of(request).rollouts.roll_back(name, fields))


@router.delete("/{name}", status_code=204, summary="Remove a name, and keep its model")
async def remove_name(request: Request, name: Name, _: NoQuery) -> None:
    await service_of(request).rollouts.remove(name)
