"""What FastAPI cannot derive for the OpenAPI document: bodies that routes read by themselves, examples and errors."""

import base64
import math
import re
from collections import defaultdict
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from litesplit import errors
from litesplit.api.codec.schemas.inference import CompareRequest, FixRequest, InferRequest, VerifyRequest
from litesplit.api.codec.schemas.models import MoveRequest, RollbackRequest
from litesplit.api.codec.schemas.settings import SettingsBody
from litesplit.api.codec.schemas.v2 import V2Request
from litesplit.api.http.errors import STATUSES
from litesplit.api.http.requests.forms import FormField, FormLayout

Json = dict[str, Any]
DESCRIPTION = (
    "Upload an unmodified `.tflite`, see how it splits between a GPU delegate and the CPU, and run it: "
    "delegated partitions through torch, the rest on LiteRT.\n\n"
    "The examples work as they stand on the demo model. In a clone, `python -m examples.model demo.tflite` writes it: "
    "upload that first, under the name `demo`."
)
_BODIES = InferRequest, CompareRequest, VerifyRequest, FixRequest, SettingsBody, MoveRequest, RollbackRequest, V2Request
_REFERENCE = "#/components/schemas/{model}"
_FILE = {"type": "string", "format": "binary"}
_RUNS = r"(infer|predict|compare|verify|fix)$"
_NAMES_A_MODEL = r"/(models|names)/{|/infer$"
_WRITES = r"^(PUT|DELETE)|POST /(models$|names)|/(fix|load)$"
# Which operations, written as "METHOD /path", describe an error. Those that any can give are left to 4XX and 5XX.
_ERRORS: dict[str, tuple[type[errors.LitesplitError], ...]] = {
    _NAMES_A_MODEL: (errors.UnknownModel, errors.DamagedModel),
    rf"{_RUNS}|/(partitions|advice)$|^(POST|PUT) /(models|names)": (
        errors.MalformedRequest,
        errors.TooLarge,
        errors.QueueFull,
        errors.NoWorker,
        errors.WorkerLost,
        errors.DeadlineExceeded,
    ),
    _RUNS: (
        errors.NotRunnable,
        errors.Quarantined,
        errors.UnknownSignature,
        errors.InputMismatch,
        errors.UnreadableFile,
        errors.ExecutionFault,
    ),
    _WRITES: (errors.Forbidden, errors.StoreUnavailable, errors.DiskFull),
    r"infer$": (errors.UnknownSequence, errors.SequenceConflict, errors.SequenceLost, errors.TooManySequences),
    r"POST /models$|/load$": (errors.InvalidModel,),
    r"/predict$|PUT .*/settings$": (errors.UnknownTask, errors.InvalidSettings),
    r"(PUT|POST) /names": (errors.IncompatibleModel, errors.NameMoved, errors.NotRunnable),
    r"POST /models$|/(fix|load)$": (errors.IncompatibleModel,),
    r"DELETE /models": (errors.ModelInUse,),
    r"/rollback$": (errors.NoEarlierModel,),
    r"/compare$": (errors.TorchFailed,),
    r"/verify$": (errors.NoVulkan,),
    r"(readyz|/ready)$": (errors.NoWorker,),
}
_PIXELS = {"mean": "0", "std": "255"}
_FORM_EXAMPLES = {"POST /infer": {"model_id": "demo", **_PIXELS}, "POST /models/{id}/predict": _PIXELS}


def request_body(
    schema: type[BaseModel] | None = None,
    form: FormLayout | None = None,
    takes_bytes: bool = False,
    required: bool = True,
) -> Json:
    """A route's `openapi_extra`, for a body that it reads by itself: JSON of one of `_BODIES`, a form, or bytes."""
    content = {
        "application/json": schema and {"$ref": _REFERENCE.format(model=schema.__name__)},
        "multipart/form-data": form and _form_schema(form),
        "application/octet-stream": takes_bytes and _FILE,
    }
    offered = {kind: {"schema": each} for kind, each in content.items() if each}
    return {"requestBody": {"required": required, "content": offered}}


def _form_schema(form: FormLayout) -> Json:
    def described(field: FormField, item: Json) -> Json:
        return {"description": field.description} | ({"type": "array", "items": item} if field.repeats else item)

    # A field that takes either is shown as a file, unless it is for texts to predict on.
    properties = {name: described(field, _FILE) for name, field in form.files.items()}
    for name, field in form.texts.items():
        if field.repeats or name not in properties:
            properties[name] = described(field, {"type": "string"})
    for name, value in form.values.items():
        properties.setdefault(name, {"type": "string", "description": value.description or ""})
    return {"type": "object", "description": form.description, "properties": properties}


def _examples() -> dict[str, Json]:
    """JSON bodies for the demo model, whose one input is a picture."""
    shape = [1, 32, 32, 3]
    black = {"dtype": "float32", "shape": shape, "b64": base64.b64encode(bytes(4 * math.prod(shape))).decode()}
    grey = {"name": "image", "datatype": "FP32", "shape": shape, "data": [0.5] * math.prod(shape)}
    return {
        "POST /infer": {"model_id": "demo", "top_k": 3, "inputs": {"image": black}},
        "POST /v2/models/{name}/infer": {"inputs": [grey]},
        "PUT /models/{id}/settings": {"labels": ["cat", "dog", "bird", "fish"], "mean": [0], "std": [255]},
    }


def install(app: FastAPI, has_keys: bool) -> None:
    generate = app.openapi

    def openapi() -> Json:
        if app.openapi_schema is None:
            _complete(generate(), has_keys)
        return generate()

    app.openapi = openapi  # type: ignore[method-assign]


def _complete(document: Json, has_keys: bool) -> None:
    for body in _BODIES:
        schema = body.model_json_schema(ref_template=_REFERENCE)
        document["components"]["schemas"] |= {**schema.pop("$defs", {}), body.__name__: schema}
    if has_keys:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    examples = _examples()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            _prefill(operation, examples.get(route), _FORM_EXAMPLES.get(route, {}))
            _describe_errors(operation["responses"], route, has_keys)


def _prefill(operation: Json, example: Json | None, form_example: dict[str, str]) -> None:
    """Give "Try it out" values that work. It ignores a parameter's `examples`, and fills a bare field itself."""
    for parameter in operation.get("parameters", ()):
        if given := parameter["schema"].get("examples"):
            parameter["example"] = given[0]
    content = operation.get("requestBody", {}).get("content", {})
    if example:
        content["application/json"]["example"] = example
    for name, field in content.get("multipart/form-data", {}).get("schema", {}).get("properties", {}).items():
        if field.get("items", field).get("format") != "binary":
            field["example"] = form_example.get(name, [] if field["type"] == "array" else "")


def _describe_errors(responses: Json, route: str, has_keys: bool) -> None:
    possible = {error for pattern, listed in _ERRORS.items() if re.search(pattern, route) for error in listed}
    if has_keys and not re.search(r"health|readyz", route):
        possible.add(errors.Unauthorized)
    is_v2 = " /v2" in route
    lines = defaultdict(list)
    for error, status in STATUSES.items():
        if error in possible:
            label = "" if is_v2 else f"`{error.code}`: "
            lines[400 if is_v2 and status == 422 else status].append(f"- {label}{error.__doc__}")
    others = {kind: responses.pop(kind) for kind in ("4XX", "5XX")}
    for status, described in sorted(lines.items()):
        responses[str(status)] = others[f"{status // 100}XX"] | {"description": "\n".join(described)}
    responses |= others
