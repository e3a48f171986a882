"""A recording as samples of a model's input."""

from collections.abc import Iterator

import numpy as np

from litesplit.config import Limits
from litesplit.engine.media.audio import Span, recording_windows
from litesplit.engine.options import File, FileOnDisk
from litesplit.engine.tasks.waveforms import waveform_frames, waveform_input
from litesplit.engine.tflite.graph import Tensor


def audio_samples(
    name: str, file: File | FileOnDisk, tensor: Tensor, rate: int, channels: int, hop: float, limits: Limits
) -> Iterator[Span]:
    """The recording's windows in the input's shape and type. The last is filled up with silence."""
    channels = channels or 1
    size = (frames := waveform_frames(name, tensor, channels)) and frames * channels
    for start, end, values in recording_windows(file.name, file.content, rate, channels, size, hop, limits):
        # Pieces for an input of dynamic length are all as long as the first.
        size = size or len(values)
        filled = np.pad(values, (0, size - len(values))) if len(values) < size else values
        yield Span(start, end, waveform_input(name, filled.reshape(-1, channels), tensor, channels))
