"""A picture as a model's input."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from litesplit.engine.media.image import Picture, Size
from litesplit.engine.tasks.ports import MODES, Port, image_layout
from litesplit.engine.tasks.resizing import Placement, padded, place, resized
from litesplit.engine.tasks.settings import Resize, Settings
from litesplit.engine.tensors.quantization import dequantized, is_quantized, stored_as
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.errors import InputMismatch

_LEVELS = np.arange(256, dtype=np.uint8)[:, None]
# How many times wider or narrower than its 256 codes a scaling may spread an 8-bit input's pixels.
_MAX_SPREAD = 4
# In codes. The means of ImageNet lie 14 below grey.
_NEAR_ZERO = 32


class PictureInput:
    """Fits and scales pictures for one input. Raises `InputMismatch` if the input or the settings allow none."""

    def __init__(self, port: Port, settings: Settings, padding: int = 0, has_mask_channel: bool = False) -> None:
        """With `has_mask_channel`, a fourth channel is the last frame's mask, which a single picture leaves at 0."""
        self._layout = image_layout(port)
        self._settings = settings
        self._padding = padding
        self._table = _level_table(port, settings.mean or (), settings.std or ())
        self._keeps_alpha = self._layout.channels == 4 and not has_mask_channel
        if self._layout.channels == 4 and has_mask_channel:
            self._table[:, 3] = self._table[0, 3]
        self._is_raw = self._table.dtype == np.uint8 and bool((self._table == _LEVELS).all())
        self._is_uniform = bool((self._table == self._table[:, :1]).all())
        # Computing a float32 again is quicker than looking it up.
        self._is_computed = self._table.dtype == np.float32 and (self._layout.channels != 4 or not has_mask_channel)

    def __call__(self, picture: Picture) -> tuple[Array, Placement]:
        """The input, and where the picture lies in it."""
        if 0 in picture.size:
            raise InputMismatch("The picture has no pixels: send another.")
        settings = self._settings
        mode = MODES[self._layout.channels]
        image, size, to_srgb = picture if self._keeps_alpha else picture.opaque()
        image = image if image.mode == mode or to_srgb else image.convert(mode)
        placement = place(size, self._layout.size_for(size), settings.resize or Resize.STRETCH)
        values = resized(image, placement, bool(settings.antialias), settings.half_pixel is not False)
        if to_srgb:
            values = np.atleast_3d(np.asarray(to_srgb(Image.fromarray(values)).convert(mode)))
        values = padded(values, placement, self._padding)
        if self._is_computed:
            values = _scaled(values, settings.mean or (), settings.std or ())
        elif not self._is_uniform:
            values = np.stack([column.take(values[..., i]) for i, column in enumerate(self._table.T)], -1)
        elif not self._is_raw:
            values = self._table[:, 0].take(values)
        return self._layout.arranged(values), placement


def least_size(port: Port) -> Size | None:
    """The size to which a picture may be reduced as it is decoded, or None unless the input has a fixed one."""
    with suppress(InputMismatch):
        return image_layout(port).fixed_size
    return None


def _scaled(pixels: Array, mean: Sequence[float], std: Sequence[float]) -> Array:
    """`(pixels - mean) / std` in float32, with the channels along the last axis."""
    # With the channels flattened into the rows, NumPy's inner loops are long.
    values = pixels.astype(np.float32).reshape(len(pixels), -1)
    with np.errstate(all="ignore"):
        values -= _along_row(mean, values.shape[1])
        values /= _along_row(std, values.shape[1])
    return values.reshape(pixels.shape)


