from codecs import BOM_UTF8
from dataclasses import replace

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json

from litesplit.api.codec.offload import LARGE_BYTES, in_thread_if_large
from litesplit.api.codec.parsing import validated
from litesplit.api.codec.predict_schemas import PredictReply, SettingsBody
from litesplit.api.http.bodies import read_body
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import json_response
from litesplit.api.http.forms import Form, is_multipart
from litesplit.api.http.predict_requests import documented_form, read_predict_request
from litesplit.api.http.request_state import service_of
from litesplit.api.http.streaming import StreamedResponse
from litesplit.api.routes.models import NoQuery, Reference
from litesplit.api.service.predicting import predict, save_settings
from litesplit.engine.media.text import read_labels
from litesplit.engine.tasks.settings import Settings
from litesplit.errors import MalformedRequest, TooLarge

router = APIRouter(prefix="/models/{id}", tags=["predictions"])
_MAX_SETTINGS_BYTES = 4 << 20
# The name of each, and whether it is a file.
_FORM_PARTS = {("settings", False), ("settings", True), ("labels", True)}
_SETTINGS_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/SettingsBody"}}},
}


@router.post(
    "/predict",
    response_model=PredictReply,
    openapi_extra=documented_form(),
    summary="Get labels, boxes, masks, keypoints or embeddings for files or texts",
)
async def predictions(request: Request, reference: Reference) -> Response:
    service, parsed = service_of(request), await read_predict_request(request)
    with CancelOnDisconnect(request):
        reply = await predict(service, reference, parsed.fields, parsed.inputs, parsed.other_inputs)
    if reply.size <= LARGE_BYTES:
        return json_response(reply.tobytes())
    pieces = (reply[start : start + LARGE_BYTES].tobytes() for start in range(0, reply.size, LARGE_BYTES))
    return StreamedResponse(request, pieces, reply.size, {"content-type": "application/json"})


@router.get("/settings", response_model=SettingsBody, summary="Read the settings that are kept with a model")
async def read_settings(request: Request, reference: Reference, _: NoQuery) -> Response:
    catalog = service_of(request).catalog
    return json_response((await catalog.settings((await catalog.record(reference))["id"])).given())


@router.put(
    "/settings",
    response_model=SettingsBody,
    openapi_extra={"requestBody": _SETTINGS_BODY},
    summary="Keep settings with a model, in place of all its earlier ones",
)
async def put_settings(request: Request, reference: Reference, _: NoQuery) -> Response:
    body, labels = await _form_parts(request) if is_multipart(request) else (await read_body(request), None)
    settings = await in_thread_if_large(16 * len(body + (labels or b"")), lambda: _settings_in(body, labels))
    await save_settings(service_of(request), reference, settings)
    return json_response(settings.given())


async def _form_parts(request: Request) -> tuple[bytes, bytes | None]:
    """The JSON of a form's settings, and its file of labels."""
    form, parts = Form(request), dict[str, bytes]()
    async for part in form.parts():
        if part.name in parts or (part.name, part.filename is not None) not in _FORM_PARTS:
            raise MalformedRequest(
                f"The field {part.name[:80]!r} is unknown, repeated or no file: send JSON as settings, and a file as "
                "labels, as with curl -F labels=@labels.txt."
            )
        parts[part.name] = await form.whole()
    return parts.get("settings", b"{}"), parts.get("labels")


def _settings_in(body: bytes, labels: bytes | None) -> Settings:
    if len(body) + len(labels or b"") > _MAX_SETTINGS_BYTES:
        raise TooLarge(f"The settings take more than {_MAX_SETTINGS_BYTES:,} bytes: shorten the labels.")
    try:
        content = from_json(body.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise MalformedRequest(f"The body is not JSON in UTF-8: {error}.") from error
    settings = validated(SettingsBody, content).settings()
    return settings if labels is None else replace(settings, labels=read_labels(labels))
