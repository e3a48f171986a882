"""A recording as samples of a model's input."""

import io

import numpy as np
import soundfile
import soxr

from litesplit.config import Limits
from litesplit.engine.dtypes import Array, DType
from litesplit.engine.graph import Tensor
from litesplit.engine.tasks.values import is_quantized, stored_as
from litesplit.errors import InputMismatch, TooLarge


def is_audio(content: bytes) -> bool:
    return content[8:12] == b"WAVE"


def audio_samples(name: str, content: bytes, tensor: Tensor, rate: int, channels: int, limits: Limits) -> Array:
    """Windows of the input's length, along a new axis. The last is filled up with silence."""
    shape, channels = tensor.declared_shape, channels or 1
    without_batch = shape[1:] if len(shape) > 1 and shape[0] == -1 and max(map(abs, shape[1:])) > 1 else shape
    long_axes = [size for size in without_batch if size != 1]
    long_axes = long_axes[-1:] if set(long_axes) == {-1} else long_axes
    if not long_axes or long_axes[1:] not in ([], [channels]) or tensor.dtype.numpy.kind not in "if" or 0 in shape:
        raise InputMismatch(
            f"Input {name!r} is {tensor.dtype}{list(shape)}, which is no waveform: send its features as .npy."
        )
    wave, recorded_rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    if not len(wave):
        raise InputMismatch(f"The recording for input {name!r} is empty: send another.")
    if len(wave) * max((rate or recorded_rate) / recorded_rate, 1) * channels * 4 > 4 * limits.max_request_bytes:
        raise TooLarge(f"The recording unfolds past four times {limits.named('max_request_bytes')}: cut it up.")
    if wave.shape[1] != channels:
        wave = wave.mean(1, keepdims=True).repeat(channels, 1)
    flat = (soxr.resample(wave, recorded_rate, rate) if rate not in (0, recorded_rate) else wave).reshape(-1)
    if long_axes[0] == -1:
        last_free = len(shape) - 1 - shape[::-1].index(-1)
        windows = flat.reshape(1, *(size if axis == last_free else abs(size) for axis, size in enumerate(shape)))
    else:
        fixed = [abs(size) for size in shape]
        windows = np.pad(flat, (0, -len(flat) % int(np.prod(fixed)))).reshape(-1, *fixed)
    is_raw_pcm = tensor.dtype in (DType.INT16, DType.INT32) and not is_quantized(tensor)
    return stored_as(windows * 32768 if is_raw_pcm else windows, tensor)
