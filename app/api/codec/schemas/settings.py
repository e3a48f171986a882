"""The engine's `Settings` as a schema, through which every route reads them."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictStr, create_model

from litesplit.api.codec.parsing import validated
from litesplit.api.codec.schemas.common import Closed, Whole
from litesplit.engine.tasks.settings import Settings


def _listed(value: Any) -> Any:
    """The value as a list. A form writes several numbers with commas or spaces, and perhaps in brackets."""
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]]+", value)
    return value if isinstance(value, list) else [value]


# What JSON must hold for a setting of each type. `Settings` itself checks the values.
_JSON_TYPES: dict[Any, Any] = {
    int: Whole,
    float: StrictFloat,
    bool: StrictBool,
    Sequence[str]: list[StrictStr],
    Sequence[float]: Annotated[list[StrictFloat], BeforeValidator(_listed)],
    Sequence[int]: Annotated[list[Whole], BeforeValidator(_listed)],
}


def _schema_fields() -> dict[str, Any]:
    defined = {}
    for setting in fields(Settings):
        kind, _ = get_args(setting.type)
        described = Field(None, description=setting.metadata["description"])
        defined[setting.name] = _JSON_TYPES.get(kind, kind) | None, described
    return defined


SettingsBody = create_model(
    "SettingsBody",
    __base__=Closed,
    __doc__="A setting that is left out, or null, is the model's own.",
    **_schema_fields(),
)


def parse_settings(content: Any, from_text: bool = False) -> Settings:
    """The settings in a JSON object or, with `from_text`, in a form's values."""
    return Settings(**dict(validated(SettingsBody, content, from_text=from_text)))
