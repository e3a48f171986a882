import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from starlette.datastructures import UploadFile

from litesplit.api.codec import schemas
from litesplit.api.http.bodies import chunks, is_multipart, read_form
from litesplit.api.http.errors import json_response
from litesplit.api.http.request_state import service_of
from litesplit.api.uploads import temporary_file
from litesplit.errors import MalformedRequest

router = APIRouter(prefix="/models", tags=["models"])
Reference = Annotated[str, Path(alias="id", description="A model's id or name.", examples=["demo"])]
NoQuery = Annotated[schemas.Closed, Query(include_in_schema=False)]
_FILE = {"type": "string", "format": "binary"}
_UPLOAD = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["file"],
                "properties": {"file": _FILE, "name": {"type": "string"}},
            }
        },
        "application/octet-stream": {"schema": _FILE},
    },
}


@asynccontextmanager
async def _uploaded(request: Request, name: str | None) -> AsyncIterator[tuple[IO[bytes], str | None]]:
    """The uploaded bytes in a temporary file, and the name that was asked for."""
    if not is_multipart(request):
        with temporary_file() as file:
            async for chunk in chunks(request, is_upload=True):
                await asyncio.to_thread(file.write, chunk)
            yield file, name
        return
    async with read_form(request, is_upload=True) as form:
        part, given = form.get("file"), form.get("name") or name
        if unknown := sorted(form.keys() - {"file", "name"}):
            raise MalformedRequest(
                f"The field {unknown[0][:80]!r} is unknown: send the model as file, and perhaps a name."
            )
        if not isinstance(part, UploadFile) or isinstance(given, UploadFile):
            raise MalformedRequest("The field 'file' must be a file: with curl, write -F file=@model.tflite.")
        yield part.file, given


@router.post(
    "",
    status_code=201,
    response_model=schemas.Model | schemas.Bundle,
    responses={200: {"model": schemas.Model | schemas.Bundle, "description": "The same bytes were there already."}},
    openapi_extra={"requestBody": _UPLOAD},
    summary="Upload a model, or a bundle of them",
)
async def upload(request: Request, query: Annotated[schemas.UploadQuery, Query()]) -> Response:
    async with _uploaded(request, query.name) as (file, name):
        uploaded, is_new = await service_of(request).upload(file, name)
    return json_response(uploaded, 201 if is_new else 200)


@router.get("", response_model=schemas.ModelPage, summary="List the models")
async def listing(request: Request, query: Annotated[schemas.PageQuery, Query()]) -> Response:
    models, next_after = await service_of(request).catalog.list_page(query.limit, query.after)
    return json_response({"models": models, "next": next_after})


@router.get("/{id}", response_model=schemas.Model, summary="Read a model's description")
async def read(request: Request, reference: Reference, _: NoQuery) -> Response:
    return json_response(await service_of(request).describe(reference))


@router.delete("/{id}", status_code=204, summary="Remove a model with all its names")
async def delete(request: Request, reference: Reference, _: NoQuery) -> None:
    await service_of(request).catalog.delete(reference)


@router.get("/{id}/partitions", response_model=schemas.Report, summary="Split a model, and explain the split")
async def partitions(request: Request, reference: Reference, query: Annotated[schemas.PlanFields, Query()]) -> Response:
    return json_response(await service_of(request).explain(reference, query))


@router.get("/{id}/advice", response_model=schemas.Advice, summary="What to change, ranked by what it would gain")
async def advice(request: Request, reference: Reference, query: Annotated[schemas.PlanFields, Query()]) -> Response:
    return json_response(await service_of(request).explain(reference, query, as_advice=True))
