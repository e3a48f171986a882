"""Fitting a picture to a model's input, and mapping points back."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.settings import Resize
from litesplit.engine.tflite.dtypes import Array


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


def resized(image: Image.Image, placement: Placement, antialias: bool, half_pixel: bool = True) -> Array:
    """The target's pixels, as height by width by channels. `half_pixel` counts only without `antialias`.

    The image may be the picture at a smaller size.
    """
    source, target = placement.source, placement.target
    if image.size != placement.picture:
        scaled = np.array(source) * np.tile(np.divide(image.size, placement.picture), 2)
        source = Rectangle(*np.maximum(scaled + 1e-6, (0, 0, 1, 1)).astype(int).tolist())
    if antialias or source[2:] == target[2:]:
        return np.atleast_3d(np.asarray(_cropped(image, source).resize(target[2:], Image.Resampling.BILINEAR)))
    return _bilinear(image, source, target[2:], 0.5 * half_pixel)


def padded(pixels: Array, placement: Placement, level: int) -> Array:
    """The whole input's pixels, from those of the target."""
    if placement.target[2:] == placement.input:
        return pixels
    whole = np.full((*placement.input[::-1], pixels.shape[2]), level, np.uint8)
    whole[placement.target.slices] = pixels
    return whole


def _cropped(image: Image.Image, source: Rectangle) -> Image.Image:
    if source[2:] == image.size:
        return image
    return image.crop((source.x, source.y, source.x + source.width, source.y + source.height))


class _Axis(NamedTuple):
    """Where each new position lies among the old ones."""

    # The old positions before and after it, and the weight of the latter.
    before: Array
    after: Array
    weight: Array
    # Pillow's nearest pixel to `step * (position + 0.5) + start` is the one before, on an axis that does not grow.
    step: float
    start: float
    # Where that is the one after: it lies exactly on an old position, and rounding has put it just short of that.
    rounded_down: Array


@lru_cache(64)
def _axis(length: int, new_length: int, offset: float) -> _Axis:
    positions = np.arange(new_length) + offset
    step = length / new_length
    centres = (positions * step - offset).clip(0, length - 1)
    before = centres.astype(np.intp)
    # Centres are multiples of 0.5 / new_length, so half of that moves none past a pixel, and outweighs any rounding.
    nudge = 0.25 / new_length
    return _Axis(
        before=before,
        after=np.minimum(before + 1, length - 1),
        weight=(centres - before).astype(np.float32),
        step=step,
        start=(offset - 0.5) * step - offset + nudge,
        rounded_down=np.flatnonzero((centres + nudge).astype(np.intp) != before),
    )


def _bilinear(image: Image.Image, source: Rectangle, size: Size, offset: float) -> Array:
    """Each pixel from the four around it, as TensorFlow and OpenCV resize. Pillow always smooths as well.

    `offset` is where within a pixel its value lies: 0.5 at the centre, or 0 at the corner.
    """
    width, height = size
    columns = _axis(source.width, width, offset)
    rows = _axis(source.height, height, offset)
    shrinks = source.width >= width and source.height >= height
    upper, lower = (_sampled_rows if shrinks else _indexed_rows)(image, source, columns, rows)
    values = _between(upper, lower, rows.weight[:, None])
    values += np.float32(0.5)
    return values.astype(np.uint8).reshape(height, width, -1)


def _indexed_rows(image: Image.Image, source: Rectangle, columns: _Axis, rows: _Axis) -> list[Array]:
    """The old rows above and below each new one, at the new width, with their channels flattened into them."""
    pixels = np.asarray(_cropped(image, source)).reshape(source.height, -1)
    channels = len(image.getbands())
    left, right = ((each[:, None] * channels + np.arange(channels)).ravel() for each in (columns.before, columns.after))
    weight = columns.weight.repeat(channels)
    return [
        _between(each.take(left, 1), each.take(right, 1), weight) for each in (pixels[rows.before], pixels[rows.after])
    ]


def _sampled_rows(image: Image.Image, source: Rectangle, columns: _Axis, rows: _Axis) -> list[Array]:
    """`_indexed_rows` for a picture that shrinks, of which only the pixels that count are copied out of Pillow."""
    size = len(columns.weight), len(rows.weight)
    weight = columns.weight.copy()
    weight[columns.rounded_down] = 0
    weight = weight.repeat(len(image.getbands()))

    def sampled(right: int, down: int) -> Array:
        # A pixel past the source's edge has no weight.
        matrix = columns.step, 0, columns.start + source.x + right, 0, rows.step, rows.start + source.y + down
        nearest = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.NEAREST)
        return np.frombuffer(nearest.tobytes(), np.uint8).reshape(size[1], -1)

    upper, lower = (_between(sampled(0, down), sampled(1, down), weight) for down in (0, 1))
    if len(short := rows.rounded_down):
        # These values are no whole numbers, so even a row of no weight shows in their rounding.
        lower[short] = upper[short]
        upper[short] = _between(sampled(0, -1)[short], sampled(1, -1)[short], weight)
    return [upper, lower]


def _between(first: Array, second: Array, weight: Array) -> Array:
    """The values between the two, in float32. They take the place of `second` if that has the type."""
    first = first.astype(np.float32, copy=False)
    result = second.astype(np.float32, copy=False)
    result -= first
    result *= weight
    result += first
    return result
