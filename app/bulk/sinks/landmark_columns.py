"""Landmarks as a table: one row for each face, hand or person, and a column for each of its numbers."""

from collections.abc import Iterator, Mapping
from typing import Any

from litesplit.engine.tasks.landmarks.bundle import LandmarkBundle
from litesplit.engine.tasks.landmarks.classes import class_labels

_AXES = "x", "y", "z"


def landmark_columns(bundle: LandmarkBundle) -> list[str]:
    kind = bundle.kind
    points = [_point_name(name, index) for index, name in enumerate(kind.names)]
    labels = class_labels(bundle)
    values = _AXES + ("score", "presence") * (kind.values > 3)
    return [
        *["handedness"] * (kind.slots.handedness is not None),
        *["class"] * bool(labels),
        *(f"{point}_{value}" for point in points for value in values),
        *(f"world_{point}_{axis}" for point in points for axis in _AXES if kind.slots.world is not None),
        *(f"class_{label}" for label in labels),
        *(f"matrix_{row}{column}" for row in range(4) for column in range(4) if bundle.canonical_face),
    ]


def landmark_cells(detection: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The columns and values of a detection that is given as plain JSON."""
    for prefix, field in ("", "keypoints"), ("world_", "world_keypoints"):
        for index, point in enumerate(detection.get(field, ())):
            name = _point_name(point["name"], index)
            yield from ((f"{prefix}{name}_{key}", value) for key, value in point.items())
    for rank, each in enumerate(detection.get("classes", ())):
        label = each["label"] or str(each["index"])
        yield f"class_{label}", each["score"]
        if not rank:
            yield "class", label
    for row, values in enumerate(detection.get("transformation_matrix", ())):
        yield from ((f"matrix_{row}{column}", value) for column, value in enumerate(values))


def _point_name(name: str | None, index: int) -> str:
    return name or f"point_{index}"
