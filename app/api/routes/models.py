"""The routes of /models and /names: uploading, reading, explaining, naming and removing models, and their settings."""

import asyncio
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.parsing import parse_whole
from litesplit.api.codec.schemas import models as schemas
from litesplit.api.codec.schemas.common import Closed, PlanFields
from litesplit.api.codec.schemas.settings import SettingsBody, parse_settings
from litesplit.api.http.openapi import request_body
from litesplit.api.http.replying import json_response
from litesplit.api.http.requests.bodies import chunks, read_body, read_fields
from litesplit.api.http.requests.forms import FormField, FormLayout, is_multipart, read_form
from litesplit.api.http.requests.state import service_of
from litesplit.api.service.unpacking import temporary_file
from litesplit.config import MIB, Limits
from litesplit.engine.tasks.setting_files import SETTING_FILES, read_setting_files
from litesplit.engine.tasks.settings import NO_SETTINGS, Settings
from litesplit.engine.tflite.archives import is_model
from litesplit.errors import MalformedRequest, TooLarge

router = APIRouter(prefix="/models", tags=["models"])
Reference = Annotated[str, Path(alias="id", description="A model's id or name.", examples=["demo"])]
NoQuery = Annotated[Closed, Query(include_in_schema=False)]
_Uploaded = schemas.UploadedBundle | schemas.UploadedModel
_UPLOAD_FORM = FormLayout(values=schemas.UploadQuery.model_fields, files={"file": FormField()})
_MAX_SETTINGS_BYTES = 4 * MIB
_SETTINGS = FormField(max_bytes=_MAX_SETTINGS_BYTES)
_SETTINGS_FORM = FormLayout(texts={"settings": _SETTINGS}, files=dict.fromkeys(("settings", *SETTING_FILES), _SETTINGS))
names_router = APIRouter(prefix="/names", tags=["names"])
Name = Annotated[str, Path(examples=["demo-live"])]


@router.post(
    "",
    status_code=201,
    response_model=_Uploaded,
    responses={200: {"model": _Uploaded, "description": "The same bytes were there already."}},
    # /docs shows the name once, in the query.
    openapi_extra=request_body(form=replace(_UPLOAD_FORM, values={}), takes_bytes=True),
    summary="Upload a model, or a bundle of them",
)
async def upload(request: Request, query: Annotated[schemas.UploadQuery, Query()]) -> Response:
    name = query.name
    with temporary_file() as file:
        if is_multipart(request):
            form = await read_form(request, _UPLOAD_FORM, upload=file)
            if not form.parts:
                raise MalformedRequest("The form has no file: send the model, as with curl -F file=@model.tflite.")
            name = form.values.get("name", name)
        else:
            async for chunk in chunks(request, is_upload=True):
                await asyncio.to_thread(file.write, chunk)
        uploaded, is_new = await service_of(request).upload(file, name)
    return json_response(uploaded, 201 if is_new else 200)


@router.get("", response_model=schemas.ModelPage, summary="List the models")
async def listing(request: Request, query: Annotated[schemas.PageQuery, Query()]) -> Response:
    models, next_after = await service_of(request).catalog.list_page(query.limit, query.after)
    return json_response({"models": models, "next": next_after})


@router.get("/{id}", response_model=schemas.ModelReply, summary="Read a model's description")
async def read(request: Request, reference: Reference, _: NoQuery) -> Response:
    return json_response(await service_of(request).describe(reference))


@router.get("/{id}/content", response_class=Response, summary="Download a model's bytes, with an admin key")
async def content(request: Request, reference: Reference, _: NoQuery) -> Response:
    model_id, model = await service_of(request).catalog.content(reference)
    suffix = "tflite" if is_model(model) else "task"
    headers = {"Content-Disposition": f'attachment; filename="{model_id[:12]}.{suffix}"'}
    return Response(model, headers=headers, media_type="application/octet-stream")


