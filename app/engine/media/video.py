"""A video's frames, upright and one at a time, and the stretches of it that are damaged."""

import io
from collections.abc import Iterator
from math import floor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from litesplit.config import Limits
from litesplit.engine.media.formats import DECODE_ERRORS, START_BYTES, File, format_of
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import UnreadableFile

if TYPE_CHECKING:
    import av

# WebM rounds its times to milliseconds.
_TIME_SLACK = 0.001


class Frame(NamedTuple):
    number: int
    # In seconds from the video's start.
    start: float
    decoded: "av.VideoFrame"
    # Keeps the converter's tables from one frame to the next.
    reformatter: "av.video.reformatter.VideoReformatter"

    def pixels(self) -> Array:
        """As players show it: height by width by red, green, blue and an unused byte."""
        stored = self.reformatter.reformat(self.decoded, format="rgba", threads=1).to_ndarray()
        # Whole pixels are moved far faster than their bytes.
        packed = stored.view(np.uint32)[..., 0]
        if matrix := self.decoded.side_data.get("DISPLAYMATRIX"):
            x_from_x, y_from_x, _, x_from_y, y_from_y = np.frombuffer(bytes(matrix), np.int32, 5).tolist()
            is_sideways = abs(y_from_x) > abs(x_from_x)
            across, down = (x_from_y, y_from_x) if is_sideways else (x_from_x, y_from_y)
            packed = (packed.T if is_sideways else packed)[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        return np.ascontiguousarray(packed)[..., None].view(np.uint8)

    def image(self) -> Image.Image:
        pixels = self.pixels()
        return Image.frombytes("RGB", pixels.shape[1::-1], pixels.data, "raw", "RGBX")


class Damage(NamedTuple):
    """A stretch that has no sound frames, in seconds. Where it runs to the file's end, that may not be known."""

    start: float
    end: float | None

    def error(self, file_name: str) -> UnreadableFile:
        until = "on" if self.end is None else f"to {self.end:.2f} s"
        return UnreadableFile(
            f"The video {file_name[-120:]!r} is damaged or cut short from {self.start:.2f} s {until}, so those frames "
            "have no results: copy or export it again."
        )


def is_video(file: File) -> bool:
    """Whether the file is of a format that holds video, or a GIF of several frames."""
    found = format_of(file.read(START_BYTES))
    if not found or found.name != "GIF":
        return bool(found and found.may_be_video)
    try:
        return GifImagePlugin.GifImageFile(io.BytesIO(file.read())).is_animated
    except (*DECODE_ERRORS, Image.DecompressionBombError):
        # The decoder of pictures says what is wrong with it.
        return False


def video_frames(file: File, limits: Limits, hop: float | None = None) -> Iterator[Frame | Damage]:
    """Every frame, or one every `hop` seconds, with each damaged stretch in its place. Raises if there is no video."""
    # It imports PyAV, which takes a while.
    from litesplit.engine.media.video_decoder import VideoDecoder

    schedule = FrameSchedule(hop)
    return (each for each in VideoDecoder(file, limits).frames() if schedule.takes(each))


class FrameSchedule:
    """Picks the first frame at or after each multiple of the hop, or with no hop every frame."""

    def __init__(self, hop: float | None) -> None:
        self._hop = hop
        self._hops = -1

    def takes(self, frame: Frame | Damage) -> bool:
        if not self._hop or isinstance(frame, Damage):
            return True
        before, self._hops = self._hops, max(floor((frame.start + _TIME_SLACK) / max(self._hop, 1e-9)), self._hops)
        return self._hops > before
