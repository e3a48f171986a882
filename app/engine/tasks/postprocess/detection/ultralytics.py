"""Detection by Ultralytics' exports, with their letterbox and their suppression within each class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports, image_layout, pixel_map
from litesplit.engine.tasks.postprocess.detection import rotated_boxes
from litesplit.engine.tasks.postprocess.detection.boxes import corners_of, detections, in_pixels, ranked, suppressed
from litesplit.engine.tasks.postprocess.detection.instance_masks import masks_of
from litesplit.engine.tasks.postprocess.keypoints import COCO_KEYPOINTS, MAX_FRACTION, keypoints_of
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, stated_settings
from litesplit.engine.tasks.postprocess.scores import as_probabilities, check_no_softmax
from litesplit.engine.tasks.predictions import Detection, Keypoint
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Resize, Settings, Task
from litesplit.engine.tflite.class_names import ClassNames
from litesplit.engine.tflite.dtypes import Array

# How Ultralytics makes an input of a picture, and the grey with which it pads that.
FITTING = Settings(mean=(0,), std=(255,), resize=Resize.LETTERBOX)
PADDING = 114
_DEFAULTS = replace(FITTING, top_k=300, threshold=0.25, iou=0.7)
_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32)


@dataclass(frozen=True, kw_only=True)
class _Head:
    """How the output is laid out."""

    classes: int
    # The values of each box lie along the second axis.
    is_transposed: bool = False
    # YOLOv5 has a score for any object before those of the classes.
    has_objectness: bool = False
    # The model has picked its boxes, and gives corners, a score and a class for each.
    is_final: bool = False
    # RT-DETR takes a stretched picture, needs no suppression, and gives centres even where it has picked its boxes.
    is_detr: bool = False
    # How many keypoints end a box's values, and how many values each has.
    keypoints: tuple[int, int] = (0, 0)
    # A box's last value is its angle. Such a head gives centres even where it has picked its boxes.
    is_rotated: bool = False
    # Why the file leaves the layout in doubt.
    doubt: str = ""


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    exported = ports.metadata.exported
    candidates = [port for port in ports.outputs if len(port.shape) == 3]
    if not picture or len(candidates) != 1 or exported.task not in ("", "detect", "segment", "pose", "obb"):
        return None
    port = candidates[0]
    prototypes = next((pixel_map(each, picture) for each in ports.outputs if len(each.shape) == 4), None)
    if len(ports.outputs) != 1 + bool(prototypes):
        return None
    # A coefficient for each prototype ends a box's values.
    masks = prototypes.channels if prototypes else 0
    cells = _cell_counts(picture)
    head = _stated_head(port, exported, cells, masks) if exported.names else _shown_head(port, cells, masks)
    if not head or (masks and (head.is_rotated or head.keypoints[0])):
        return None

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        rows = outputs[port.name][0].astype(np.float32, copy=False)
        rows = rows.T if head.is_transposed else rows
        corners, classes, scores = _candidates(rows, head, settings)
        corners = corners / np.tile(_unit(rows[:, : 2 + 2 * head.is_final], placement), 2)
        best = ranked(corners, scores, settings)
        if head.is_final or head.is_detr:
            best = best[: settings.top_k]
        elif head.is_rotated:
            best = best[rotated_boxes.unsuppressed(corners[best], rows[best, -1], classes[best], placement, settings)]
        else:
            best = suppressed(corners, best, settings, classes)
        rows, corners, classes, scores = rows[best], corners[best], classes[best], scores[best]
        if head.is_rotated:
            pixels, angles = rotated_boxes.on_picture(corners, rows[:, -1], placement, settings)
            turned = zip(detections(pixels, classes, scores, settings), angles.tolist(), strict=True)
            return {"detections": [replace(each, angle=angle) for each, angle in turned]}
        edges = in_pixels(corners, placement).clip(0, placement.picture * 2)
        points = _keypoints(rows, classes, head, exported, placement)
        found = detections(edges.round(), classes, scores, settings, points)
        if prototypes:
            shared = prototypes.values(outputs[prototypes.port.name])
            found = _with_masks(found, masks_of(edges, rows[:, -masks:], shared, placement))
        return {"detections": found}

    uses = ["top_k", "threshold"]
    uses += ["iou"] * (not head.is_final and not head.is_detr)
    uses += ["scores"] * (not _probable(port, head.is_transposed)[4:5].any())
    return Postprocessor(
        Task.DETECTION,
        read,
        is_sure=not head.doubt,
        classes=head.classes,
        uses=uses,
        stated=stated_settings(exported.names),
        defaults=replace(_DEFAULTS, resize=Resize.STRETCH) if head.is_detr else _DEFAULTS,
        padding=PADDING,
        check=check_no_softmax,
        caveat=head.doubt,
        gives_angles=head.is_rotated,
    )


def _cell_counts(picture: Port) -> set[int]:
    """How many cells the usual sets of grids have on this input."""
    width, height = image_layout(picture).fixed_size or (0, 0)
    return {sum((width // step) * (height // step) for step in strides) for strides in _STRIDES} - {0}


def _probable(port: Port, is_transposed: bool) -> Array:
    """For each of a box's values, whether the graph shows it to be a probability. It is empty if it shows nothing."""
    return port.probable[1 if is_transposed else 2] if port.probable else np.zeros(0, bool)


