"""Decoding video with FFmpeg, through PyAV, and noticing what is missing from it."""

import re
from collections.abc import Iterator
from math import inf
from typing import Any

import av
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from litesplit.config import Limits
from litesplit.engine.media.audio_parts import Part
from litesplit.engine.media.containers import container_of, opened_file
from litesplit.engine.media.formats import START_BYTES, File, format_of, readable
from litesplit.engine.media.image import check_pixels
from litesplit.engine.media.video import Damage, Frame
from litesplit.system.memory import PROCESS_MEMORY
from litesplit.system.threads import usable_cores

# Each holds frames of its own, and several videos may be open at once.
_MAX_THREADS = 4
# For each pixel: the frames that others refer to, and the copies in RGB.
_DECODING_BYTES = 48
# A stated length may be off by so much.
_NEGLIGIBLE_SECONDS = 0.25
# The readers of these step over bytes that they cannot parse, and raise nothing. Less than so many is a header.
_RESYNCING, _HEADER_BYTES = ("matroska", "avi"), 256
# The end of a frame, or of the file before some junk. The decoder of GIFs does not mind a frame that is cut short.
_GIF_END = re.compile(rb"\0(;|\Z)")


class VideoDecoder:
    """One pass over a file's frames. Those that build on a damaged one are dropped, up to the next key frame."""

    def __init__(self, file: File, limits: Limits) -> None:
        found = format_of(file.read(START_BYTES))
        assert found
        self._file = file
        self._format = found
        self._limits = limits
        self._reformatter = VideoReformatter()
        # The next frame's number. After damage it follows from the packets before each key frame, by its timestamp.
        self._count = 0
        self._key_numbers: dict[int | None, int] = {}
        # Timestamps: the latest that the decoder has been sent, and the latest that may belong to a damaged packet.
        self._latest_sent = self._suspect_until = -inf
        # On the file's own clock: the first frame's time, and how far the packets of any stream reach.
        self._zero: float | None = None
        self._reached = 0.0
        # In seconds from the start: where the last frame ended, and where a stretch began that is still damaged.
        self._end = 0.0
        self._damaged_at: float | None = None

    def frames(self) -> Iterator[Frame | Damage]:
        with (
            readable(self._file.name, av.FFmpegError),
            opened_file(self._file) as (read_at, length),
            container_of(Part(read_at, 0, length), self._format.demuxer) as container,
        ):
            stream = self._video_stream(container)
            for decoded in self._decoded(container, stream):
                yield from self._placed(decoded)
            stated = (container.duration or 0) / av.time_base
            if self._format.demuxer == "avi" and stream.time_base:
                # FFmpeg shortens the length of one that is cut short, but not its count of frames.
                stated = float(stream.frames * stream.time_base)
            # Some formats count it from the first packet, and others from 0.
            is_cut = stated > self._reached + max(-(container.start_time or 0) / av.time_base, 0) + _NEGLIGIBLE_SECONDS
            if not self._count:
                raise ValueError("it holds no frame that can be decoded")
            if self._damaged_at is not None or is_cut:
                start = self._end if self._damaged_at is None else self._damaged_at
                yield Damage(round(start, 6), stated if stated > start else None)

    def _video_stream(self, container: InputContainer) -> av.VideoStream:
        moving = (x for x in container.streams.video if not x.disposition & av.stream.Disposition.attached_pic)
        stream = next(moving, None)
        if not stream or not (codec := stream.codec_context):
            raise ValueError("it holds no video that can be decoded, so send a video or a picture")
        check_pixels((codec.width, codec.height), self._limits)
        PROCESS_MEMORY.require(
            _DECODING_BYTES * codec.width * codec.height, f"Decoding a video of {codec.width} by {codec.height} pixels"
        )
        # Left to itself, a decoder paints over what is damaged. The frames' size may also change on the way.
        codec.options = {
            "err_detect": "crccheck+explode",
            "max_pixels": str(min(self._limits.max_image_pixels, 2**31 - 1)),
        }
        codec.thread_type = "AUTO"
        codec.thread_count = min(usable_cores(), _MAX_THREADS)
        if stream.start_time is not None and stream.time_base and self._format.demuxer != "avi":
            self._zero = float(stream.start_time * stream.time_base)
        return stream

    def _decoded(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame | None]:
        """The frames, with None wherever a packet is lost or refused."""
        for packet in self._packets(container, stream):
            try:
                yield from stream.decode(packet) if packet else [None]
            except av.FFmpegError:
                yield None
        # Each of the decoder's threads may still hold an error, behind which there are frames.
        for _ in range(_MAX_THREADS + 1):
            try:
                yield from stream.decode(None)
                return
            except av.EOFError:
                return
            except av.FFmpegError:
                yield None

    def _packets(self, container: InputContainer, stream: av.VideoStream) -> Iterator[Any]:
        """The stream's packets, with None wherever some are lost."""
        demuxer = self._format.demuxer
        position = None
        has_stepped = False
        expected = inf
        count = 0
        try:
            for packet in container.demux():
                if not packet.size:
                    continue
                start = (packet.dts if packet.pts is None else packet.pts) or 0
                duration = packet.duration or 0
                self._reached = max(self._reached, float((start + duration) * packet.time_base))
                if demuxer in _RESYNCING and packet.pos is not None:
                    has_stepped |= position is not None and packet.pos - position > _HEADER_BYTES
                    position = packet.pos + packet.size
                if packet.stream_index != stream.index:
                    continue
                # Bytes between packets may be padding, and a pause may be a variable rate, but both at once are a loss.
                if has_stepped and start > expected:
                    yield None
                has_stepped = False
                self._latest_sent = max(self._latest_sent, start)
                expected = self._latest_sent + 1.5 * duration
                if packet.is_keyframe:
                    self._key_numbers[start] = count
                count += not packet.is_discard
                yield (
                    None
                    if packet.is_corrupt or (demuxer == "gif" and not _GIF_END.search(bytes(packet)[-_HEADER_BYTES:]))
                    else packet
                )
        except av.FFmpegError:
            yield None

    def _placed(self, decoded: av.VideoFrame | None) -> Iterator[Frame | Damage]:
        """The frame with its number and time, after the damaged stretch that it ends. Nothing if it is in one."""
        if decoded is None or decoded.is_corrupt:
            self._damaged_at = self._end if self._damaged_at is None else self._damaged_at
            # The decoder works ahead and out of order, so the fault may lie in any packet that it has been sent.
            self._suspect_until = self._latest_sent
            return
        # An AVI has no times of presentation, and FFmpeg's guesses at them are out of order.
        ticks = decoded.dts if self._format.demuxer == "avi" else decoded.pts
        time = None if ticks is None or not decoded.time_base else float(ticks * decoded.time_base)
        self._zero = time if self._zero is None else self._zero
        start = round(self._end if time is None else time - (self._zero or 0), 6)
        self._end = start + float((decoded.duration or 0) * (decoded.time_base or 0))
        counted = self._key_numbers.pop(decoded.pts, self._count)
        if self._damaged_at is not None:
            if not decoded.key_frame or (decoded.pts is not None and decoded.pts <= self._suspect_until):
                return
            yield Damage(round(min(self._damaged_at, start), 6), start)
            self._damaged_at = None
            self._count = max(self._count, counted)
        self._count += 1
        yield Frame(number=self._count - 1, start=start, decoded=decoded, reformatter=self._reformatter)
