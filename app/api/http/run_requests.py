"""A request that runs a model, as JSON or as a form with files."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fastapi import Request

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.parsing import read_json, validated
from litesplit.api.codec.schemas import CompareRequest, FileFields, InferRequest
from litesplit.api.codec.tensors import check_shape_early, decode_input
from litesplit.api.codec.verify_schemas import FixRequest, VerifyRequest
from litesplit.api.http.bodies import read_body
from litesplit.api.http.forms import Form, is_multipart
from litesplit.api.http.request_state import service_of
from litesplit.api.service.core import Signature, input_types
from litesplit.config import Limits
from litesplit.engine.media.formats import File
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import MalformedRequest, TooLarge

R = TypeVar("R", InferRequest, CompareRequest, VerifyRequest, FixRequest)
_MAX_FIELD_BYTES = 1 << 16
_ZERO_IS_UNSET = "mean", "std", "sample_rate", "hop"


def documented_body(schema: type[R]) -> dict[str, Any]:
    """The OpenAPI description of a body that its route reads by itself, for speed, unknown to FastAPI."""
    template = "#/components/schemas/{model}"
    fields = (
        schema.model_json_schema(ref_template=template)["properties"] | FileFields.model_json_schema()["properties"]
    )
    texts = {name: {"type": "string", "description": fields[name].get("description", "")} for name in fields}
    form = {
        "type": "object",
        "description": FileFields.__doc__,
        "properties": {"file": {"type": "string", "format": "binary"}, **texts},
    }
    content = {"application/json": {"schema": {"$ref": template.format(model=schema.__name__)}}}
    return {"requestBody": {"required": True, "content": content | {"multipart/form-data": {"schema": form}}}}


@dataclass(slots=True)
class RunRequest(Generic[R]):
    """A parsed request whose inputs are not yet decoded, since that needs the model's types."""

    fields: R
    files: dict[str, Files]
    json_bytes: int

    async def inputs(self, signature: Signature, limits: Limits) -> dict[str, Array | Files]:
        given: dict[str, Any] = self.fields.inputs
        files: dict[str, Files] = self.files
        if files and len(signature["inputs"]) == 1 and not given:
            every = [file for named in files.values() for file in named.files]
            files = {signature["inputs"][0]["name"]: next(iter(files.values()))._replace(files=every)}
        elif len(files) == 1:
            files = _with_archives_shared(files, [x["name"] for x in signature["inputs"] if x["name"] not in given])
        types = input_types(signature, [*given, *files])

        def decode() -> dict[str, Array | Files]:
            for tensor in signature["inputs"]:
                check_shape_early(given.get(tensor["name"]), tensor, limits)
            return {name: decode_input(name, given.pop(name), types[name], limits) for name in list(given)} | files

        return await in_thread_if_large(self.json_bytes, decode)


def _with_archives_shared(files: dict[str, Files], missing: list[str]) -> dict[str, Files]:
    """An .npz has an array for each input by name, so under any name it is for all those that are still missing."""
    (only,) = files.values()
    are_archives = all(file.read(2) == b"PK" for file in only.files)
    return dict.fromkeys(missing, only) if missing and are_archives else files


async def read_run_request(request: Request, schema: type[R]) -> RunRequest[R]:
    limits = service_of(request).config.limits
    if request.scope["query_string"]:
        raise MalformedRequest("This route takes no query: put its fields in the body.")
    if is_multipart(request):
        return await _read_parts(request, schema, limits)
    body = await read_body(request)
    return RunRequest(validated(schema, await read_json(body or b"{}", limits, schema.model_fields)), {}, len(body))


async def _read_parts(request: Request, schema: type[R], limits: Limits) -> RunRequest[R]:
    texts: dict[str, Any] = {}
    form, files, file_count, inputs = Form(request), defaultdict(list), 0, b""
    async for part in form.parts():
        name = part.name
        if part.filename is not None:
            if (file_count := file_count + 1) > limits.max_samples:
                raise TooLarge(f"The form has more files than {limits.named('max_samples')}: send fewer at once.")
            files[name].append(File(part.filename or name, await form.whole()))
        elif name in texts or (name == "inputs" and inputs):
            raise MalformedRequest(f"The field {name[:80]!r} is given twice: send it once.")
        elif name not in schema.model_fields and name not in FileFields.model_fields:
            # `/docs` sends its file field as an empty text when no file was chosen.
            if name == "file" and not await form.text(part, _MAX_FIELD_BYTES):
                continue
            raise MalformedRequest(
                f"The field {name[:80]!r} is unknown: check its spelling or, for a file with curl, put @ before "
                "the file's name."
            )
        # A browser sends the fields that were left blank too.
        elif name == "inputs":
            inputs = await form.whole()
            inputs = b"" if len(inputs) <= _MAX_FIELD_BYTES and inputs.isspace() else inputs
        elif text := (await form.text(part, _MAX_FIELD_BYTES)).strip():
            texts[name] = text
    scaling = {name: re.findall(r"[^\s,\[\]]+", texts.pop(name, "")) for name in ("mean", "std")}
    if bool(scaling["mean"]) != bool(scaling["std"]):
        raise MalformedRequest("Only one of mean and std is given: send both.")
    options = validated(
        FileFields, {name: texts.pop(name) for name in FileFields.model_fields if name in texts} | scaling
    )
    settings = Files(
        (), Settings(**{name: value or None if name in _ZERO_IS_UNSET else value for name, value in options})
    )
    if not files and (changed := options.model_dump(exclude_defaults=True)):
        raise MalformedRequest(f"The settings {list(changed)} apply to files, and the form has none: leave them out.")
    texts["inputs"] = await read_json(inputs or b"{}", limits)
    named = {name: settings._replace(files=listed) for name, listed in files.items()}
    return RunRequest(validated(schema, texts, from_text=True), named, len(inputs))