def _along_row(by_channel: Sequence[float], length: int) -> Array:
    values = np.array(by_channel, np.float32)
    return values if len(values) == 1 else np.tile(values, length // len(values))


def stated_scaling(port: Port) -> dict[str, Sequence[float]]:
    """The metadata's mean and std, where they hold.

    LiteRT's task library gives a uint8 input raw pixels whatever the metadata says, so many files state values there
    that their quantisation contradicts. Most often they state 0 and 1, to mean "leave the pixels alone".
    """
    mean, std = port.metadata.mean, port.metadata.std
    fits = {len(mean), len(std)} <= {1, image_layout(port).channels}
    if not fits or not np.isfinite([*mean, *std]).all() or min(map(abs, std)) < 1:
        return {}
    if port.tensor.dtype is DType.UINT8:
        holds = not _is_identity(mean, std) and bool((_level_table(port, mean, std) == _LEVELS).all())
    else:
        holds = port.tensor.dtype is not DType.INT8 or 1 / _MAX_SPREAD < _spread(port, std) < _MAX_SPREAD
    return {"mean": mean, "std": std} if holds else {}


def check_scaling(port: Port, mean: Sequence[float], std: Sequence[float]) -> None:
    if bool(mean) != bool(std):
        raise InputMismatch("Only one of mean and std is known: give both.")
    if mean and not {len(mean), len(std)} <= {1, channels := image_layout(port).channels}:
        raise InputMismatch(
            f"Input {port.name!r} has {channels} channel(s), but mean is {list(mean)} and std is {list(std)}: "
            "give one value, or one for each channel."
        )


def _level_table(port: Port, mean: Sequence[float], std: Sequence[float]) -> Array:
    """The input's value for each level of a pixel, with a column for each channel."""
    tensor = port.tensor
    levels = _LEVELS.repeat(image_layout(port).channels, 1)
    if tensor.dtype.numpy.kind not in "iufV":
        raise InputMismatch(
            f"Input {port.name!r} has the type {tensor.dtype}, which cannot hold pixels: send it as .npy."
        )
    check_scaling(port, mean, std)
    is_8_bit = tensor.dtype in (DType.UINT8, DType.INT8)
    if mean and not (is_8_bit and _is_identity(mean, std) and _spread(port, std) > _MAX_SPREAD):
        with np.errstate(all="ignore"):
            table = stored_as(_scaled(levels, mean, std), tensor)
        # Normalising by 127.5 and quantising by 128 is meant to change nothing, and would move half the levels by one.
        return levels if table.dtype == np.uint8 and np.abs(table.astype(int) - levels).max() <= 1 else table
    if tensor.dtype is DType.INT8 and not mean and not port.metadata.is_image and not _spans_pixels(port):
        low, high = dequantized(np.array([-128, 127]), tensor)
        raise InputMismatch(
            f"Input {port.name!r} holds values from {low:.3g} to {high:.3g}, which are no usual range of pixels: give "
            "mean and std, or send features such as a spectrogram as .npy."
        )
    if tensor.dtype is DType.INT8:
        return (levels.astype(np.int16) - 128).astype(np.int8)
    if is_8_bit or (tensor.dtype.numpy.kind in "iu" and not tensor.quantization):
        return levels.astype(tensor.dtype.numpy)
    raise InputMismatch(
        f"Input {port.name!r} is {tensor.dtype}, and the model has no metadata that says how to scale pixels: give "
        "mean and std, such as 127.5 and 127.5 for -1 to 1, or 0 and 255 for 0 to 1."
    )


def _spans_pixels(port: Port) -> bool:
    """Whether an int8 input has its zero where a scaling of pixels puts it: at black, or near grey."""
    affine = port.tensor.quantization
    zero = int(affine.zero_point[0]) if affine and len(affine.zero_point) == len(affine.scale) == 1 else 0
    return zero <= _NEAR_ZERO - 128 or abs(zero) <= _NEAR_ZERO


def _is_identity(mean: Sequence[float], std: Sequence[float]) -> bool:
    return set(mean) == {0} and set(std) == {1}


def _spread(port: Port, std: Sequence[float]) -> float:
    """How many of the input's codes lie between two levels of a pixel."""
    affine = port.tensor.quantization if is_quantized(port.tensor) else None
    with np.errstate(all="ignore"):
        return float(abs(1 / np.mean(std) / (affine.scale[0] if affine else 1)))
