"""Fitting a picture to a model's input, and mapping points back."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from litesplit.engine.tasks.settings import Resize
from litesplit.engine.tflite.dtypes import Array

# Width and height.
Size = tuple[int, int]


class Rectangle(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """Its rows and columns."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


class Placement(NamedTuple):
    """The picture's `source` rectangle fills the input's `target` rectangle. The rest of the input is padding."""

    picture: Size
    input: Size
    source: Rectangle
    target: Rectangle

    def to_picture(self, points: Array) -> Array:
        """Points (x, y) along the last axis, from fractions of the input to pixels of the picture."""
        on_target = (points.astype(np.float64) * self.input - self.target[:2]) / self.target[2:]
        mapped: Array = on_target * self.source[2:] + self.source[:2]
        return mapped

    @property
    def extent(self) -> tuple[float, ...]:
        """The box that the whole input covers, in pixels of the picture."""
        near, far = self.to_picture(np.array([[0, 0], [1, 1]]))
        return tuple(np.concatenate([near, far - near]).round(2).tolist())


def place(picture: Size, size: Size, resize: Resize = Resize.STRETCH) -> Placement:
    source = _largest_within(picture, size) if resize == Resize.CROP else Rectangle(0, 0, *picture)
    target = _largest_within(size, picture) if resize == Resize.LETTERBOX else Rectangle(0, 0, *size)
    return Placement(picture=picture, input=size, source=source, target=target)


def _largest_within(outer: Size, proportions: Size) -> Rectangle:
    scale = min(outer[0] / proportions[0], outer[1] / proportions[1])
    width, height = (max(round(side * scale), 1) for side in proportions)
    return Rectangle((outer[0] - width) // 2, (outer[1] - height) // 2, width, height)


def resized(
    image: Image.Image, placement: Placement, antialias: bool, padding: int = 0, half_pixel: bool = True
) -> Array:
    """The input's pixels, as height by width by channels. `half_pixel` counts only without `antialias`."""
    source, target = placement.source, placement.target
    if source[2:] != image.size:
        image = image.crop((source.x, source.y, source.x + source.width, source.y + source.height))
    if antialias or image.size == target[2:]:
        pixels = np.atleast_3d(np.asarray(image.resize(target[2:], Image.Resampling.BILINEAR)))
    else:
        pixels = _bilinear(np.atleast_3d(np.asarray(image)), target.width, target.height, 0.5 * half_pixel)
    if target[2:] == placement.input:
        return pixels
    padded = np.full((*placement.input[::-1], pixels.shape[2]), padding, np.uint8)
    padded[target.slices] = pixels
    return padded


def _bilinear(pixels: Array, width: int, height: int, offset: float) -> Array:
    """Each pixel from the four around it, as TensorFlow and OpenCV resize. Pillow always smooths as well.

    `offset` is where within a pixel its value lies: 0.5 at the centre, or 0 at the corner.
    """
    channels = pixels.shape[2]
    rows, down = _neighbours(pixels.shape[0], height, offset)
    columns, across = _neighbours(pixels.shape[1], width, offset)
    above, below = pixels.reshape(len(pixels), -1)[rows]
    # With the channels flattened into the rows, NumPy's inner loops are long.
    left, right = (columns[..., None] * channels + np.arange(channels)).reshape(2, -1)
    across = across.repeat(channels)
    upper, lower = (_between(row.take(left, 1), row.take(right, 1), across) for row in (above, below))
    return (_between(upper, lower, down[:, None]) + np.float32(0.5)).astype(np.uint8).reshape(height, width, channels)


def _neighbours(length: int, new_length: int, offset: float) -> tuple[Array, Array]:
    """The old positions before and after each new one, and the weight of the latter."""
    centres = ((np.arange(new_length) + offset) * (length / new_length) - offset).clip(0, length - 1)
    before = centres.astype(np.intp)
    return np.stack([before, np.minimum(before + 1, length - 1)]), (centres - before).astype(np.float32)


def _between(first: Array, second: Array, weight: Array) -> Array:
    result: Array = np.subtract(second, first, dtype=np.float32)
    result *= weight
    result += first
    return result
