"""Resizing reads few of a picture's pixels, and gives to the bit what the plain formula gives from all of them."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

from litesplit.engine.tasks.resizing import place, resized
from litesplit.engine.tasks.settings import Resize

NOISE = np.random.default_rng(0).integers(0, 256, (1100, 1100, 4), np.uint8)


def plainly(pixels, width, height, offset):
    values = pixels.astype(np.float32)
    for length in width, height:
        old = values.shape[1]
        centres = ((np.arange(length) + offset) * (old / length) - offset).clip(0, old - 1)
        before = centres.astype(int)
        first, second = values[:, before], values[:, np.minimum(before + 1, old - 1)]
        values = ((second - first) * (centres - before).astype(np.float32)[:, None] + first).swapaxes(0, 1)
    return (values + np.float32(0.5)).astype(np.uint8)


def check(picture, size, channels, resize, half_pixel):
    pixels = NOISE[: picture[1], : picture[0], :channels]
    placement = place(picture, size, resize)
    image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    got = resized(image, placement, antialias=False, half_pixel=half_pixel)
    wanted = plainly(pixels[placement.source.slices], *placement.target[2:], 0.5 * half_pixel)
    assert np.array_equal(got, wanted), (picture, size)


@pytest.mark.parametrize(("channels", "resize", "half_pixel"), list(product([1, 3, 4], Resize, [True, False])))
def test_pictures_of_any_size_grow_and_shrink(channels, resize, half_pixel):
    rng = np.random.default_rng(channels)
    for longest in [4, 40, 400] * 10:
        picture, size = (tuple(each) for each in rng.integers(1, longest, (2, 2)).tolist())
        check(picture, size, channels, resize, half_pixel)


@pytest.mark.parametrize("half_pixel", [True, False])
def test_centres_that_rounding_puts_just_short_of_a_pixel(half_pixel):
    def is_short(length, new_length):
        centres = (np.arange(new_length) + 0.5 * half_pixel) * (length / new_length) - 0.5 * half_pixel
        return (centres % 1 > 1 - 1e-9).any()

    cases = [(old, new) for new in (98, 147, 300) for old in range(new, 1100) if is_short(old, new)]
    assert len(cases) > 10
    for old, new in cases[:: len(cases) // 10]:
        for width, new_width in (old, new), (1001, 294):
            check((width, old), (new_width, new), 3, Resize.STRETCH, half_pixel)
