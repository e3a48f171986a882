"""Decoding sound with FFmpeg, through PyAV, a block at a time."""

from collections.abc import Iterator
from itertools import groupby

import av
import numpy as np
from av.container import InputContainer

from litesplit.engine.media.audio_parts import parts
from litesplit.engine.media.containers import container_of, opened_file
from litesplit.engine.media.formats import START_BYTES, File, format_of, readable
from litesplit.engine.tflite.dtypes import Array

_BLOCK_SAMPLES = 1 << 16
# The other formats count their packets, and so show no gap.
_WITH_TIMESTAMPS = "ogg", "flac", "mov", "matroska"
# In the others a gap may be a pause.
_WITHOUT_GAPS = "ogg", "flac"
# The others' lengths are estimates, or stale.
_WITH_LENGTH = "flac", "mov"
# These have no container, so any tag before or after the sound reaches the decoder as packets that it refuses.
_BARE = "mp3", "aac"
# So many packets in a row show that the sound goes on. Fewer may be a tag's picture, which decodes by chance.
_SOUND_PACKETS = 10
# A splice loses a packet or two, and timestamps and lengths are off by as much.
_NEGLIGIBLE_SECONDS = 0.1
_MAX_GAP_SECONDS = 600


class AudioDecoder:
    """One pass over a file's sound."""

    def __init__(self, file: File) -> None:
        self._file = file
        # How much has been decoded, and where sound was first found missing.
        self._seconds = 0.0
        self.damaged_at: float | None = None

    def blocks(self) -> Iterator[tuple[Array, int]]:
        """Floats from -1 to 1, as frames by channels, each block with its rate."""
        found = format_of(self._file.read(START_BYTES))
        assert found and found.demuxer
        with readable(self._file.name, av.FFmpegError), opened_file(self._file) as (read_at, length):
            for part in parts(found.name, read_at, length):
                with container_of(part, found.demuxer) as container:
                    yield from _gathered(self._timed_frames(container))

    def _timed_frames(self, container: InputContainer) -> Iterator[av.AudioFrame]:
        """The frames, with silence in each gap between their timestamps, so that later times stay true."""
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise ValueError("it holds no sound that can be decoded, so send a recording")
        stream = container.streams.audio[0]
        demuxer = container.format.name.partition(",")[0]
        began = self._seconds
        expected = None
        for frame in self._frames(container, demuxer):
            seconds = frame.samples / frame.sample_rate
            if demuxer in _WITH_TIMESTAMPS and (time := frame.time) is not None:
                if expected is not None and (gap := time - expected) > _NEGLIGIBLE_SECONDS:
                    if demuxer in _WITHOUT_GAPS or gap > _MAX_GAP_SECONDS:
                        self._note_damage(self._seconds)
                    if gap <= _MAX_GAP_SECONDS:
                        yield from _silence(round(gap * frame.sample_rate), frame.sample_rate)
                        self._seconds += gap
                expected = time + seconds
            self._seconds += seconds
            yield frame
        stated = float((stream.duration or 0) * (stream.time_base or 0)) if demuxer in _WITH_LENGTH else 0
        if stated > self._seconds - began + 5 * _NEGLIGIBLE_SECONDS:
            self._note_damage(self._seconds)

    def _frames(self, container: InputContainer, demuxer: str) -> Iterator[av.AudioFrame]:
        """The frames of each packet that decodes. Any others are noted as damage."""
        began = self._seconds
        decoded_bytes = lost_bytes = in_a_row = 0
        lost_at = 0.0
        for packet in container.demux(container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if demuxer not in _BARE:
                    self._note_damage(self._seconds)
                elif decoded_bytes:
                    lost_at = lost_at if lost_bytes else self._seconds
                    lost_bytes += packet.size
                in_a_row = 0
                continue
            yield from frames
            decoded_bytes += packet.size
            in_a_row += 1
            if lost_bytes and in_a_row == _SOUND_PACKETS:
                if lost_bytes / decoded_bytes * (self._seconds - began) > _NEGLIGIBLE_SECONDS:
                    self._note_damage(lost_at)
                lost_bytes = 0

    def _note_damage(self, seconds: float) -> None:
        self.damaged_at = seconds if self.damaged_at is None else self.damaged_at


def _silence(samples: int, rate: int) -> Iterator[av.AudioFrame]:
    for left in range(samples, 0, -_BLOCK_SAMPLES):
        frame = av.AudioFrame.from_ndarray(np.zeros((1, min(left, _BLOCK_SAMPLES)), np.float32), "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _gathered(frames: Iterator[av.AudioFrame]) -> Iterator[tuple[Array, int]]:
    """The frames in larger blocks, since one holds only some milliseconds."""
    for (rate, _, layout), alike in groupby(frames, lambda x: (x.sample_rate, x.format.name, x.layout)):
        fifo = av.AudioFifo()
        full = _BLOCK_SAMPLES // layout.nb_channels
        for frame in alike:
            frame.pts = None
            fifo.write(frame)
            if fifo.samples >= full and (block := fifo.read()):
                yield _floats(block), rate
        if block := fifo.read():
            yield _floats(block), rate


def _floats(frame: av.AudioFrame) -> Array:
    stored = frame.to_ndarray()
    values = (stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)).astype(np.float32)
    if stored.dtype.kind in "iu":
        values *= np.float32(2.0 ** (1 - 8 * stored.itemsize))
        if stored.dtype.kind == "u":
            values -= 1
    return values
