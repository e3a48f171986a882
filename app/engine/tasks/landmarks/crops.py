"""Cutting a region out of a picture bit for bit as MediaPipe does, in NumPy or on torch's device.

It samples bilinearly at the pixels' corners, with positions rounded to 1/32 of a pixel and results to bytes. Landmarks
move by pixels if any of that is changed, and neither Pillow nor the OpenCV of today's wheels does it so.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.landmarks.regions import PixelRegion
from litesplit.engine.tflite.dtypes import Array

# The mean and std of a model's pixels, or None if it takes them as bytes.
Scaling = tuple[float, float] | None
_BITS = 5
STEPS = 1 << _BITS
# In pixels, so that a position in steps fits in 32 bits.
_FARTHEST = 2**25


class Crop(NamedTuple):
    # Height by width by red, green, blue and an unused byte.
    pixels: Array
    region: PixelRegion
    # What lies beyond the picture is black, and not a copy of its edge.
    is_padded: bool = False


def cut(crop: Crop, size: Size, scaling: Scaling) -> Array:
    """The crop as a model's input of that size."""
    height, width, _ = crop.pixels.shape
    across, down = homogeneous(crop.region, size)
    if crop.region.angle:
        places = across[:, None] + down[:, :, None]
        x, y = np.divide(places[:2], places[2], out=places[:2])
    else:
        x, y = (across[0] + down[0, 0])[None], (down[1] + across[1, 0])[:, None]
    columns, rows = taps_at(np, x, width, crop.is_padded), taps_at(np, y, height, crop.is_padded)
    pixels: Array = scaled(np, sampled(packed_pixels(crop.pixels), columns, rows, width), scaling)
    return pixels[None]


def packed_pixels(pixels: Array) -> Array:
    return pixels.reshape(-1).view(np.int32)


def homogeneous(region: PixelRegion, size: Size) -> tuple[Array, Array]:
    """For each column and each row of the crop: its share of x and y in steps, and of the divisor of both.

    Once the corners are rounded to float32 they are no rectangle any more, so the mapping is one of perspective.
    """
    corners = region.corners().astype(np.float64).clip(-_FARTHEST, _FARTHEST)
    first, right, last, below = np.concatenate([corners * STEPS, np.ones((4, 1))], 1)
    (x1, y1, _), (x2, y2, _), (x3, y3, _) = (each.tolist() for each in (right - last, below - last, first - last))
    area = x1 * y2 - x2 * y1
    right_scale, below_scale = ((x3 * y2 - x2 * y3) / area, (x1 * y3 - x3 * y1) / area) if area else (1, 1)
    across = (right * right_scale - first)[:, None] / size[0] * np.arange(size[0]) + first[:, None]
    return across, (below * below_scale - first)[:, None] / size[1] * np.arange(size[1])


class Taps(NamedTuple):
    """Along one axis, the pixels on both sides of each position, and their weights in steps."""

    before: Any
    after: Any
    before_weight: Any
    after_weight: Any


def taps_at(xp: Any, positions: Any, length: Any, is_padded: bool) -> Taps:
    """`xp` is NumPy or torch, here and below."""
    steps = xp.asarray(positions.round(), dtype=xp.int32)
    before = steps >> _BITS
    after = before + 1
    after_weight = steps & (STEPS - 1)
    taps = Taps(
        before=before.clip(0 * length, length - 1),
        after=after.clip(0 * length, length - 1),
        before_weight=STEPS - after_weight,
        after_weight=after_weight,
    )
    if not is_padded:
        return taps
    return taps._replace(
        before_weight=taps.before_weight * (taps.before == before), after_weight=after_weight * (taps.after == after)
    )


def sampled(packed: Any, columns: Taps, rows: Taps, width: Any, start: Any = None) -> list[Any]:
    """Red, green and blue. The `packed` pixels of each crop's picture begin at its `start`."""
    halves = []
    for row in rows.before, rows.after:
        first = row * width if start is None else row * width + start
        left, right = packed.take(first + columns.before), packed.take(first + columns.after)
        # Red and blue are weighted in one product, as each leaves the other room.
        halves.append([_mixed(left & mask, right & mask, columns) for mask in (0xFF00FF, 0xFF00)])
    (upper_both, upper_green), (lower_both, lower_green) = halves
    half = STEPS * STEPS // 2
    return [
        (_mixed(upper_both & 0xFFFF, lower_both & 0xFFFF, rows) + half) >> 2 * _BITS,
        (_mixed(upper_green, lower_green, rows) + (half << 8)) >> 2 * _BITS + 8,
        (_mixed(upper_both >> 16, lower_both >> 16, rows) + half) >> 2 * _BITS,
    ]


def _mixed(before: Any, after: Any, taps: Taps) -> Any:
    """Their weighted sum, which takes the place of both."""
    before *= taps.before_weight
    after *= taps.after_weight
    before += after
    return before


def scaled(xp: Any, channels: Sequence[Any], scaling: Scaling) -> Any:
    values = xp.empty((*channels[0].shape, 3), dtype=xp.float32 if scaling else xp.uint8, device=channels[0].device)
    for index, channel in enumerate(channels):
        values[..., index] = channel
    if scaling:
        mean, std = np.array(scaling, np.float32)
        black, white = -mean / std, (255 - mean) / std
        values *= float((white - black) / 255)
        if black:
            values += float(black)
    return values
