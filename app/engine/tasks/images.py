"""An image as one sample of a model's input."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from litesplit.config import Limits
from litesplit.engine.dtypes import Array, DType
from litesplit.engine.graph import Tensor
from litesplit.engine.tasks.values import stored_as
from litesplit.errors import InputMismatch, TooLarge

# Some of Pillow's other formats start outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# `Limits.max_image_pixels` replaces Pillow's limit.
Image.MAX_IMAGE_PIXELS = None
warnings.filterwarnings("ignore", module=r"PIL\.")


def open_image(content: bytes, limits: Limits) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > limits.max_image_pixels:
        raise TooLarge(
            f"The image has {image.width} by {image.height} pixels, past {limits.named('max_image_pixels')}: shrink it."
        )
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    # Pillow would clip 16-bit grey, not scale it.
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode.startswith("I") else image


def _layout(name: str, tensor: Tensor) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether channels come first."""
    shape = tensor.declared_shape
    has_batch = shape[:1] in ((1,), (-1,))
    if len(shape) == 2 and not has_batch:
        return *shape, 1, False
    if len(shape) == 3 or (len(shape) == 4 and has_batch):
        first, second, last = shape[-3:]
        if last in _MODES:
            return first, second, last, False
        if first in _MODES or (len(shape) == 3 and has_batch):
            return second, last, abs(first), True
    raise InputMismatch(
        f"Input {name!r} has the shape {list(shape)}, which is not that of one image with 1, 3 or 4 channels: "
        "send it as .npy."
    )


def image_sample(name: str, image: Image.Image, tensor: Tensor, mean: Sequence[float], std: Sequence[float]) -> Array:
    height, width, channels, channels_first = _layout(name, tensor)
    size = image.width if width == -1 else width, image.height if height == -1 else height
    pixels = np.asarray(image.convert(_MODES[channels]).resize(size, Image.Resampling.BILINEAR))
    values = _scaled(name, pixels.reshape(size[1], size[0], channels), tensor, mean, std)
    values = values.transpose(2, 0, 1) if channels_first else values
    rank = len(tensor.shape)
    return np.ascontiguousarray(values[None] if rank == 4 else values[..., 0] if rank == 2 else values)


def _scaled(name: str, pixels: Array, tensor: Tensor, mean: Sequence[float], std: Sequence[float]) -> Array:
    if tensor.dtype.numpy.kind not in "iufV":
        raise InputMismatch(f"Input {name!r} has the type {tensor.dtype}, which cannot hold pixels: send it as .npy.")
    if not mean or not std:
        if tensor.dtype is DType.INT8:
            return (pixels.astype(np.int16) - 128).astype(np.int8)
        if tensor.dtype is DType.UINT8 or (tensor.dtype.numpy.kind in "iu" and not tensor.quantization):
            return pixels.astype(tensor.dtype.numpy)
        raise InputMismatch(
            f"Input {name!r} is {tensor.dtype}, and the model has no metadata that says how to scale pixels: give "
            "mean and std, such as 127.5 and 127.5 for -1 to 1, or 0 and 255 for 0 to 1."
        )
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]} or 0 in std:
        raise InputMismatch(
            f"Input {name!r} has {pixels.shape[-1]} channel(s), but mean is {list(mean[:8])} and std is "
            f"{list(std[:8])}: give one value or one for each channel, and no std of 0."
        )
    with np.errstate(all="ignore"):
        return stored_as((pixels - np.array(mean, np.float32)) / np.array(std, np.float32), tensor)
