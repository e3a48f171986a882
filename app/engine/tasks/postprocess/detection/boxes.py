"""What the detectors share: suppressing overlaps, and boxes and points in the picture's pixels."""

from collections.abc import Sequence

import numpy as np

from litesplit.engine.tasks.postprocess.postprocessor import label_at
from litesplit.engine.tasks.postprocess.scores import best_first
from litesplit.engine.tasks.predictions import Detection, Keypoint
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.dtypes import Array

_MAX_COORDINATE = 2**31


def corners_of(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)


def ranked(corners: Array, scores: Array, settings: Settings) -> Array:
    """The positions of the boxes that reach the threshold, best first, less any inside out or not finite."""
    order = best_first(scores, settings.threshold)
    boxes = corners[order]
    kept: Array = order[np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)]
    return kept


def suppressed(corners: Array, order: Array, settings: Settings, classes: Array | None = None) -> Array:
    """`order`, less each box that overlaps a better one. With `classes`, only boxes of one class compete."""
    left, top, right, bottom = np.ascontiguousarray(corners[order].T)
    areas = (right - left) * (bottom - top)
    is_open = np.ones(len(order), bool)
    kept: list[int] = []
    groups = np.zeros(len(order), np.int8) if classes is None else classes[order]
    while len(kept) != settings.top_k and is_open.any():
        kept.append(best := int(is_open.argmax()))
        width = (np.minimum(right, right[best]) - np.maximum(left, left[best])).clip(0)
        shared = width * (np.minimum(bottom, bottom[best]) - np.maximum(top, top[best])).clip(0)
        is_open &= (shared <= (areas + areas[best] - shared) * (settings.iou or 0)) | (groups != groups[best])
        is_open[best] = False
    return order[kept]


def in_pixels(corners: Array, placement: Placement) -> Array:
    """Left, top, right and bottom, from fractions of the input to pixels of the picture."""
    return placement.to_picture(corners.reshape(-1, 2, 2)).reshape(-1, 4)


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
