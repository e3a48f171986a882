"""Cutting a recording into windows as it is decoded, so that one of any length takes the same memory."""

from collections.abc import Iterator
from itertools import chain, count, groupby
from typing import NamedTuple

import numpy as np
import soxr

from litesplit.config import Limits
from litesplit.engine.media.formats import File, readable
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, TooLarge, UnreadableFile

_RESAMPLED_AT_ONCE = 1 << 16


class SoundWindow(NamedTuple):
    """A window of a recording. The last one ends with the recording."""

    # In seconds.
    start: float
    end: float
    samples: Array


def recording_windows(
    file: File, rate: int, channels: int, size: int | None, hop: float, limits: Limits
) -> Iterator[SoundWindow]:
    """The file's `sample_windows`, decoded as they are asked for. A `rate` of 0 keeps the recording's own.

    A recording with a damaged stretch gives all its windows, and then raises.
    """
    # PyAV takes 16 MB and 25 ms to import, and only recordings need it.
    from litesplit.engine.media.audio_decoder import AudioDecoder

    decoder = AudioDecoder(file)
    blocks = decoder.blocks()
    if first := next(blocks, None):
        rate = rate or first[1]
        fitted = _fitted(file.name, chain([first], blocks), rate, channels)
        yield from sample_windows(fitted, rate, channels, size, hop, limits)
    if decoder.damaged_at is not None:
        raise UnreadableFile(
            f"The file {file.name[-120:]!r} is damaged or cut off at {decoder.damaged_at:.1f} s, so some of its sound "
            "is missing: get it again, or convert it to WAV to take it as it is."
        )
    if not first:
        raise _empty()


def _fitted(file_name: str, blocks: Iterator[tuple[Array, int]], rate: int, channels: int) -> Iterator[Array]:
    """The blocks at this rate and with these channels, interleaved. Their own rate changes where files were joined."""
    with readable(file_name):
        for recorded, alike in groupby(blocks, lambda each: each[1]):
            mixed = (_mixed(block, channels) for block, _ in alike)
            for block in mixed if recorded == rate else _resampled(mixed, recorded, rate, channels):
                yield block.reshape(-1)


def _mixed(block: Array, channels: int) -> Array:
    if block.shape[1] == channels:
        return block
    # Several times as quick as `mean` along so short an axis.
    return np.asarray(sum(block.T) / block.shape[1])[:, None].repeat(channels, 1)


def _resampled(blocks: Iterator[Array], recorded: int, rate: int, channels: int) -> Iterator[Array]:
    resampler = soxr.ResampleStream(recorded, rate, channels)
    step = max(_RESAMPLED_AT_ONCE * recorded // rate // channels, 1)
    for block in blocks:
        for first in range(0, len(block), step):
            yield resampler.resample_chunk(np.ascontiguousarray(block[first : first + step]))
    yield resampler.resample_chunk(np.empty((0, channels), np.float32), last=True)


def _empty() -> InputMismatch:
    return InputMismatch("The recording is empty: send another.")


def sample_windows(
    blocks: Iterator[Array], rate: int, channels: int, size: int | None, hop: float, limits: Limits
) -> Iterator[SoundWindow]:
    """Windows of `size` interleaved samples, or fewer in the last. One starts every `hop` seconds, or where one ends.

    With no `size`, there is one window of the whole recording, or pieces of `hop` seconds.
    """
    if 0 < hop * rate < 1:
        raise InputMismatch(f"A hop of {hop:g} s is less than one sample at {rate} Hz: give a longer one.")
    # No recording is as long as this, and a longer hop could overflow.
    step = min(hop * rate, 2.0**53)
    most = limits.max_request_bytes
    start = None
    length = size or min(round(step) * channels or most + 1, most + 1)
    starts = (round(n * step) * channels for n in count()) if hop and size else count(0, length)
    for start, values in _cut(blocks, starts, length):
        if not size and len(values) > most:
            raise TooLarge(
                "The model takes a recording whole, and this one unfolds past four times "
                f"{limits.named('max_request_bytes')}: give hop, to cut it into pieces of so many seconds."
            )
        yield SoundWindow(start / channels / rate, (start + len(values)) / channels / rate, values)
    if start is None:
        raise _empty()


def _cut(blocks: Iterator[Array], starts: Iterator[int], size: int) -> Iterator[tuple[int, Array]]:
    """Each start, with the `size` values from there on or as many as are left, until all have been in a window."""
    # `held` has the values from `offset` up to `read`, and those before `covered` have been in a window.
    held = np.empty(0, np.float32)
    offset = read = covered = 0
    for start in starts:
        parts = [held]
        while read < start + size and (block := next(blocks, None)) is not None:
            if read <= start:
                parts, offset = [], read
            parts.append(block)
            read += len(block)
        if read <= max(start, covered):
            return
        held, offset = (np.concatenate(parts) if len(parts) > 1 else parts[0])[start - offset :], start
        covered = start + size
        yield start, held[:size]
