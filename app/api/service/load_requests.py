"""The parameters of the Open Inference Protocol's request to load a model. Each is honoured or refused."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from litesplit.api.codec.parsing import parse_json
from litesplit.config import Limits
from litesplit.errors import MalformedRequest

VERSION = "1"
_MAX_CONFIG_CHARACTERS = 1 << 20


def file_label(parameters: Mapping[str, Any]) -> str | None:
    """The name of the parameter that holds the model's file, if there is one. Raises for one that cannot be met."""
    labels = [label for label in parameters if label.startswith("file:")]
    if unknown := parameters.keys() - {"config", *labels}:
        raise MalformedRequest(f"The parameter {min(unknown)[:80]!r} is unknown: send only config and a file.")
    if len(labels) > 1:
        raise MalformedRequest(f"The request has {len(labels)} files: send the .tflite alone.")
    if labels and (version := re.match(r"file:(\d+)/", labels[0])) and version[1] != VERSION:
        raise MalformedRequest(
            f"The file is for version {version[1][:20]}, but every model has one version: "
            f"send it as file:{VERSION}/model.tflite."
        )
    return labels[0] if labels else None


def parse_config(text: object, limits: Limits) -> dict[str, Any]:
    """The fields that the parameter `config` sets."""
    if text is None or text == "":
        return {}
    config = None
    if isinstance(text, str) and len(text) <= _MAX_CONFIG_CHARACTERS:
        try:
            config = parse_json(text.encode(errors="replace"), limits)
        except MalformedRequest as error:
            raise MalformedRequest(
                'The parameter config is not JSON: send an object in a string, such as "{}".'
            ) from error
    if not isinstance(config, dict):
        raise MalformedRequest('The parameter config is not a JSON object in a string of up to 1 MiB: send "{}".')
    return config


def check_config(asked: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    """Raise unless the model's configuration, which follows from its file, has all that is asked for."""
    known = {**actual, "backend": actual["platform"]}
    for field, value in asked.items():
        if not _holds(value, own := known.get(_snake_case(field))):
            present = "none" if own is None else orjson.dumps(own).decode()[:200]
            raise MalformedRequest(
                f"The config sets {field[:80]!r}, but a model's configuration follows from its file and cannot be "
                f"changed, and this one has {present}: leave the field out."
            )


def _holds(asked: Any, actual: Any) -> bool:
    """Whether a value in protobuf's JSON, which may give a number as a string, asks for nothing but what is so."""
    if actual is None:
        # An empty object is no default, since it switches a feature on.
        return not asked and asked != {}
    if isinstance(actual, dict):
        return isinstance(asked, dict) and all(_holds(x, actual.get(_snake_case(key))) for key, x in asked.items())
    if isinstance(actual, list):
        if not isinstance(asked, list) or len(asked) != len(actual):
            return False
        return all(map(_holds, _by_name(asked), _by_name(actual)))
    return asked in (actual, str(actual))


def _by_name(items: list[Any]) -> list[Any]:
    """Tensors in the order of their names. Any other list keeps its order."""
    return sorted(items, key=lambda item: str(item.get("name")) if isinstance(item, dict) else "")


def _snake_case(field: str) -> str:
    return re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", field)
