"""Reading request bodies, with their size capped as they stream in."""

from codecs import BOM_UTF8
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.types import Message

from app.api.errors import malformed
from app.config import Limits
from app.errors import MalformedRequest, TooLarge

M = TypeVar("M", bound=BaseModel)


def too_large(limits: Limits, limit: str) -> TooLarge:
    return TooLarge(f"The body has more bytes than {limits.named(limit)}: send less, or raise the limit.")


def capped(request: Request, limits: Limits, limit: str) -> Request:
    left = getattr(limits, limit)
    if int(request.headers.get("content-length", 0)) > left:
        raise too_large(limits, limit)

    async def receive() -> Message:
        nonlocal left
        message = await request.receive()
        left -= len(message.get("body", b""))
        if left < 0:
            raise too_large(limits, limit)
        return message

    return Request(request.scope, receive)


def is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


def parse_json(body: bytes) -> Any:
    """Whatever the content type says. Bare NaN and Infinity, which Python's own writer gives, are read too."""
    try:
        return from_json(body.removeprefix(BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        raise MalformedRequest(f"The body is not JSON in UTF-8: {error}.") from error


def validated(schema: type[M], content: Any, within: str = "") -> M:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise malformed(error.errors(), within) from error
