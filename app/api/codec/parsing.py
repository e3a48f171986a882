"""Parsing JSON and validating it against a schema, with errors that say what to change."""

from codecs import BOM_UTF8
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from litesplit.api.codec import json_scanner
from litesplit.api.codec.json_scanner import JsonArray, JsonString, Scanner, TooManyFields
from litesplit.api.codec.offload import LARGE_BYTES, in_thread
from litesplit.config import Limits
from litesplit.errors import MalformedRequest, TooLarge

M = TypeVar("M", bound=BaseModel)
_SCANNED_FROM_BYTES = 8192
# A body with more takes too long for the event loop, however short it is.
_FEW_FIELDS = 256


def parse_json(body: bytes, limits: Limits, known: Container[str] | None = None) -> Any:
    """Parse a body as JSON, whatever its content type. Bare NaN and Infinity, as Python writes them, are read too.

    A large body has a `JsonArray` or a `JsonString` for each long list or string, and ends at a field not in `known`.
    """
    if len(body) > _SCANNED_FROM_BYTES:
        try:
            return Scanner(body, limits, limits.max_json_fields).document(known)
        except TooManyFields:
            raise TooLarge(
                f"The JSON has more fields and objects than {limits.named('max_json_fields')}: "
                "send each input once, as lists that hold values alone."
            ) from None
    if len(body) > limits.max_json_lists and body.count(b"[") + body.count(b"{") > limits.max_json_lists:
        raise json_scanner.too_many_lists(limits)
    return parse_whole(body, limits)


def parse_whole(body: bytes, limits: Limits) -> Any:
    """Parse a body into Python objects alone, which suits only one of a bounded size."""
    try:
        return from_json(body.removeprefix(BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise json_scanner.too_deep(limits) from error
        raise MalformedRequest(f"The body is not JSON in UTF-8: {error}.") from error


async def read_json(body: bytes, limits: Limits, known: Container[str] | None = None) -> Any:
    """Parse a body as `parse_json` does, in a thread unless that is quick."""
    if len(body) <= _SCANNED_FROM_BYTES:
        return parse_json(body, limits)
    if len(body) <= LARGE_BYTES:
        with suppress(TooManyFields):
            return Scanner(body, limits, min(_FEW_FIELDS, limits.max_json_fields)).document(known)
    return await in_thread(lambda: parse_json(body, limits, known))


def validated(schema: type[M], content: Any, within: str = "", from_text: bool = False) -> M:
    try:
        return schema.model_validate(content, strict=False if from_text else None)
    except ValidationError as error:
        raise malformed(error.errors(include_url=False), within) from error


def malformed(problems: Sequence[Any], within: str = "") -> MalformedRequest:
    """The first of pydantic's validation errors, as one sentence."""
    problem = problems[0]
    field = ".".join(
        [*filter(None, [within]), *(str(part) for part in problem["loc"] if part not in ("query", "body"))]
    )
    if problem["type"] == "extra_forbidden":
        return json_scanner.unknown_field(field)
    if problem["type"] == "missing":
        return MalformedRequest(f"The field {field!r} is missing: add it.")
    subject = f"The field {field[:80]!r}" if field else "The body"
    wanted = "Input should be a JSON object" if problem["type"] == "model_type" else problem["msg"]
    if problem["type"] == "string_type" and isinstance(problem["input"], JsonString):
        wanted = "Input should be far shorter"
    elif problem["type"] == "list_type" and isinstance(problem["input"], JsonArray):
        wanted = "Input should have fewer or other items"
    return MalformedRequest(f"{subject} is {brief(problem['input'])}, but {wanted[0].lower()}{wanted[1:]}.")


def brief(value: Any) -> str:
    """A short description of a value, for an error's message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."
