"""What segmentation and image to image share: an output with values for each pixel."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from litesplit.engine.tasks.ports import Port, image_layout
from litesplit.engine.tflite.dtypes import Array


class PixelMap(NamedTuple):
    port: Port
    channels: int
    channels_first: bool
    # Its width over the input's, or 1 where either is dynamic.
    magnification: float

    def values(self, output: Array) -> Array:
        """As height by width by channels."""
        if output.ndim == 3:
            return output[0, ..., None]
        return np.asarray(np.moveaxis(output[0], 0 if self.channels_first else -1, -1))


def pixel_map(port: Port, picture: Port) -> PixelMap | None:
    """The output as a map of the picture, or None unless it has the input's proportions."""
    layout = image_layout(picture)
    shape = port.shape
    if len(shape) not in (3, 4) or shape[0] not in (1, -1) or not port.is_numeric:
        return None
    readings = [(*shape[1:], 1, False)] if len(shape) == 3 else [(*shape[1:], False), (*shape[2:], shape[1], True)]
    for height, width, channels, channels_first in readings[:: -1 if layout.channels_first else 1]:
        if channels < 1 or 1 in (height, width) or 0 in (height, width):
            continue
        if -1 in (height, width, layout.height, layout.width):
            return PixelMap(port=port, channels=channels, channels_first=bool(channels_first), magnification=1)
        if abs(height - width * layout.height / layout.width) <= 1:
            return PixelMap(
                port=port, channels=channels, channels_first=bool(channels_first), magnification=width / layout.width
            )
    return None


def png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=3)
    return file.getvalue()
