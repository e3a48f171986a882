"""A window of a recording as a model's input."""

from math import prod
from typing import NamedTuple

import numpy as np

from litesplit.engine.tensors.quantization import is_quantized, stored_as
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Tensor
from litesplit.errors import InputMismatch


class Waveform(NamedTuple):
    """The windows that a predictor takes."""

    sample_rate: int
    channels: int
    # None where the model takes any length.
    frames: int | None
    hop_frames: int | None


def waveform_frames(name: str, tensor: Tensor, channels: int) -> int | None:
    """How many frames the input holds, or None for any number."""
    shape = tensor.declared_shape
    without_batch = shape[1:] if len(shape) > 1 and shape[0] == -1 and max(map(abs, shape[1:])) > 1 else shape
    long_axes = [size for size in without_batch if size != 1]
    long_axes = long_axes[-1:] if set(long_axes) == {-1} else long_axes
    if not long_axes or long_axes[1:] not in ([], [channels]) or tensor.dtype.numpy.kind not in "if" or 0 in shape:
        raise InputMismatch(
            f"Input {name!r} is {tensor.dtype}{list(shape)}, which is no waveform: send its features as .npy."
        )
    return None if long_axes[0] == -1 else max(prod(map(abs, shape)) // channels, 1)


def waveform_input(name: str, samples: Array, tensor: Tensor, channels: int) -> Array:
    """The samples in the input's shape and type, filled up with silence. Channels are interleaved."""
    shape, frames = tensor.declared_shape, waveform_frames(name, tensor, channels)
    wave = samples if samples.ndim == 2 else samples.reshape(-1, 1)
    if wave.shape[1] != channels:
        wave = wave.mean(1, keepdims=True).repeat(channels, 1)
    sizes, flat = [abs(size) for size in shape], wave.reshape(-1)
    if frames is None:
        sizes[len(shape) - 1 - shape[::-1].index(-1)] = -1
    elif len(wave) > frames:
        raise InputMismatch(f"The window has {len(wave):,} frames, but input {name!r} holds {frames:,}: cut it up.")
    else:
        flat = np.pad(flat[: prod(sizes)], (0, max(prod(sizes) - len(flat), 0)))
    is_raw_pcm = tensor.dtype in (DType.INT16, DType.INT32) and not is_quantized(tensor)
    return stored_as(flat.reshape(sizes) * (32768 if is_raw_pcm else 1), tensor)
