"""Crops on their way to torch's device, which cuts them: each as the window of its picture that it lies in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.landmarks.crops import Crop, Scaling, cut, homogeneous
from litesplit.engine.tasks.landmarks.regions import PixelRegion, bounds

# To copy a larger window takes the host longer than to cut the crop, which reads few of its pixels.
_MAX_WINDOW_PIXELS = 1 << 20
# Beyond a crop's far corner, the pixels that rounding and interpolation may read.
_MARGIN = 2


class Windows(NamedTuple):
    """Whole arrays, so that a worker does nothing for one crop."""

    # Those of one window after another, as from `packed_pixels`.
    pixels: np.ndarray
    # For each crop: its window's left, top, width and height in the picture, and its two parts of `homogeneous`.
    boxes: np.ndarray
    across: np.ndarray
    down: np.ndarray
    scaling: Scaling
    is_padded: bool

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.boxes.nbytes + self.across.nbytes + self.down.nbytes

    def rows(self, start: int, stop: int) -> "Windows":
        ends = pixel_offsets(self.boxes)
        return self._replace(
            pixels=self.pixels[ends[start] : ends[stop]],
            boxes=self.boxes[start:stop],
            across=self.across[start:stop],
            down=self.down[start:stop],
        )


def pixel_offsets(boxes: np.ndarray) -> np.ndarray:
    """Where each window's pixels start, and then where the last one's end."""
    return np.concatenate([[0], np.cumsum(boxes[:, 2] * boxes[:, 3])])


def windows_of(crops: Sequence[Crop], size: Size, scaling: Scaling, room: int) -> Windows:
    """For crops that are all padded or all not. One whose window is large, or past the `room` in pixels, is cut now."""
    parts, boxes, mappings = [], [], []
    for crop in crops:
        left, top, width, height = box = _window(crop)
        if width * height <= max(min(room, _MAX_WINDOW_PIXELS), size[0] * size[1]):
            room -= width * height
            part, region = crop.pixels[top : top + height, left : left + width], crop.region
        else:
            part = np.zeros((size[1], size[0], 4), np.uint8)
            part[..., :3] = cut(crop, size, None)[0]
            box, region = (0, 0, *size), PixelRegion.around(size, size)
        parts.append(part)
        boxes.append(box)
        mappings.append(homogeneous(region, size))
    ends = pixel_offsets(stacked_boxes := np.array(boxes))
    pixels = np.empty(ends[-1], np.int32)
    for part, start, stop in zip(parts, ends, ends[1:], strict=False):
        pixels[start:stop].view(np.uint8).reshape(part.shape)[...] = part
    across, down = map(np.stack, zip(*mappings, strict=True))
    return Windows(
        pixels=pixels, boxes=stacked_boxes, across=across, down=down, scaling=scaling, is_padded=crops[0].is_padded
    )


def _window(crop: Crop) -> tuple[int, int, int, int]:
    """At least one pixel, at the picture's edge for a crop beyond it. Corners that are NaN take all of the picture."""
    corners = bounds(crop.region.corners())
    sides = np.array(crop.pixels.shape[1::-1])
    near = np.fmin(np.fmax(np.floor(corners[:2]), 0), sides - 1)
    far = np.fmax(np.fmin(np.ceil(corners[2:]) + _MARGIN, sides), near + 1)
    left, top, width, height = map(int, (*near, *(far - near)))
    return left, top, width, height
