"""Decoded inputs, which a predictor takes."""

from collections.abc import Mapping
from typing import NamedTuple

from PIL import Image

from litesplit.engine.tflite.dtypes import Array


class Picture(NamedTuple):
    # Upright. An array is uint8, as height by width, with perhaps 1, 3 or 4 channels.
    pixels: Image.Image | Array
    # The width and height as sent, where it was decoded smaller.
    size: tuple[int, int] | None = None


class AudioWindow(NamedTuple):
    # From -1 to 1 at the model's rate, as frames, or frames by channels.
    samples: Array
    start: float
    end: float


# An array, or arrays by name, are the model's own tensors.
Decoded = Picture | AudioWindow | str | Array | Mapping[str, Array]
