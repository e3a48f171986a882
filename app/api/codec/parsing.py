"""Parsing JSON and validating it against a schema, with errors that say what to change."""

from codecs import BOM_UTF8
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from litesplit.api.codec.json_arrays import Irregular, parse_with_arrays
from litesplit.config import Limits
from litesplit.errors import MalformedRequest, TooLarge

M = TypeVar("M", bound=BaseModel)
_ARRAYS_FROM_BYTES = 8192


def too_deep(limits: Limits) -> TooLarge:
    return TooLarge(f"The JSON is nested deeper than {limits.named('max_json_depth')}: send flat data and a shape.")


def parse_json(body: bytes, limits: Limits) -> Any:
    """Parse a body as JSON, whatever its content type. Bare NaN and Infinity, as Python writes them, are read too."""
    # An empty list takes 3 bytes here, and over 60 once it is parsed.
    if len(body) > limits.max_json_lists and body.count(b"[") + body.count(b"{") > limits.max_json_lists:
        raise TooLarge(f"The JSON has more lists than {limits.named('max_json_lists')}: send flat data, or b64.")
    body = body.removeprefix(BOM_UTF8)
    if len(body) > _ARRAYS_FROM_BYTES:
        with suppress(Irregular):
            return parse_with_arrays(body)
    try:
        return from_json(body, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep(limits) from error
        raise MalformedRequest(f"The body is not JSON in UTF-8: {error}.") from error


def validated(schema: type[M], content: Any, within: str = "", from_text: bool = False) -> M:
    try:
        return schema.model_validate(content, strict=False if from_text else None)
    except ValidationError as error:
        raise malformed(error.errors(), within) from error


def malformed(problems: Sequence[Any], within: str = "") -> MalformedRequest:
    """The first of pydantic's validation errors, as one sentence."""
    problem = problems[0]
    field = ".".join(
        [*filter(None, [within]), *(str(part) for part in problem["loc"] if part not in ("query", "body"))]
    )
    if problem["type"] == "extra_forbidden":
        return MalformedRequest(f"The field {field[:80]!r} is unknown: check its spelling against /docs.")
    if problem["type"] == "missing":
        return MalformedRequest(f"The field {field!r} is missing: add it.")
    subject = f"The field {field[:80]!r}" if field else "The body"
    wanted = "Input should be a JSON object" if problem["type"] == "model_type" else problem["msg"]
    return MalformedRequest(f"{subject} is {brief(problem['input'])}, but {wanted[0].lower()}{wanted[1:]}.")


def brief(value: Any) -> str:
    """A short description of a value, for an error's message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."
