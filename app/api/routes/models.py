import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from starlette.datastructures import UploadFile

from litesplit.api.codec import schemas
from litesplit.api.http.bodies import TEMPORARY, chunks, is_multipart, read_form
from litesplit.api.http.errors import json_response
from litesplit.api.service import service_of
from litesplit.api.uploads import add_file
from litesplit.engine.requests import TargetName
from litesplit.errors import MalformedRequest
from litesplit.store.objects import reported
from litesplit.workers.ipc.messages import Report, Tune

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
    """The bytes in a temporary file that has no name, so that no crash leaves it behind."""
    if not is_multipart(request):
        with reported(TEMPORARY), tempfile.TemporaryFile() as file:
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
        shown, is_new = await add_file(service_of(request).catalog, file, name)
    return json_response(shown, 201 if is_new else 200)


@router.get("", response_model=schemas.ModelPage, summary="List the models")
async def listing(request: Request, query: Annotated[schemas.PageQuery, Query()]) -> Response:
    models, following = await service_of(request).catalog.page(query.limit, query.after)
    return json_response({"models": models, "next": following})


@router.get("/{id}", response_model=schemas.Model, summary="Read a model's description")
async def read(request: Request, reference: Reference, _: NoQuery) -> Response:
    catalog = service_of(request).catalog
    return json_response((await catalog.shown(await catalog.record(reference)))[0])


@router.delete("/{id}", status_code=204, summary="Remove a model with all its names")
async def delete(request: Request, reference: Reference, _: NoQuery) -> None:
    await service_of(request).catalog.delete(reference)


async def _explained(request: Request, reference: str, query: schemas.PlanFields, as_advice: bool) -> Response:
    service = service_of(request)
    record, choice = await service.catalog.record(reference), query.choice(service.config.target)
    timings = []
    if choice.target == TargetName.AUTO and record["runnable"] and not record.get("quarantine"):
        timings = await service.pool.compute(Tune(record["id"], choice), service.deadline())
    return json_response(
        await service.pool.inspect(Report(record["id"], choice, as_advice, timings), service.deadline())
    )


@router.get("/{id}/partitions", response_model=schemas.Report, summary="Split a model, and explain the split")
async def partitions(request: Request, reference: Reference, query: Annotated[schemas.PlanFields, Query()]) -> Response:
    return await _explained(request, reference, query, as_advice=False)


@router.get("/{id}/advice", response_model=schemas.Advice, summary="What to change, ranked by what it would gain")
async def advice(request: Request, reference: Reference, query: Annotated[schemas.PlanFields, Query()]) -> Response:
    return await _explained(request, reference, query, as_advice=True)