def _stated_head(port: Port, exported: ClassNames, cells: set[int], masks: int) -> _Head | None:
    """The layout by the metadata. What older exports leave out follows from the number of classes, or the graph."""
    _, first, second = port.shape
    classes = len(exported.names)
    head = _Head(classes=classes, keypoints=exported.keypoint_shape, is_rotated=exported.task == "obb")
    extra = masks + head.is_rotated + head.keypoints[0] * head.keypoints[1]
    has_final_width = second == 6 + extra
    # The sixth value is a class's index in a final head, and a score in any other of that width.
    sixth_is_score = bool(_probable(port, False)[5:6].any())
    if exported.head == "RTDETRDecoder" or (
        not exported.head and re.search("(?i)rt-?detr", exported.about.description)
    ):
        has_all_scores = second == 4 + classes and (classes != 2 or sixth_is_score)
        return replace(head, is_detr=True, is_final=not has_all_scores) if has_all_scores or has_final_width else None
    if exported.is_final or (exported.is_final is None and exported.head == "v10Detect"):
        return replace(head, is_final=True) if has_final_width else None
    may_be_final = exported.is_final is None and has_final_width and not sixth_is_score
    if first == 4 + classes + extra and (not may_be_final or second in cells):
        return replace(head, is_transposed=True)
    leading = second - classes - extra
    has_row_for_each_cell = (leading == 4 and first in cells) or (leading == 5 and first / 3 in cells)
    if may_be_final and not has_row_for_each_cell:
        return replace(head, is_final=True)
    if may_be_final and leading == 4:
        return None
    return replace(head, has_objectness=leading == 5) if leading in (4, 5) else None


def _shown_head(port: Port, cells: set[int], masks: int) -> _Head | None:
    """The layout of a file with no metadata: a box for each cell, and scores where the graph takes a sigmoid."""
    _, first, second = port.shape
    is_transposed = second in cells
    has_objectness = not is_transposed and first / 3 in cells
    if not is_transposed and not has_objectness:
        return None
    head = _Head(classes=0, is_transposed=is_transposed, has_objectness=has_objectness)
    width = (first if is_transposed else second) - masks - 4
    probable, coefficients = np.split(_probable(port, is_transposed)[4:], [max(width, 0)])
    # These are scores then, and the map beside them is no prototypes.
    if coefficients.any():
        return None
    scored = int(probable.cumprod().sum())
    if not scored:
        doubt = (
            "Detection reads them as those of a YOLO with no keypoints or angles, but the graph does not show which "
            "are scores."
        )
        head = replace(head, classes=width - has_objectness, doubt=doubt)
        return head if head.classes > 0 else None
    head = replace(head, classes=scored - has_objectness)
    extra = width - scored
    if head.classes < 1:
        return None
    if extra == 1:
        is_shown = bool(port.angular) and port.angular[1 if is_transposed else 2][-1]
        doubt = "Detection reads the last value of each of a YOLO's boxes as its angle, which the graph does not show."
        return replace(head, is_rotated=True, doubt="" if is_shown else doubt)
    # With an even number of values, only a sigmoid on each third shows that they are not in pairs.
    if extra and is_transposed and extra % 3 == 0 and (extra % 2 or probable[scored + 2 :: 3].all()):
        return replace(head, keypoints=(extra // 3, 3))
    doubt = f"Detection gives a YOLO's boxes without the {extra} further values of each, which may be keypoints."
    return replace(head, doubt=doubt) if extra else head


def _candidates(rows: Array, head: _Head, settings: Settings) -> tuple[Array, Array, Array]:
    """Each box's corners, class and score."""
    has_corners = head.is_final and not head.is_detr and not head.is_rotated
    corners = rows[:, :4] if has_corners else corners_of(rows[:, :2], rows[:, 2:4])
    if head.is_final:
        classes = rows[:, 5].round()
        if len(classes) and np.abs(rows[:, 5] - classes).max() > 0.25:
            raise ValueError("its classes are no whole numbers")
        return corners, classes.astype(int), as_probabilities(rows[:, 4], settings.scores)
    first = 4 + head.has_objectness
    every = rows[:, first : first + head.classes]
    scores = as_probabilities(every.max(1), settings.scores)
    if head.has_objectness:
        scores = scores * as_probabilities(rows[:, 4], settings.scores)
    return corners, every.argmax(1), scores


def _unit(coordinates: Array, placement: Placement) -> Array:
    """What the input's width and height count as. Exports give fractions or pixels, and do not say which."""
    return np.array(placement.input if (coordinates > MAX_FRACTION).any() else (1, 1), np.float32)


def _with_masks(found: Sequence[Detection], masks: Sequence[bytes | None]) -> list[Detection]:
    """Ultralytics drops a box whose mask is empty."""
    return [replace(each, mask=mask) for each, mask in zip(found, masks, strict=True) if mask]


def _keypoints(
    rows: Array, classes: Array, head: _Head, exported: ClassNames, placement: Placement
) -> list[list[Keypoint]]:
    count, point_values = head.keypoints
    if not count:
        return []
    values = rows[:, -count * point_values :].reshape(-1, count, point_values)
    values[..., :2] /= _unit(values[..., :2], placement)
    as_probabilities(values[..., 2:])
    names = (_keypoint_names(exported, index, count) for index in classes.tolist())
    return [keypoints_of(each, placement, own) for each, own in zip(values, names, strict=True)]


def _keypoint_names(exported: ClassNames, index: int, count: int) -> Sequence[str] | None:
    if len(stated := exported.keypoint_names.get(index, ())) == count:
        return stated
    # Sets of animals' keypoints have as many.
    is_person = list(exported.names[index : index + 1]) == ["person"]
    return COCO_KEYPOINTS if is_person and count == len(COCO_KEYPOINTS) else None
