"""Rotated boxes: suppressing their overlaps, and mapping them to the picture.

A box is given by its corners before it is turned, in fractions of the input, and an angle in radians.
"""

import numpy as np

from litesplit.engine.tasks.postprocess.detection.boxes import BOXES_AT_ONCE, in_pixels
from litesplit.engine.tasks.postprocess.postprocessor import numbers
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Resize, Settings
from litesplit.engine.tflite.dtypes import Array

# It keeps a box of no area from dividing by zero.
_TINY = 1e-7
_RIVALS_AT_ONCE = 8 * BOXES_AT_ONCE


def _finite(angles: Array) -> Array:
    if np.isinf(numbers(angles, "angles")).any():
        raise ValueError("its angles are infinite")
    return angles


def unsuppressed(corners: Array, angles: Array, classes: Array, placement: Placement, settings: Settings) -> Array:
    """The positions of the boxes, given best first, that overlap no better one of their class.

    This is Fast NMS, which Ultralytics uses for rotated boxes: a box that is dropped still drops others.
    """
    # An angle holds in pixels, and not in fractions of an oblong input.
    gaussians = _gaussians(corners.astype(np.float64) * np.tile(placement.input, 2), _finite(angles))

    def beaten(rivals: Array, boxes: Array) -> Array:
        """Whether each of the boxes overlaps a better one among the rivals."""
        rival, box = np.nonzero((rivals[:, None] < boxes) & (classes[rivals, None] == classes[boxes]))
        overlap = _probable_iou(gaussians.take(rivals[rival], 1), gaussians.take(boxes[box], 1))
        return np.bincount(box[overlap > (settings.iou or 0)], minlength=len(boxes)) > 0

    kept = np.zeros(0, int)
    for first in range(0, len(corners), BOXES_AT_ONCE):
        block = np.arange(first, min(first + BOXES_AT_ONCE, len(corners)))
        # Most fall to a box that was kept, and so are never held against the many that were not.
        block = block[~beaten(kept, block)]
        for start in range(0, first + 1, _RIVALS_AT_ONCE):
            block = block[~beaten(np.arange(start, min(start + _RIVALS_AT_ONCE, len(corners))), block)]
        kept = np.concatenate([kept, block])
        if settings.top_k and len(kept) >= settings.top_k:
            break
    return kept[: settings.top_k]


def _gaussians(corners: Array, angles: Array) -> Array:
    """The moments of a point drawn evenly from each box.

    The rows are its mean x and y, their variances, their covariance, and the root of the determinant of those.
    """
    x, y = (corners[:, :2] + corners[:, 2:]).T / 2
    along, across = (corners[:, 2:] - corners[:, :2]).T ** 2 / 12
    mean, half_gap = (along + across) / 2, (along - across) / 2
    lean = half_gap * np.cos(2 * angles, dtype=np.float64)
    covariance = half_gap * np.sin(2 * angles, dtype=np.float64)
    return np.stack([x, y, mean + lean, mean - lean, covariance, np.sqrt(along * across)])


def _probable_iou(one: Array, other: Array) -> Array:
    """ProbIoU: one less the Hellinger distance between the boxes' Gaussians."""
    dx, dy = one[:2] - other[:2]
    xx, yy, xy = one[2:5] + other[2:5]
    determinant = np.maximum(xx * yy - xy**2, 0)
    separation = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (determinant + _TINY)
    likeness = np.sqrt(4 * one[5] * other[5] / (determinant + _TINY))
    bhattacharyya_coefficient = np.minimum(likeness * np.exp(-separation / 4), 1)
    overlap: Array = 1 - np.sqrt(1 + _TINY - bhattacharyya_coefficient)
    return overlap


def on_picture(corners: Array, angles: Array, placement: Placement, settings: Settings) -> tuple[Array, Array]:
    """The corners in whole pixels of the picture, and the angles there. Clipping would move a box's centre."""
    angles = _finite(angles)
    pixels = in_pixels(corners, placement)
    centres, sizes = (pixels[:, :2] + pixels[:, 2:]) / 2, pixels[:, 2:] - pixels[:, :2]
    if settings.resize is Resize.STRETCH:
        # Undoing the stretch makes a parallelogram. The box keeps its area, and the direction of its longer sides.
        scale = np.divide(placement.picture, placement.input)
        sizes /= scale
        is_tall = sizes[:, 1] > sizes[:, 0]
        quarter = is_tall * np.pi / 2
        dx, dy = np.cos(angles + quarter) * scale[0], np.sin(angles + quarter) * scale[1]
        growth = np.hypot(dx, dy)
        growths = np.stack([growth, scale.prod() / growth], 1)
        sizes *= np.where(is_tall[:, None], growths[:, ::-1], growths)
        turn = np.arctan2(dy, dx) - quarter - angles
        angles = angles + np.arctan2(np.sin(turn), np.cos(turn))
    sizes = sizes.round()
    near = (centres - sizes / 2).round()
    return np.concatenate([near, near + sizes], 1), angles
