"""A request that runs a model, as JSON or as a form with files."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fastapi import Request
from starlette.datastructures import UploadFile

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.parsing import parse_json, validated
from litesplit.api.codec.schemas import CompareRequest, FileFields, InferRequest
from litesplit.api.codec.tensors import decode_input
from litesplit.api.http.bodies import is_multipart, read_body, read_form
from litesplit.api.http.request_state import service_of
from litesplit.api.service import Signature, input_types
from litesplit.config import Limits
from litesplit.engine.dtypes import Array
from litesplit.engine.requests import File, Files
from litesplit.errors import MalformedRequest

R = TypeVar("R", InferRequest, CompareRequest)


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
        types = input_types(signature, [*given, *files])

        def decode() -> dict[str, Array | Files]:
            return {name: decode_input(name, given.pop(name), types[name], limits) for name in list(given)} | files

        return await in_thread_if_large(self.json_bytes, decode)


async def read_run_request(request: Request, schema: type[R]) -> RunRequest[R]:
    limits = service_of(request).config.limits
    if request.scope["query_string"]:
        raise MalformedRequest("This route takes no query: put its fields in the body.")
    if is_multipart(request):
        return await _read_parts(request, schema, limits)
    body = await read_body(request)
    return RunRequest(
        await in_thread_if_large(len(body), lambda: validated(schema, parse_json(body or b"{}", limits))), {}, len(body)
    )


async def _read_parts(request: Request, schema: type[R], limits: Limits) -> RunRequest[R]:
    texts: dict[str, Any] = {}
    files = defaultdict(list)
    async with read_form(request) as form:
        for name, part in form.multi_items():
            if isinstance(part, UploadFile):
                files[name].append(File(part.filename or name, await part.read()))
            elif name in texts:
                raise MalformedRequest(f"The field {name[:80]!r} is given twice: send it once.")
            elif name not in schema.model_fields and name not in FileFields.model_fields:
                raise MalformedRequest(
                    f"The field {name[:80]!r} is unknown: check its spelling or, for a file with curl, put @ before "
                    "the file's name."
                )
            # A browser sends the fields that were left blank too.
            elif part.strip():
                texts[name] = part.strip()
    scaling = {name: re.findall(r"[^\s,\[\]]+", texts.pop(name, "")) for name in ("mean", "std")}
    if bool(scaling["mean"]) != bool(scaling["std"]):
        raise MalformedRequest("Only one of mean and std is given: send both.")
    options = validated(FileFields, scaling | {"sample_rate": texts.pop("sample_rate", 0)})
    inputs = texts.pop("inputs", "{}").encode()
    texts["inputs"] = await in_thread_if_large(len(inputs), lambda: parse_json(inputs, limits))
    named = {name: Files(listed, options.mean, options.std, options.sample_rate) for name, listed in files.items()}
    return RunRequest(validated(schema, texts, from_text=True), named, len(inputs))
