"""The maps that a pose's model gives beside its landmarks: heat maps that refine them, and the person's mask."""

import numpy as np
from PIL import Image

from litesplit.engine.media.image import Size, encode_png
from litesplit.engine.tasks.landmarks.regions import PixelRegion, bounds, pair
from litesplit.engine.tflite.dtypes import Array

# The cells on each side of a point that count, and the confidence that one of them must reach.
_REACH, _SURE = 3, 0.5
_AROUND = np.mgrid[-_REACH : _REACH + 1, -_REACH : _REACH + 1].reshape(2, -1)
# Below this a sigmoid is as good as 0, and its exponential would overflow.
_LEAST_LOGIT = -80


def rounded_sigmoid(logits: Array) -> Array:
    """In float32 with a correctly rounded exponential, like MediaPipe's and unlike NumPy's."""
    result: Array = 1 / (1 + np.exp(-np.maximum(logits, _LEAST_LOGIT), dtype=np.float64).astype(np.float32))
    return result


def refined(points: Array, heatmaps: Array) -> Array:
    """Each point, in fractions of the crop, moved to the centre of the heat around it where its map is sure."""
    height, width, count = heatmaps.shape
    sides = pair(width, height)
    cells = (points * sides).clip(-2 * _REACH, max(width, height)).astype(int)
    columns = cells[:, :1] + _AROUND[1]
    rows = cells[:, 1:] + _AROUND[0]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    logits = heatmaps[rows.clip(0, height - 1), columns.clip(0, width - 1), np.arange(count)[:, None]]
    heat = rounded_sigmoid(logits) * is_inside
    is_sure = is_inside[:, is_inside.shape[1] // 2] & (heat.max(1) >= _SURE)
    # Added one after the other, as in MediaPipe.
    sums = (np.array([columns, rows, is_inside], np.float32) * heat).cumsum(2)[..., -1].T
    moved: Array = np.divide(sums[:, :2] / sides, sums[:, 2:], out=points.copy(), where=is_sure[:, None])
    return moved


def boxed_mask(logits: Array, region: PixelRegion, size: Size, corners: Array) -> tuple[Array, bytes]:
    """A box that holds the person's mask and these corners as far as the picture goes, and the mask's PNG in it."""
    height, width = logits.shape
    if (is_set := logits > 0).any():
        rows, columns = np.flatnonzero(is_set.any(1)), np.flatnonzero(is_set.any(0))
        outer = np.array([(x, y) for x in (columns[0] - 1, columns[-1] + 1) for y in (rows[0] - 1, rows[-1] + 1)])
        reach = bounds(np.concatenate([region.to_picture(outer / (width, height)), corners.reshape(2, 2)]))
    else:
        reach = corners
    near, far = _whole_pixels(reach, size)
    # MediaPipe maps pixels by their corners, and Pillow by their centres.
    to_map = np.linalg.pinv(region.affine()[:2]) * (width, height)
    start = (near - 0.5 - region.centre) @ to_map + (width / 2 + 0.5, height / 2 + 0.5)
    matrix = np.vstack([to_map, start]).T.ravel().tolist()
    confidence = Image.fromarray(np.ceil(rounded_sigmoid(logits) * 255).astype(np.uint8))
    warped = confidence.transform(tuple(far - near), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    mask = warped.point([0] * 128 + [1] * 128)
    own = np.concatenate(_whole_pixels(corners, size)) - np.tile(near, 2)
    left, top, right, bottom = bounds(np.reshape([*own, *(mask.getbbox() or own)], (4, 2))).tolist()
    box = np.array([left, top, right, bottom]) + np.tile(near, 2)
    return box, encode_png(np.asarray(mask.crop((left, top, right, bottom))))


def _whole_pixels(corners: Array, size: Size) -> tuple[Array, Array]:
    """The near and the far corner of a box of at least one pixel, within the picture."""
    near = np.floor(corners[:2]).clip(0, np.subtract(size, 1)).astype(int)
    return near, np.ceil(corners[2:]).clip(near + 1, size).astype(int)
