"""The requests that run a model: for its raw outputs, as JSON or as a form with files, and for predictions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np
from fastapi import Request
from pydantic import BaseModel

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.parsing import read_json, validated
from litesplit.api.codec.schemas.inference import CompareRequest, FixRequest, InferRequest, PredictFields, VerifyRequest
from litesplit.api.codec.schemas.settings import SettingsBody, parse_settings
from litesplit.api.codec.tensors import check_shape_early, decode_input
from litesplit.api.http.requests.bodies import read_body
from litesplit.api.http.requests.forms import Form, FormField, FormLayout, is_multipart, read_form
from litesplit.api.http.requests.state import service_of
from litesplit.api.service.inference import Signature, input_types
from litesplit.api.service.predictions import PredictRequest
from litesplit.api.service.service import Service
from litesplit.config import MIB
from litesplit.engine.media.formats import File
from litesplit.engine.tasks.setting_files import SETTING_FILES, read_setting_files
from litesplit.engine.tasks.settings import INPUT_SETTINGS, NO_SETTINGS, Files, Settings
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import MalformedRequest
from litesplit.store.models import Record
from litesplit.workers.ipc.messages import PredictInput

R = TypeVar("R", InferRequest, CompareRequest, VerifyRequest, FixRequest)
_LISTS = {
    "labels": FormField(description="One label a line, each after its index, or CSV or JSON.", max_bytes=16 * MIB),
    "vocabulary": FormField(description="One token a line, each before its number, or JSON.", max_bytes=16 * MIB),
}
_TEXTS = FormField(repeats=True)
PREDICT_FORM = FormLayout(
    description="Send one or more `file` or `text` parts. A further input of the model is a file under its name.",
    values=SettingsBody.model_fields | PredictFields.model_fields,
    texts={"text": _TEXTS, **_LISTS},
    files={
        "file": FormField(description="Pictures, videos, recordings, texts or arrays.", repeats=True),
        "text": _TEXTS,
        **_LISTS,
    },
    other_files=FormField(),
)
_NO_INPUT = "send a form with one or more file or text parts, as with curl -F file=@photo.jpg"


@cache
def run_form(schema: type[BaseModel]) -> FormLayout:
    """The form that stands for a JSON request of this schema."""
    files = FormField(repeats=True)
    return FormLayout(
        description="The JSON request's fields, the settings for files, and a file for each input, under its name.",
        values=schema.model_fields | {name: SettingsBody.model_fields[name] for name in INPUT_SETTINGS},
        texts={"inputs": FormField(description="Other inputs, as JSON.")},
        files={"file": files},
        other_files=files,
    )


def _take_settings(form: Form, names: Iterable[str], **others: Any) -> Settings:
    """The settings of these names, which are removed from the form's values."""
    given = {name: form.values.pop(name) for name in names if name in form.values}
    given |= others
    return parse_settings(given, from_text=True) if given else NO_SETTINGS


def _check_no_query(request: Request) -> None:
    if request.scope["query_string"]:
        raise MalformedRequest("This route takes no query: put its fields in the body.")


@dataclass(slots=True, kw_only=True)
class RunRequest(Generic[R]):
    """A parsed request whose inputs are not yet decoded, since that needs the model's types."""

    fields: R
    json_bytes: int
    files: Mapping[str, list[File]] = field(default_factory=dict)
    settings: Settings = NO_SETTINGS

    async def inputs(self, service: Service, record: Record, signature: Signature) -> dict[str, Array | Files]:
        given: dict[str, Any] = self.fields.inputs
        limits = service.config.limits
        files: dict[str, Files] = {}
        if self.files:
            saved = await service.catalog.cached_settings(record["id"])
            files = {name: Files(each, self.settings, saved) for name, each in self._files_by_input(signature).items()}
        types = input_types(signature, [*given, *files])

        def decode() -> dict[str, Array | Files]:
            for tensor in signature["inputs"]:
                check_shape_early(given.get(tensor["name"]), tensor, limits)
            return {name: decode_input(name, given.pop(name), types[name], limits) for name in list(given)} | files

        return await in_thread_if_large(self.json_bytes, decode)

    def _files_by_input(self, signature: Signature) -> Mapping[str, list[File]]:
        """The files, whose field's name does not matter for an only input, or for an .npz, which names its arrays."""
        every = [file for named in self.files.values() for file in named]
        missing = [tensor["name"] for tensor in signature["inputs"] if tensor["name"] not in self.fields.inputs]
        is_for_only_input = len(signature["inputs"]) == 1 and not self.fields.inputs
        if is_for_only_input or (missing and len(self.files) == 1 and all(file.read(2) == b"PK" for file in every)):
            return dict.fromkeys(missing, every)
        return self.files


async def read_run_request(request: Request, schema: type[R]) -> RunRequest[R]:
    _check_no_query(request)
    limits = service_of(request).config.limits
    if not is_multipart(request):
        body = await read_body(request)
        content = await read_json(body or b"{}", limits, schema.model_fields)
        return RunRequest(fields=validated(schema, content), json_bytes=len(body))
    form = await read_form(request, run_form(schema))
    files = defaultdict(list)
    inputs = b"{}"
    for name, filename, content in form.parts:
        if filename is None:
            inputs = content
        else:
            files[name].append(File(filename or name, content))
    settings = _take_settings(form, INPUT_SETTINGS)
    if not files and (unused := list(settings.given())):
        raise MalformedRequest(f"The settings {unused} apply to files, and the form has none: leave them out.")
    fields = validated(schema, {**form.values, "inputs": await read_json(inputs, limits)}, from_text=True)
    return RunRequest(fields=fields, json_bytes=len(inputs), files=files, settings=settings)


async def read_predict_request(request: Request) -> PredictRequest:
    _check_no_query(request)
    if not is_multipart(request):
        raise MalformedRequest(f"The body is no multipart form: {_NO_INPUT}.")
    form = await read_form(request, PREDICT_FORM)
    inputs: list[PredictInput] = []
    others: dict[str, Array] = {}
    for part in form.parts:
        if part.name == "text" and part.filename is None:
            inputs.append(part.text())
        elif part.name in ("file", "text"):
            inputs.append((part.filename or part.name, np.frombuffer(part.content, np.uint8)))
        elif part.name not in SETTING_FILES:
            others[part.name] = np.frombuffer(part.content, np.uint8)
    if not inputs:
        found = f"has a file under {next(iter(others))[:80]!r}, and" if others else "has"
        raise MalformedRequest(f"The form {found} nothing to predict on: {_NO_INPUT}.")
    listed = {}
    if files := {part.name: part.content for part in form.parts if part.name in SETTING_FILES}:
        listed = await in_thread_if_large(16 * sum(map(len, files.values())), lambda: read_setting_files(files))
    settings = _take_settings(form, SettingsBody.model_fields, **listed)
    fields = validated(PredictFields, form.values, from_text=True)
    return PredictRequest(fields=fields, settings=settings, inputs=inputs, other_inputs=others)
