"""A predictor's way from a picture to its model's input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from litesplit.engine.options import Resize
from litesplit.engine.results.predictions import Settings
from litesplit.engine.runtime.ops.torch_dtypes import to_numpy, to_torch
from litesplit.engine.tasks.device_pixels import normalized_on_device, resized_on_device
from litesplit.engine.tasks.inputs import Picture
from litesplit.engine.tasks.pixels import LEVELS, MODES, image_layout, level_table
from litesplit.engine.tasks.ports import Port
from litesplit.engine.tasks.resizing import Placement, place, resized
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, InvalidSettings

# A larger picture is shrunk on the host, since it would take hundreds of megabytes on the device.
_MAX_DEVICE_PIXELS = 1 << 24


@dataclass(frozen=True, slots=True)
class Unresized:
    """A picture that waits to be resized on the device."""

    pixels: Array
    placement: Placement

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


class PictureInput:
    def __init__(self, port: Port, settings: Settings, padding: int, has_mask_channel: bool) -> None:
        """With `has_mask_channel`, a fourth channel is the last frame's mask, which a single picture leaves at 0."""
        self.port, self.layout, self.padding = port, image_layout(port.name, port.tensor), padding
        self.resize, self.antialias = settings.resize or Resize.STRETCH, bool(settings.antialias)
        self.half_pixel = settings.half_pixel is not False
        try:
            self.table = level_table(port.name, port.tensor, settings.mean or (), settings.std or ())
        except InputMismatch as error:
            raise InvalidSettings(str(error)) from error
        if has_mask_channel and self.layout.channels == 4:
            self.table[:, 3] = self.table[0, 3]
        self.is_raw = self.table.dtype == np.uint8 and bool((self.table == LEVELS).all())
        self.is_uniform = bool((self.table == self.table[:, :1]).all())

    def prepare(self, picture: Picture, for_device: bool) -> tuple[Array | Unresized, Placement]:
        """The input, or the picture for `on_device`, and where the picture as sent lies in the input."""
        image = _as_image(picture.pixels)
        image = image if image.mode == (mode := MODES[self.layout.channels]) else image.convert(mode)
        size = self.layout.size_for(picture.size or image.size)
        placement, as_sent = (place(each, size, self.resize) for each in (image.size, picture.size or image.size))
        # torch resizes from the pixels' centres only.
        if for_device and self.half_pixel and image.width * image.height <= _MAX_DEVICE_PIXELS:
            return Unresized(np.atleast_3d(np.array(image)), placement), as_sent
        values = resized(image, placement, self.antialias, self.padding, self.half_pixel)
        if not self.is_uniform:
            values = np.stack([column.take(values[..., i]) for i, column in enumerate(self.table.T)], -1)
        elif not self.is_raw:
            values = self.table[:, 0].take(values)
        return self.layout.arranged(values), as_sent

    def on_device(self, pictures: Sequence[Unresized], device: torch.device) -> list[torch.Tensor]:
        """The values for each picture, as height by width by channels."""
        table = to_torch(self.table).to(device)
        fitted = (
            resized_on_device(torch.from_numpy(each.pixels).to(device), each.placement, self.antialias, self.padding)
            for each in pictures
        )
        return [normalized_on_device(pixels, table) for pixels in fitted]

    def finished(self, pictures: Sequence[Unresized], device: torch.device) -> list[Array]:
        """The inputs, computed on the device. They come back, since a captured graph is fed from the host."""
        values = self.on_device(pictures, device)
        return [self.layout.arranged(to_numpy(each.cpu(), self.port.tensor.dtype)) for each in values]


def _as_image(pixels: Image.Image | Array) -> Image.Image:
    if not isinstance(pixels, Image.Image):
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputMismatch(
                f"The picture is {pixels.dtype}{list(pixels.shape)}: give uint8, as height by width by channels."
            )
        pixels = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if 0 in pixels.size:
        raise InputMismatch("The picture has no pixels: send another.")
    return pixels
