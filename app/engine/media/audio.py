"""Decoding a recording block by block and cutting it into windows, so that one of any length takes the same memory."""

import io
import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr

from litesplit.config import Limits
from litesplit.engine.media.formats import File, readable
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, TooLarge

_BLOCK_SAMPLES = 1 << 16
_MAX_CHUNKS = 256
_UNKNOWN_SIZE = b"\xff" * 4


class SoundWindow(NamedTuple):
    """A window of a recording. The last one ends with the recording."""

    # In seconds.
    start: float
    end: float
    samples: Array


def recording_windows(
    file: File, rate: int, channels: int, size: int | None, hop: float, limits: Limits
) -> Iterator[SoundWindow]:
    """The file's `sample_windows`, decoded as they are asked for. A `rate` of 0 keeps the recording's own."""
    blocks = _sample_blocks(file, rate, channels)
    first, rate = next(blocks)
    return sample_windows(chain([first], (block for block, _ in blocks)), rate, channels, size, hop, limits)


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
        raise InputMismatch("The recording is empty: send another.")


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


class _Sequential(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read. That garbles an MP3, and fails in a FLAC that states no length."""

    def seekable(self) -> bool:
        return False


class _InMemory(io.RawIOBase):
    """A buffer as a file. `BytesIO` would copy a view, which for an uploaded hour is over 100 MB."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._content = memoryview(content)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._content))[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._content[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


class _Patched:
    """A file that reads as if it had other bytes at one place."""

    def __init__(self, file: BinaryIO, offset: int, patch: bytes) -> None:
        self._file = file
        self._patch = dict(enumerate(patch, offset))
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int) -> bytes:
        start = self._file.tell()
        content = bytearray(self._file.read(size))
        for position, byte in self._patch.items():
            if 0 <= position - start < len(content):
                content[position - start] = byte
        return bytes(content)


def _stale_size_offset(file: BinaryIO) -> int | None:
    """Where a WAV states too few bytes of samples, as it does if the recorder stopped before finishing the header."""
    length = file.seek(0, io.SEEK_END)
    position = 12

    def chunk_at(offset: int) -> tuple[bytes, int]:
        file.seek(offset)
        return file.read(4), int.from_bytes(file.read(4), "little")

    def is_metadata(offset: int) -> bool:
        name, size = chunk_at(offset)
        is_chunk = re.fullmatch(rb"[\w ]{4}", name) and offset + 8 + size <= length
        return bool(is_chunk) or name.startswith((b"ID3", b"TAG", b"APET"))

    name, riff_size = chunk_at(0)
    for _ in range(_MAX_CHUNKS if name == b"RIFF" else 0):
        name, size = chunk_at(position)
        end = position + 8 + size + size % 2
        if name == b"data":
            is_last = not size or riff_size + 8 <= end
            return position + 4 if is_last and end + 8 <= length and not is_metadata(end) else None
        position = end
    return None


def _finalised(file: BinaryIO) -> Any:
    offset = _stale_size_offset(file)
    file.seek(0)
    # libsndfile cuts a size down to what the file holds.
    return file if offset is None else _Patched(file, offset, _UNKNOWN_SIZE)


def _sample_blocks(file: File, rate: int, channels: int) -> Iterator[tuple[Array, int]]:
    """Blocks of interleaved floats from -1 to 1, each with its rate."""
    source = file.content
    with (
        readable(file.name),
        source.open("rb") if isinstance(source, Path) else io.BufferedReader(_InMemory(source)) as stream,
        _Sequential(_finalised(stream)) as sound,
    ):
        recorded, rate = sound.samplerate, rate or sound.samplerate
        resampler = soxr.ResampleStream(recorded, rate, channels) if rate != recorded else None
        frames = max(int(_BLOCK_SAMPLES * min(recorded / rate, 1)) // max(sound.channels, channels), 1)
        while True:
            block = sound.read(frames, dtype="float32", always_2d=True)
            is_last = not len(block)
            if sound.channels != channels:
                # Several times as quick as `mean` along so short an axis.
                block = (sum(block.T) / sound.channels)[:, None].repeat(channels, 1)
            yield (resampler.resample_chunk(block, last=is_last) if resampler else block).reshape(-1), rate
            if is_last:
                return