@router.delete("/{id}", status_code=204, summary="Remove a model with its name")
async def delete(request: Request, reference: Reference, query: Annotated[schemas.DeleteQuery, Query()]) -> None:
    service = service_of(request)
    service.usage.forget({await service.catalog.delete(reference, query.force)})


@router.get(
    "/{id}/partitions",
    response_model=schemas.ReportReply | schemas.BundleReport,
    summary="Split a model, and explain the split",
)
async def partitions(request: Request, reference: Reference, query: Annotated[PlanFields, Query()]) -> Response:
    return json_response(await service_of(request).explain(reference, query))


@router.get(
    "/{id}/advice",
    response_model=schemas.AdviceReply | schemas.BundleAdvice,
    summary="What to change, ranked by what it would gain",
)
async def advice(request: Request, reference: Reference, query: Annotated[PlanFields, Query()]) -> Response:
    return json_response(await service_of(request).explain(reference, query, as_advice=True))


@router.get("/{id}/settings", response_model=SettingsBody, summary="Read the settings that are kept with a model")
async def read_settings(request: Request, reference: Reference, _: NoQuery) -> Response:
    catalog = service_of(request).catalog
    return json_response((await catalog.settings((await catalog.record(reference))["id"])).given())


@router.put(
    "/{id}/settings",
    response_model=SettingsBody,
    openapi_extra=request_body(SettingsBody),
    summary="Keep settings with a model, in place of all its earlier ones",
)
async def put_settings(request: Request, reference: Reference, _: NoQuery) -> Response:
    if is_multipart(request):
        form = await read_form(request, _SETTINGS_FORM)
        body = form.content("settings")
        files = {part.name: part.content for part in form.parts if part.name in SETTING_FILES}
    else:
        body = await read_body(request)
        files = {}
    if (size := len(body or b"") + sum(map(len, files.values()))) > _MAX_SETTINGS_BYTES:
        raise TooLarge(
            f"The settings take more than {_MAX_SETTINGS_BYTES:,} bytes: shorten the labels or the vocabulary."
        )
    service = service_of(request)
    settings = await in_thread_if_large(16 * size, lambda: _settings_in(body, files, service.config.limits))
    await service.save_settings(reference, settings)
    return json_response(settings.given())


def _settings_in(body: bytes | None, files: dict[str, bytes], limits: Limits) -> Settings:
    settings = NO_SETTINGS if body is None else parse_settings(parse_whole(body, limits))
    return replace(settings, **read_setting_files(files))


@names_router.get("", response_model=schemas.NamePage, summary="List the names")
async def list_names(request: Request, query: Annotated[schemas.NamePageQuery, Query()]) -> Response:
    names, next_after = await service_of(request).catalog.names_page(query.limit, query.after)
    return json_response({"names": names, "next": next_after})


@names_router.get("/{name}", response_model=schemas.NameWithHistory, summary="Read a name's model and its history")
async def read_name(request: Request, name: Name, _: NoQuery) -> Response:
    return json_response(await service_of(request).rollouts.read(name))


@names_router.put(
    "/{name}",
    response_model=schemas.MovedName,
    openapi_extra=request_body(schemas.MoveRequest),
    summary="Check and warm a model, then move the name to it",
)
async def move_name(request: Request, name: Name, _: NoQuery) -> Response:
    return json_response(await service_of(request).rollouts.move(name, await read_fields(request, schemas.MoveRequest)))


@names_router.post(
    "/{name}/rollback",
    response_model=schemas.MovedName,
    openapi_extra=request_body(schemas.RollbackRequest, required=False),
    summary="Move the name one step back in its history",
)
async def roll_back(request: Request, name: Name, _: NoQuery) -> Response:
    fields = await read_fields(request, schemas.RollbackRequest)
    return json_response(await service_of(request).rollouts.roll_back(name, fields))


@names_router.delete("/{name}", status_code=204, summary="Remove a name, and keep its model")
async def remove_name(request: Request, name: Name, _: NoQuery) -> None:
    await service_of(request).rollouts.remove(name)
