"""Detection by Ultralytics' exports, with their letterbox and their suppression within each class."""

from typing import NamedTuple

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports, image_layout
from litesplit.engine.tasks.postprocess.detection.boxes import corners_of, detections, in_pixels, ranked, suppressed
from litesplit.engine.tasks.postprocess.keypoints import COCO_KEYPOINTS, keypoints_of
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, stated_settings
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Resize, Settings, Task
from litesplit.engine.tflite.class_names import ClassNames
from litesplit.engine.tflite.dtypes import Array

_DEFAULTS = Settings(top_k=300, threshold=0.25, iou=0.7, mean=(0,), std=(255,), resize=Resize.LETTERBOX)
_GREY = 114
_MASK_COEFFICIENTS = 32
_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32)
# Exports give coordinates as fractions of the input or as its pixels, and do not say which.
_MAX_FRACTION = 4


class _Head(NamedTuple):
    """How the output is laid out."""

    classes: int
    # The values of each box lie along the second axis.
    is_transposed: bool = False
    # YOLOv5 has a score for any object before those of the classes.
    has_objectness: bool = False
    # The model has picked its boxes, and gives corners, a score and a class for each.
    is_final: bool = False


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    exported = ports.metadata.exported
    candidates = [port for port in ports.outputs if len(port.shape) == 3]
    if not picture or len(candidates) != 1 or exported.task not in ("", "detect", "segment", "pose"):
        return None
    port = candidates[0]
    points, point_values = exported.keypoint_shape
    has_masks = len(ports.outputs) == 2 and any(len(each.shape) == 4 for each in ports.outputs)
    extra = points * point_values + _MASK_COEFFICIENTS * has_masks
    if len(ports.outputs) != 1 + has_masks or not (head := _head(port, picture, exported, extra)):
        return None

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        rows = outputs[port.name][0].astype(np.float32, copy=False)
        rows = rows.T if head.is_transposed else rows
        corners, classes, scores = _candidates(rows, head)
        unit = np.array(
            placement.input if (rows[:, : 2 + 2 * head.is_final] > _MAX_FRACTION).any() else (1, 1), np.float32
        )
        corners = corners / np.tile(unit, 2)
        best = ranked(corners, scores, settings)
        best = best[: settings.top_k] if head.is_final else suppressed(corners, best, settings, classes)
        found = []
        for row in rows[best] if points else ():
            values = row[len(row) - points * point_values :].reshape(points, point_values)
            values[:, :2] /= unit
            found.append(keypoints_of(values, placement, COCO_KEYPOINTS if points == len(COCO_KEYPOINTS) else None))
        pixels = in_pixels(corners[best], placement).clip(0, placement.picture * 2).round()
        return {"detections": detections(pixels, classes[best], scores[best], settings, found)}

    return Postprocessor(
        Task.DETECTION,
        read,
        classes=head.classes,
        uses=("top_k", "threshold") if head.is_final else ("top_k", "threshold", "iou"),
        stated=stated_settings(exported.names),
        defaults=_DEFAULTS,
        padding=_GREY,
    )


def _head(port: Port, picture: Port, exported: ClassNames, extra: int) -> _Head | None:
    """The layout, by the number of class names or else by the number of cells in the input's grids."""
    _, first, second = port.shape
    named = len(exported.names)
    layout = image_layout(picture)
    cells = {sum((layout.width // step) * (layout.height // step) for step in strides) for strides in _STRIDES}
    cells = cells - {0} if min(layout.width, layout.height) > 0 else set()
    is_five = first / 3 in cells
    if not named:
        if second in cells and 4 + extra < first < second:
            return _Head(first - 4 - extra, is_transposed=True)
        return _Head(second - 5 - extra, has_objectness=True) if is_five and second > 5 + extra else None
    if first == 4 + named + extra and (second != 6 + extra or second in cells):
        return _Head(named, is_transposed=True)
    if second == 6 + extra and not is_five and first not in cells:
        return _Head(named, is_final=True)
    if second - named - extra in (4, 5):
        return _Head(named, has_objectness=second - named - extra == 5)
    return None


def _candidates(rows: Array, head: _Head) -> tuple[Array, Array, Array]:
    """Each box's corners, class and score."""
    if head.is_final:
        return rows[:, :4], rows[:, 5].round().astype(int), rows[:, 4]
    first = 4 + head.has_objectness
    every = rows[:, first : first + head.classes]
    scores = every.max(1) * (rows[:, 4] if head.has_objectness else 1)
    return corners_of(rows[:, :2], rows[:, 2:4]), every.argmax(1), scores
