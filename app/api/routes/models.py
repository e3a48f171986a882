import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from litesplit.api.codec import model_schemas, schemas
from litesplit.api.http.bodies import chunks
from litesplit.api.http.errors import json_response
from litesplit.api.http.forms import Form, is_multipart
from litesplit.api.http.request_state import service_of
from litesplit.api.service.uploads import temporary_file
from litesplit.errors import MalformedRequest

router = APIRouter(prefix="/models", tags=["models"])
Reference = Annotated[str, Path(alias="id", description="A model's id or name.", examples=["demo"])]
NoQuery = Annotated[schemas.Closed, Query(include_in_schema=False)]
_Uploaded = model_schemas.UploadedModel | model_schemas.Bundle
_MAX_NAME_BYTES = 1024
_FILE = {"type": "string", "format": "binary"}
_UPLOAD = {
    "required": True,
    "content": {
        "multipart/form-data": {"schema": {"type": "object", "required": ["file"], "properties": {"file": _FILE}}},
        "application/octet-stream": {"schema": _FILE},
    },
}


@asynccontextmanager
async def _uploaded(request: Request, name: str | None) -> AsyncIterator[tuple[IO[bytes], str | None]]:
    """The uploaded bytes in a temporary file, and the name that was asked for."""
    with temporary_file() as file:
        if is_multipart(request):
            name = await _read_form(Form(request, is_upload=True), file) or name
        else:
            await _write(chunks(request, is_upload=True), file)
        yield file, name


async def _write(content: AsyncIterator[bytes], file: IO[bytes]) -> None:
    async for chunk in content:
        await asyncio.to_thread(file.write, chunk)


async def _read_form(form: Form, file: IO[bytes]) -> str:
    """Write the form's file to `file`, and return the form's name, which may be empty."""
    name, has_file = "", False
    no_file = "The field 'file' must be a file, and the only one: with curl, write -F file=@model.tflite."
    async for part in form.parts():
        if part.name not in ("file", "name"):
            raise MalformedRequest(
                f"The field {part.name[:80]!r} is unknown: send the model as file, and perhaps a name."
            )
        if part.name == "name" and part.filename is None:
            name = await form.text(part, _MAX_NAME_BYTES)
        elif part.name == "file" and part.filename is not None and not has_file:
            await _write(form.content(), file)
            has_file = True
        else:
            raise MalformedRequest(no_file)
    if not has_file:
        raise MalformedRequest(no_file)
    return name


@router.post(
    "",
    status_code=201,
    response_model=_Uploaded,
    responses={200: {"model": _Uploaded, "description": "The same bytes were there already."}},
    openapi_extra={"requestBody": _UPLOAD},
    summary="Upload a model, or a bundle of them",
)
async def upload(request: Request, query: Annotated[model_schemas.UploadQuery, Query()]) -> Response:
    async with _uploaded(request, query.name) as (file, name):
        uploaded, is_new = await service_of(request).upload(file, name)
    return json_response(uploaded, 201 if is_new else 200)


@router.get("", response_model=model_schemas.ModelPage, summary="List the models")
async def listing(request: Request, query: Annotated[model_schemas.PageQuery, Query()]) -> Response:
    models, next_after = await service_of(request).catalog.list_page(query.limit, query.after)
    return json_response({"models": models, "next": next_after})


@router.get("/{id}", response_model=model_schemas.ModelReply, summary="Read a model's description")
async def read(request: Request, reference: Reference, _: NoQuery) -> Response:
    return json_response(await service_of(request).describe(reference))


@router.get("/{id}/content", response_class=Response, summary="Download a model's bytes, with an admin key")
async def content(request: Request, reference: Reference, _: NoQuery) -> Response:
    model_id, model = await service_of(request).catalog.content(reference)
    headers = {"Content-Disposition": f'attachment; filename="{model_id[:12]}.tflite"'}
    return Response(model, headers=headers, media_type="application/octet-stream")


@router.delete("/{id}", status_code=204, summary="Remove a model with its name")
async def delete(request: Request, reference: Reference, query: Annotated[model_schemas.DeleteQuery, Query()]) -> None:
    service = service_of(request)
    service.usage.forget({await service.catalog.delete(reference, query.force)})


@router.get("/{id}/partitions", response_model=schemas.ReportReply, summary="Split a model, and explain the split")
async def partitions(request: Request, reference: Reference, query: Annotated[schemas.PlanFields, Query()]) -> Response:
    return json_response(await service_of(request).explain(reference, query))


@router.get("/{id}/advice", response_model=schemas.AdviceReply, summary="What to change, ranked by what it would gain")
async def advice(request: Request, reference: Reference, query: Annotated[schemas.PlanFields, Query()]) -> Response:
    return json_response(await service_of(request).explain(reference, query, as_advice=True))
