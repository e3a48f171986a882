"""A request for predictions: a form with files, texts and settings."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from fastapi import Request

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.parsing import validated
from litesplit.api.codec.predict_schemas import PredictFields
from litesplit.api.http.forms import Form, form_text, is_multipart
from litesplit.api.http.request_state import service_of
from litesplit.engine.media.text import read_labels
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import MalformedRequest, TooLarge
from litesplit.workers.ipc.messages import PredictInput

_MAX_FIELD_BYTES, _MAX_LABEL_BYTES = 1 << 16, 16 << 20
_FILE = {"type": "string", "format": "binary"}
_NO_INPUT = "send a form with one or more file or text parts, as with curl -F file=@photo.jpg"


def documented_form() -> dict[str, Any]:
    fields = PredictFields.model_json_schema()["properties"]
    properties = {
        "file": {"type": "array", "items": _FILE, "description": "Pictures, recordings, texts or arrays."},
        "text": {"type": "array", "items": {"type": "string"}},
        **{name: {"type": "string", "description": field.get("description", "")} for name, field in fields.items()},
        "labels": _FILE | {"description": "One label a line, or each after its index."},
    }
    form = {"type": "object", "description": PredictFields.__doc__, "properties": properties}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


@dataclass(slots=True)
class PredictRequest:
    fields: PredictFields
    inputs: list[PredictInput]
    # Files under any other name, which must be that of one of the model's inputs.
    other_inputs: dict[str, Array]


async def read_predict_request(request: Request) -> PredictRequest:
    limits = service_of(request).config.limits
    if request.scope["query_string"]:
        raise MalformedRequest("This route takes no query: put its fields in the form.")
    if not is_multipart(request):
        raise MalformedRequest(f"The body is no multipart form: {_NO_INPUT}.")
    form, inputs, others = Form(request), list[PredictInput](), dict[str, Array]()
    texts: dict[str, Any] = {}
    async for part in form.parts(max_texts=limits.max_samples + len(PredictFields.model_fields) + 1):
        name, is_file = part.name, part.filename is not None
        if len(inputs) + len(others) > limits.max_samples:
            break
        if name in texts or name in others:
            raise MalformedRequest(f"The field {name[:80]!r} is given twice: send it once.")
        if name == "text" and not is_file:
            inputs.append(form_text(await form.whole()))
        elif name == "labels":
            if len(content := await form.whole()) > _MAX_LABEL_BYTES:
                raise TooLarge(f"The labels take more than {_MAX_LABEL_BYTES:,} bytes: send one line for each class.")
            if content.strip() or part.filename:
                texts[name] = await in_thread_if_large(16 * len(content), lambda: read_labels(content))
        elif is_file:
            file = np.frombuffer(await form.whole(), np.uint8)
            # A browser sends the fields that were left blank too.
            if (part.filename or file.size) and name in ("file", "text"):
                inputs.append((part.filename or name, file))
            elif part.filename or file.size:
                others[name] = file
        elif name not in PredictFields.model_fields:
            raise MalformedRequest(
                f"The field {name[:80]!r} is {'no file' if name == 'file' else 'unknown'}: check its spelling or, "
                "for a file with curl, put @ before the file's name."
            )
        elif text := (await form.text(part, _MAX_FIELD_BYTES)).strip():
            texts[name] = re.findall(r"[^\s,\[\]]+", text) if name in ("mean", "std") else text
    if len(inputs) + len(others) > limits.max_samples:
        raise TooLarge(f"The form has more inputs than {limits.named('max_samples')}: send fewer at once.")
    if not all(isinstance(given, str) for given in inputs):
        inputs = [given for given in inputs if not isinstance(given, str) or given]
    if not inputs:
        found = f"has a file under {next(iter(others))[:80]!r}, and" if others else "has"
        raise MalformedRequest(f"The form {found} nothing to predict on: {_NO_INPUT}.")
    return PredictRequest(validated(PredictFields, texts, from_text=True), inputs, others)
