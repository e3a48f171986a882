"""A recording as a model's input, one window at a time."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from litesplit.config import Limits
from litesplit.engine.media.audio import SoundWindow, recording_windows, sample_windows
from litesplit.engine.media.formats import File
from litesplit.engine.tasks.ports import Port, waveform_frames
from litesplit.engine.tasks.settings import MAX_SAMPLE_RATE, Settings
from litesplit.engine.tensors.quantization import is_quantized, stored_as
from litesplit.engine.tflite.dtypes import Array, DType


class Sound(NamedTuple):
    """A recording in memory: one channel of floats from -1 to 1, at the model's rate."""

    samples: Array


def stated_rate(port: Port) -> dict[str, int]:
    """The metadata's sample rate, where it has a valid one."""
    rate = port.metadata.sample_rate
    return {"sample_rate": rate} if 0 < rate <= MAX_SAMPLE_RATE else {}


def input_windows(port: Port, given: File | Sound, settings: Settings, limits: Limits) -> Iterator[SoundWindow]:
    """The recording's windows in the input's shape and type. The last is filled up with silence.

    With no `sample_rate`, a file is taken at its own.
    """
    frames, channels = waveform_frames(port), port.channels
    size = frames and frames * channels
    rate, hop = settings.sample_rate or 0, settings.hop or 0
    if isinstance(given, File):
        windows = recording_windows(given, rate, channels, size, hop, limits)
    else:
        blocks = iter([given.samples.astype(np.float32).repeat(channels)])
        windows = sample_windows(blocks, rate, channels, size, hop, limits)
    shape = [abs(length) for length in port.shape]
    is_raw_pcm = port.tensor.dtype in (DType.INT16, DType.INT32) and not is_quantized(port.tensor)
    length = frames and prod(shape)
    if not frames:
        shape[len(shape) - 1 - port.shape[::-1].index(-1)] = -1
    for start, end, values in windows:
        # Pieces for an input of dynamic length are all as long as the first.
        length = length or len(values)
        filled = np.pad(values[:length], (0, max(length - len(values), 0))).reshape(shape)
        yield SoundWindow(start, end, stored_as(filled * (32768 if is_raw_pcm else 1), port.tensor))
