"""Fixing every model in a MediaPipe `.task`, and packing them as they were."""

import io
import struct
import zipfile
from collections.abc import Mapping
from copy import copy
from dataclasses import replace

from litesplit.config import Limits
from litesplit.engine.mobile.fix.fix import fix
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.results.mobile import FixReport
from litesplit.engine.tflite.archives import read_member
from litesplit.engine.tflite.bundles import naming_member
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.errors import InputMismatch

_ALIGNMENT = 16
_LOCAL_HEADER_BYTES = 30
# The extra field with which Android's zipalign pads a member's header.
_PADDING_FIELD = 0xD935


def fix_bundle(
    content: bytes, models: Mapping[str, TfliteModel], options: FixOptions, *, limits: Limits, deadline: float
) -> tuple[bytes, dict[str, FixReport]]:
    """The bundle, and a report for each of its `models`. A shape is for every model that has an input of its name."""
    inputs = {path: {name for each in model.entry_points for name in each.inputs} for path, model in models.items()}
    if unknown := options.shapes.keys() - set().union(*inputs.values()):
        raise InputMismatch(f"No model in the bundle has an input {min(unknown)[:80]!r}: check the shape's name.")
    changed = {}
    reports = {}
    for path, model in models.items():
        own = replace(options, shapes={name: shape for name, shape in options.shapes.items() if name in inputs[path]})
        with naming_member(path):
            fixed = fix(model, own, limits=limits, deadline=deadline)
        reports[path] = fixed.report
        if fixed.report.rewrites:
            changed[path] = fixed.content
    return _with_members(content, changed), reports


def _with_members(content: bytes, changed: Mapping[str, bytes]) -> bytes:
    """The zip with these members replaced, by their paths through nested zips.

    MediaPipe reads a model where it lies in the bundle, so each stored member is aligned.
    """
    if not changed:
        return content
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w") as new:
        new.comment = old.comment
        for member in old.infolist():
            prefix = f"{member.filename}/"
            entry = copy(member)
            inner = {path.removeprefix(prefix): model for path, model in changed.items() if path.startswith(prefix)}
            padding = -(file.tell() + _LOCAL_HEADER_BYTES + len(member.filename.encode()) + 6) % _ALIGNMENT
            entry.extra = struct.pack("<3H", _PADDING_FIELD, padding + 2, _ALIGNMENT) + bytes(padding)
            new.writestr(entry, changed.get(member.filename) or _with_members(read_member(old, member), inner))
    return file.getvalue()
