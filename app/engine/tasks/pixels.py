"""A decoded picture as one sample of a model's input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from litesplit.engine.options import Files
from litesplit.engine.tasks.resizing import Size, place, resized
from litesplit.engine.tensors.quantization import is_quantized, stored_as
from litesplit.engine.tflite.dtypes import Array, DType, Shape
from litesplit.engine.tflite.graph import Tensor
from litesplit.engine.tflite.metadata import TensorMetadata
from litesplit.errors import InputMismatch
from litesplit.system.memory import PROCESS_MEMORY

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LEVELS = np.arange(256, dtype=np.uint8)[:, None]
# How far from the ends of a uint8 input's range black and white may land. ImageNet's channels differ by up to 20.
_CODE_SLACK = 32
# For each value of an input that is made from a picture: its pixel, and the copies that scaling it takes.
_SCALING_BYTES = 16


class ImageLayout(NamedTuple):
    # -1 where the input takes any.
    height: int
    width: int
    channels: int
    channels_first: bool
    rank: int

    def size_for(self, picture: Size) -> Size:
        """The input's width and height for a picture of that size. Raises if there is no memory for such an input."""
        width = picture[0] if self.width == -1 else self.width
        height = picture[1] if self.height == -1 else self.height
        PROCESS_MEMORY.require(
            _SCALING_BYTES * width * height * self.channels, f"An input of {width} by {height} pixels"
        )
        return width, height

    def size_of(self, shape: Shape) -> Size:
        """The width and height of an array in this layout."""
        height, width = shape[-2:] if self.channels_first or self.rank == 2 else shape[-3:-1]
        return width, height

    def arranged(self, values: Array) -> Array:
        """The input, from values as height by width by channels."""
        values = values.transpose(2, 0, 1) if self.channels_first else values
        return np.ascontiguousarray(values[None] if self.rank == 4 else values[..., 0] if self.rank == 2 else values)


def image_layout(name: str, tensor: Tensor) -> ImageLayout:
    shape = tensor.declared_shape
    has_batch = shape[:1] in ((1,), (-1,))
    if len(shape) == 2 and not has_batch:
        return ImageLayout(*shape, 1, False, 2)
    if len(shape) == 3 or (len(shape) == 4 and has_batch):
        first, second, last = shape[-3:]
        if last in MODES:
            return ImageLayout(first, second, last, False, len(shape))
        if first in MODES or (len(shape) == 3 and has_batch):
            return ImageLayout(second, last, abs(first), True, len(shape))
    raise InputMismatch(
        f"Input {name!r} has the shape {list(shape)}, which is not that of one image with 1, 3 or 4 channels: "
        "send it as .npy."
    )


def pixel_scaling(
    tensor: Tensor, metadata: TensorMetadata, mean: Sequence[float], std: Sequence[float]
) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and std to apply: the given ones, or else the metadata's. Both are empty for raw pixels.

    LiteRT's task library gives a uint8 input raw pixels whatever the metadata says, so many files state values there
    that their quantisation contradicts. Most often they state 0 and 1, to mean "leave the pixels alone".
    """
    is_given = bool(mean and std)
    mean, std = (mean, std) if is_given else (metadata.mean, metadata.std)
    if tensor.dtype not in (DType.UINT8, DType.INT8) or not mean or not std or 0 in std:
        return mean, std
    affine = tensor.quantization if is_quantized(tensor) else None
    scale, zero = (affine.scale[0], next(iter(affine.zero_point), 0)) if affine else (np.float32(1), 0)
    with np.errstate(all="ignore"):
        black, white = ((pixel - np.mean(mean)) / np.mean(std) / scale + zero for pixel in (0, 255))
        is_identity, span = set(mean) == {0} and set(std) == {1}, abs(white - black)
    if is_given:
        is_raw = is_identity and span > 4 * 255
    elif tensor.dtype is DType.UINT8:
        is_raw = is_identity or max(abs(black), abs(white - 255)) > _CODE_SLACK
    else:
        is_raw = not 255 / 4 < span < 4 * 255
    return ((), ()) if is_raw else (mean, std)


def level_table(name: str, tensor: Tensor, mean: Sequence[float], std: Sequence[float]) -> Array:
    """The input's value for each level of a pixel, with a column for each channel."""
    levels = LEVELS.repeat(image_layout(name, tensor).channels, 1)
    table = _scaled(name, levels, tensor, *pixel_scaling(tensor, TensorMetadata(), mean, std))
    # Normalising by 127.5 and quantising by 128 is meant to change nothing, and would move half the levels by one.
    is_raw = table.dtype == np.uint8 and np.abs(table.astype(int) - levels).max() <= 1
    return levels if is_raw else table


def stated_scaling(name: str, tensor: Tensor, metadata: TensorMetadata) -> dict[str, Sequence[float]]:
    """The metadata's mean and std, where they hold. On a phone a uint8 input gets raw pixels whatever they are."""
    mean, std = pixel_scaling(tensor, metadata, (), ())
    fits = {len(mean), len(std)} <= {1, image_layout(name, tensor).channels}
    if not fits or not np.isfinite([*mean, *std]).all() or min(map(abs, std)) < 1:
        return {}
    is_overruled = tensor.dtype is DType.UINT8 and (level_table(name, tensor, mean, std) != LEVELS).any()
    return {} if is_overruled else {"mean": mean, "std": std}


def image_sample(name: str, image: Image.Image, tensor: Tensor, metadata: TensorMetadata, given: Files) -> Array:
    layout = image_layout(name, tensor)
    placement = place(image.size, layout.size_for(image.size), given.resize)
    pixels = resized(image.convert(MODES[layout.channels]), placement, given.antialias)
    return layout.arranged(_scaled(name, pixels, tensor, *pixel_scaling(tensor, metadata, given.mean, given.std)))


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
