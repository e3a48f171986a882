"""The class names and layout that Ultralytics' exporters append to a model, as JSON or a Python dictionary."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

# A syntax tree takes some hundred times the bytes of its text.
_MAX_LITERAL_BYTES = 1 << 20


class About(NamedTuple):
    name: str = ""
    description: str = ""
    version: str = ""
    author: str = ""
    license: str = ""


class ClassNames(NamedTuple):
    names: Sequence[str] = ()
    # Such as `classify` or `detect`. Older exports state none.
    task: str = ""
    # For the task `pose`, how many keypoints a box has, and how many values each of those.
    keypoint_shape: tuple[int, int] = (0, 0)
    about: About = About()
    # The class of the model's last module, such as `Detect` or `RTDETRDecoder`.
    head: str = ""
    # Whether the model picks its own boxes. Older exports do not say.
    is_final: bool | None = None
    # By the index of the box's class.
    keypoint_names: Mapping[int, Sequence[str]] = {}


def read_class_names(content: bytes) -> ClassNames | None:
    """What the file states, or None if it is no dictionary. It gives no names unless each index from 0 on has one."""
    text = content.decode("utf-8-sig", "replace").strip()
    if not text.startswith("{") or not isinstance(fields := parsed_literal(text), dict):
        return None
    names, task = fields.get("names"), fields.get("task")
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index))) for index in range(len(names))]
    # A class that is called 7 is written as a number.
    if not isinstance(names, list) or not all(
        isinstance(name, str) or (isinstance(name, int) and name.bit_length() < 64) for name in names
    ):
        return ClassNames()
    shape = fields.get("kpt_shape")
    is_shape = isinstance(shape, list) and len(shape) == 2 and type(shape[0]) is int and shape[1] in (2, 3)
    arguments = fields.get("args")
    has_suppression = isinstance(arguments, dict) and arguments.get("nms") is True
    is_final = has_suppression or {"True": True, "False": False}.get(_flag(fields.get("end2end")))
    return ClassNames(
        head=_text(fields.get("head")),
        is_final=is_final,
        keypoint_names=_keypoint_names(fields.get("kpt_names"), len(names)),
        names=[_text(str(name)) for name in names],
        task=_text(task),
        keypoint_shape=(max(shape[0], 0), int(shape[1])) if shape and is_shape else (0, 0),
        about=About(**{key: _text(fields.get(key)) for key in ("description", "version", "author", "license")}),
    )


def _flag(value: object) -> str:
    return str(value) if isinstance(value, bool | str) else ""


def _keypoint_names(stated: object, classes: int) -> dict[int, list[str]]:
    by_class = {
        index: stated.get(index, stated.get(str(index))) for index in range(classes) if isinstance(stated, dict)
    }
    return {index: list(map(_text, names)) for index, names in by_class.items() if isinstance(names, list)}


def _text(value: object) -> str:
    # An escape can spell half of a surrogate pair, which no reply could hold.
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def parsed_literal(text: str) -> Any:
    """The value that the text spells in JSON or Python, or None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
        return ast.literal_eval(text) if len(text) <= _MAX_LITERAL_BYTES else None
    return None
