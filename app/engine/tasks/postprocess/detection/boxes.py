"""What the detectors share: suppressing overlaps, and boxes and points in the picture's pixels."""

from collections.abc import Sequence

import numpy as np

from litesplit.engine.tasks.postprocess.postprocessor import label_at, numbers
from litesplit.engine.tasks.postprocess.scores import best_first
from litesplit.engine.tasks.predictions import Detection, Keypoint
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.dtypes import Array

# Where a file states none. MediaPipe's graphs have the same, and an SSD fills its spare slots with 0.3 and more.
DEFAULT_THRESHOLD = 0.5
_MAX_COORDINATE = 2**31
# So many boxes are held against each other in one call of NumPy.
BOXES_AT_ONCE = 128


def corners_of(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)


def ranked(corners: Array, scores: Array, settings: Settings) -> Array:
    """The positions of the boxes that reach the threshold, best first, less any inside out or infinite."""
    order = best_first(scores, settings.threshold)
    kept: Array = order[is_sound(corners[order])]
    return kept


def is_sound(corners: Array) -> Array:
    """Whether each box is finite, and not inside out. Raises if one is not a number."""
    numbers(corners, "boxes")
    return np.asarray(np.isfinite(corners).all(1) & (corners[:, 2:] >= corners[:, :2]).all(1))


def suppressed(corners: Array, order: Array, settings: Settings, classes: Array | None = None) -> Array:
    """`order`, less each box that overlaps a better one. With `classes`, only boxes of one class compete."""
    if len(order) < 2:
        return order
    sides = np.ascontiguousarray(corners[order].T)
    groups = None if classes is None else classes[order]

    def overlaps(better: Array, worse: Array) -> Array:
        found = are_overlapping(sides.take(better, 1)[..., None], sides.take(worse, 1)[:, None], settings.iou or 0)
        return found if groups is None else found & (groups[better, None] == groups[worse])

    kept: list[int] = []
    for first in range(0, len(order), BOXES_AT_ONCE):
        block = np.arange(first, min(first + BOXES_AT_ONCE, len(order)))
        if kept:
            block = block[~overlaps(np.array(kept), block).any(0)]
        is_out = np.zeros(len(block), bool)
        for position, (box, row) in enumerate(zip(block.tolist(), overlaps(block, block), strict=True)):
            if not is_out[position]:
                kept.append(box)
                if len(kept) == settings.top_k:
                    return order[kept]
                is_out |= row
    return order[kept]


def blended(places: Array, scores: Array, settings: Settings) -> tuple[Array, Array]:
    """MediaPipe's weighted suppression, of rows that start with a box's corners and are sorted by score.

    Returns the position of each best box, and the mean of its row and those that overlap it, by their scores.
    """
    kept: list[int] = []
    means = []
    left = np.arange(len(places))
    while len(left) and len(kept) != settings.top_k:
        is_near = are_overlapping(places[left[0], :4, None], places[left, :4].T, settings.iou or 0)
        is_near[0] = True
        kept.append(left[0])
        weights = np.maximum(scores[left[is_near], None], 1e-30)
        # Added one after the other, which gives MediaPipe's very bits.
        means.append((places[left[is_near]] * weights).cumsum(0)[-1] / weights.cumsum()[-1])
        left = left[~is_near]
    return np.array(kept, int), np.reshape(means, (len(kept), places.shape[1]))


def are_overlapping(one: Array, other: Array, iou: float) -> Array:
    """Whether the boxes overlap by more than `iou`. Their left, top, right and bottom lie along the first axis."""
    width, height = np.maximum(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]), 0)
    shared = width * height
    one_area, other_area = ((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    is_apart: Array = shared <= (one_area + other_area - shared) * iou
    return ~is_apart


def in_pixels(corners: Array, placement: Placement) -> Array:
    """Left, top, right and bottom, from fractions of the input to pixels of the picture."""
    return placement.to_picture(corners.reshape(-1, 2, 2)).reshape(-1, 4)


def points_of(points: Array, placement: Placement) -> list[list[Keypoint]]:
    """Each box's keypoints, from their x and y in fractions of the input."""
    return [[Keypoint(None, x, y, None) for x, y in box] for box in placement.to_picture(points).round(2).tolist()]


def detections(
    pixels: Array, classes: Array, scores: Array, settings: Settings, points: Sequence[Sequence[Keypoint]] = ()
) -> list[Detection]:
    boxes = np.concatenate([pixels[:, :2], pixels[:, 2:] - pixels[:, :2]], 1).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
    # Truncated as on a phone, once float32's error is rounded away.
    rows = zip(classes.astype(int).tolist(), scores.tolist(), boxes.round(3).astype(int).tolist(), strict=True)
    return [
        Detection(
            index=index,
            label=label_at(settings.labels, index),
            score=score,
            box=tuple(box),
            keypoints=points[i] if points else None,
        )
        for i, (index, score, box) in enumerate(rows)
    ]
