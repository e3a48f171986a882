"""A video with its results drawn on it, written as the results come."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from fractions import Fraction
from typing import IO

import av
from PIL import Image

from litesplit.config import Limits
from litesplit.engine.media.formats import File, readable
from litesplit.engine.media.video import Frame, video_frames
from litesplit.engine.tasks.postprocess.drawing import drawn_on
from litesplit.engine.tasks.predictions import Prediction

# That of MPEG, in which all usual rates are whole numbers.
_CLOCK = Fraction(1, 90_000)
_ENCODING = {"preset": "veryfast", "crf": "20", "bf": "0"}


class DrawnVideo:
    """H.264 in an MP4, upright, silent, and with each frame that has a result at its own time.

    The video is decoded once more here, so that no frame has to wait for its result or travel with it.
    """

    def __init__(self, source: File, limits: Limits, folder: str) -> None:
        """The file is kept in the `folder` under no name, so no crash leaves it behind."""
        self._name = source.name
        self._frames = (each for each in video_frames(source, limits) if isinstance(each, Frame))
        self._open = ExitStack()
        self._file = self._open.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._container = self._open.enter_context(av.open(self._file, "w", "mp4"))
        self._stream: av.VideoStream | None = None
        self._last_time = -1

    def add(self, results: Iterable[Prediction]) -> None:
        for result in results:
            if result.frame is None:
                continue
            with readable(self._name, av.FFmpegError, StopIteration):
                frame = next(each for each in self._frames if each.number >= result.frame)
                picture = drawn_on(frame.image(), result)
            self._encode(picture, frame)

    def _encode(self, picture: Image.Image, source: Frame) -> None:
        # H.264 as players take it has even sides.
        even = picture.width + picture.width % 2, picture.height + picture.height % 2
        if not self._stream:
            duration = (source.decoded.duration or 0) * (source.decoded.time_base or 0)
            rate = (1 / Fraction(duration)).limit_denominator(1001) if duration else None
            self._stream = self._container.add_stream("libx264", rate, _ENCODING)
            codec = self._stream.codec_context
            codec.width, codec.height = even
            codec.pix_fmt = "yuv420p"
            codec.time_base = self._stream.time_base = _CLOCK
        frame = av.VideoFrame.from_image(picture if picture.size == even else picture.crop((0, 0, *even)))
        frame.pts = self._last_time = max(round(source.start / _CLOCK), self._last_time + 1)
        frame.time_base = _CLOCK
        self._container.mux(self._stream.encode(frame))

    def finished(self) -> IO[bytes]:
        """The whole file, which is there until `close`."""
        if self._stream:
            self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._file

    def close(self) -> None:
        self._open.close()
