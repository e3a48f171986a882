"""Results as JSON, and what the OpenAPI document says of their fields."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

import orjson


class Packed:
    """A result that is kept in arrays, and so gives its JSON far faster than its parts would one by one."""

    __slots__ = ()

    def plain(self) -> Any:
        """Its JSON, as dictionaries and lists."""
        raise NotImplementedError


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
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return value.plain() if isinstance(value, Packed) else json_fields(value)


def to_json(value: Any) -> bytes:
    """Of a result, or of lists and dictionaries that hold results. A number that is not finite becomes null."""
    return orjson.dumps(value, default=_encodable, option=orjson.OPT_PASSTHROUGH_DATACLASS)


def by_member(reports: Mapping[str, Mapping[str, Any]], **totals: Any) -> Mapping[str, Any]:
    """A bundle's report, from the fields of each member's by its path. A lone model's path is empty."""
    if "" in reports:
        return reports[""]
    return {**totals, "models": [{"path": path, **fields} for path, fields in reports.items()]}


def to_plain(value: Any) -> Any:
    """The same JSON, as dictionaries and lists."""
    return orjson.loads(to_json(value))
