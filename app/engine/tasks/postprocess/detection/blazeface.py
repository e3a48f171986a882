"""Detection by BlazeFace and MediaPipe's detectors of palms and poses, whose files do not hold their anchors.

Each anchor is the centre of a cell. Its row has a box's centre, its size and points, as x and y in pixels from there.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import gcd

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.ports import Port, Ports, image_layout
from litesplit.engine.tasks.postprocess.detection.boxes import (
    DEFAULT_THRESHOLD,
    blended,
    corners_of,
    detections,
    in_pixels,
    is_sound,
    points_of,
)
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, labels_of, stated_settings
from litesplit.engine.tasks.postprocess.scores import activated, best_first
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import MAX_LAYERS, Resize, ScoreActivation, Settings, Task
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InvalidSettings

_CAVEAT = "Detection reads them as those of MediaPipe's BlazeFace, whose anchors are the centres of cells."


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    if not picture or len(ports.outputs) != 2 or any(len(port.shape) != 3 for port in ports.outputs):
        return None
    scores, boxes = sorted(ports.outputs, key=lambda port: port.shape[2])
    _, count, width = boxes.shape
    size = image_layout(picture).fixed_size
    # With a box alone it is more likely an SSD, whose anchors have sizes.
    if scores.shape[1:] != (count, 1) or count < 1 or width < 6 or width % 2 or not size:
        return None

    def check(settings: Settings) -> None:
        if not settings.anchors:
            raise InvalidSettings(
                "The file does not say where the model's anchors lie: set anchors to the stride of each of their "
                "layers, such as 8,16,16,16."
            )
        if count % (cells := cell_count(settings.anchors, size)):
            raise InvalidSettings(
                f"The anchors {list(settings.anchors)} make {cells:,} cells, but the model has {count:,} boxes, which "
                "is no multiple of that: give the stride of each layer."
            )

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        values = outputs[scores.name].reshape(-1).astype(np.float32)
        values = activated(values, None if scores.is_probability else ScoreActivation.SIGMOID)
        best, rows = blended_boxes(outputs[boxes.name], values, tuple(settings.anchors or ()), size, settings)
        points = points_of(rows[:, 4:].reshape(len(best), width // 2 - 2, 2), placement)
        pixels = in_pixels(rows[:, :4], placement)
        return {"detections": detections(pixels, np.zeros(len(best)), best, settings, points)}

    return Postprocessor(
        Task.DETECTION,
        read,
        is_sure=False,
        classes=1,
        uses=("top_k", "threshold", "iou", "anchors"),
        stated=stated_settings(labels_of(ports, scores, 1), scores.metadata.threshold),
        defaults=Settings(
            top_k=100, threshold=DEFAULT_THRESHOLD, iou=0.3, resize=Resize.LETTERBOX, anchors=_strides(boxes, size)
        ),
        check=check,
        caveat=_CAVEAT,
    )


def blended_boxes(
    boxes: Array, scores: Array, strides: tuple[int, ...], size: Size, settings: Settings
) -> tuple[Array, Array]:
    """The score of each thing that is found, best first, and a row of its corners and points in fractions."""
    count = len(scores)
    width = boxes.size // count
    found = best_first(scores, settings.threshold)
    pairs = boxes.reshape(count, -1, 2)[found] / np.array(size, np.float32)
    places = pairs + _centres(strides, size, count)[found, None]
    corners = corners_of(places[:, 0], pairs[:, 1])
    # MediaPipe keeps a corner and a size, and its landmarks depend on the last bit.
    corners[:, 2:] = corners[:, :2] + (corners[:, 2:] - corners[:, :2])
    rows = np.concatenate([corners, places[:, 2:].reshape(len(found), width - 4)], 1)
    sound = np.flatnonzero(is_sound(corners))
    best, rows = blended(rows[sound], scores[found[sound]], settings)
    return scores[found[sound[best]]], rows


def cell_count(strides: Sequence[int], size: Size) -> int:
    return sum(width * height for width, height in _grids(strides, size))


def _grids(strides: Sequence[int], size: Size) -> list[Size]:
    return [(-(-size[0] // stride), -(-size[1] // stride)) for stride in strides]


def _strides(boxes: Port, size: Size) -> list[int] | None:
    """The strides that the graph's feature maps show, each once for every layer of anchors on that map."""
    in_a_layer = gcd(*(grid.boxes for grid in boxes.grids))
    if not in_a_layer or sum(grid.boxes for grid in boxes.grids) > in_a_layer * MAX_LAYERS:
        return None
    strides = [2 ** round(np.log2(max(size[0] / grid.width, 1))) for grid in boxes.grids]
    is_apart = len(set(strides)) == len(strides) and max(strides) <= 4096
    if not is_apart or _grids(strides, size) != [(grid.width, grid.height) for grid in boxes.grids]:
        return None
    return [stride for stride, grid in zip(strides, boxes.grids, strict=True) for _ in range(grid.boxes // in_a_layer)]


@lru_cache(16)
def _centres(strides: tuple[int, ...], size: Size, count: int) -> Array:
    """Each anchor's x and y, in fractions of the input. Layers of one stride lie together within each cell."""
    grids = _grids(strides, size)
    in_a_layer = count // cell_count(strides, size)
    centres = []
    for (width, height), layers in groupby(grids):
        cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2)
        centres.append(((cells + 0.5) / (width, height)).repeat(in_a_layer * len(list(layers)), 0))
    return np.concatenate(centres).astype(np.float32)
