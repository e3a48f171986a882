"""Results as JSON, and what the OpenAPI document says of their fields."""

from base64 import b64encode
from dataclasses import fields
from functools import cache
from typing import Any

import orjson


def described(description: str) -> dict[str, str]:
    """A field's metadata, which the OpenAPI document shows."""
    return {"description": description}


def optional(description: str) -> dict[str, Any]:
    """The metadata of a field that the JSON leaves out where it is None."""
    return {**described(description), "is_optional": True}


def json_fields(result: Any) -> dict[str, Any]:
    """The result's own fields by name. Results within it stay as they are."""
    values = {name: getattr(result, name) for name in _field_names(result.__class__)}
    for name in _optional_names(result.__class__):
        if values[name] is None:
            del values[name]
    return values


@cache
def _optional_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind) if each.metadata.get("is_optional")]


@cache
def _field_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind)]


def _encodable(value: Any) -> Any:
    return b64encode(value).decode() if isinstance(value, bytes) else json_fields(value)


def to_json(value: Any) -> bytes:
    """Of a result, or of lists and dictionaries that hold results. A number that is not finite becomes null."""
    return orjson.dumps(value, default=_encodable, option=orjson.OPT_PASSTHROUGH_DATACLASS)


def to_plain(value: Any) -> Any:
    """The same JSON, as dictionaries and lists."""
    return orjson.loads(to_json(value))
