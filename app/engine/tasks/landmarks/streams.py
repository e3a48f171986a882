"""All of a bundle's prediction but running its members: each input as a stream of pictures, and their results.

It needs no torch, so it can live in another process than the members.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from litesplit.config import Limits
from litesplit.engine.media.formats import File, readable
from litesplit.engine.media.image import Picture, as_picture, opened_picture
from litesplit.engine.media.video import Damage, FrameSchedule, is_video, video_frames
from litesplit.engine.tasks.landmarks.bundle import LandmarkBundle
from litesplit.engine.tasks.landmarks.landmarker import Landmarker
from litesplit.engine.tasks.landmarks.rounds import Rounds, together
from litesplit.engine.tasks.landmarks.smoothing import USUAL_RATE
from litesplit.engine.tasks.landmarks.tracking import Tracking
from litesplit.engine.tasks.pipeline import TaskPipeline
from litesplit.engine.tasks.predictions import Origin, Prediction
from litesplit.engine.tasks.preprocess.preprocessor import Given, frame_origin
from litesplit.engine.tasks.settings import NO_SETTINGS, Settings, Task, merged, setting_layers
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, LitesplitError, MalformedRequest, UnknownTask

_APPLYING = "task", "top_k", "threshold", "iou", "track", "hop", "white"
# Videos are advanced by so many frames at a time.
_FRAMES = 16
_PIXELS_AT_ONCE = 32 << 20


class LandmarkPipeline(TaskPipeline):
    """A bundle under one set of settings. Any thread may use it."""

    takes = "image"

    def __init__(
        self, bundle: LandmarkBundle, limits: Limits, settings: Settings = NO_SETTINGS, saved: Settings = NO_SETTINGS
    ) -> None:
        """`settings` overrule the `saved` ones. Raises if they are for another task."""
        chosen = saved.given() | settings.given()
        if chosen.get("task", Task.LANDMARKS) is not Task.LANDMARKS:
            raise UnknownTask(f"The bundle does not fit the task {chosen['task']}: set task to landmarks, or to none.")
        defaults = Settings(top_k=1, threshold=0.5, iou=bundle.kind.iou, track=True)
        resolved, sources = merged(setting_layers(settings, saved, {"task": Task.LANDMARKS}, defaults), _APPLYING)
        super().__init__(Task.LANDMARKS, resolved, sources, [name for name in chosen if name not in _APPLYING])
        self.bundle = bundle
        self.limits = limits
        self.landmarker = Landmarker(bundle, resolved)


class LiveFrame(NamedTuple):
    """A picture's place in a sequence."""

    before: Tracking
    # In seconds. None is one usual frame after the last.
    timestamp: float | None = None

    @property
    def time(self) -> float:
        last = self.before.time
        if self.timestamp is None:
            return 0 if last is None else last + 1 / USUAL_RATE
        if not 0 <= self.timestamp < float("inf") or (last is not None and self.timestamp <= last):
            raise MalformedRequest(
                f"The timestamp is {self.timestamp:g}: give seconds from 0, later than the last frame's"
                f"{'' if last is None else f' {last:g}'}."
            )
        return self.timestamp


class _Shot(NamedTuple):
    """A picture or a frame. One whose origin has an error has no pixels."""

    origin: Origin
    pixels: Array | None = None
    # False for a frame between two hops, which is only tracked.
    is_wanted: bool = True


@dataclass(slots=True)
class _Room:
    """What is left for pictures that are held at once, until their results are there."""

    pixels: int = _PIXELS_AT_ONCE


class InputStream:
    """One input on its way to its results. One thread at a time may advance it."""

    def __init__(
        self, pipeline: LandmarkPipeline, name: str, given: Given | LitesplitError, live: LiveFrame | None = None
    ) -> None:
        """An input that is `given` as an error has only that for its result."""
        self._pipeline = pipeline
        self._live = live
        self._time = live.time if live else 0
        self._shots = self._read(name, given)
        self.is_done = False
        # None while each picture stands alone.
        self.tracking = live.before if live else None

    def advance(self, frames: int, room: _Room) -> Rounds[list[Prediction]]:
        """The results of the next frames, so many at most. It takes none while there is no room."""
        results: list[Prediction | None] = []
        independent = []
        for taken in range(frames):
            # A tracked frame takes the room of the one before it.
            is_held = not (taken and self.tracking)
            if self.is_done or (is_held and room.pixels <= 0):
                break
            if not (shot := next(self._shots, None)):
                self.is_done = True
                break
            if is_held and shot.pixels is not None:
                room.pixels -= shot.pixels.size // 4
            if self.tracking:
                results.append((yield from self._result(shot)))
            else:
                independent.append(self._result(shot))
        if self.is_done:
            # It refers to this stream, so its last picture would wait for the garbage collector.
            self._shots.close()
        results += yield from together(independent)
        return [result for result in results if result]

    def _result(self, shot: _Shot) -> Rounds[Prediction | None]:
        origin = shot.origin
        try:
            if shot.pixels is not None:
                before = self.tracking
                if before and not self._pipeline.settings.track:
                    before = Tracking(frames=before.frames)
                detections, after = yield from self._pipeline.landmarker.find(shot.pixels, before, origin.start or 0)
                self.tracking = self.tracking and after
                return Prediction.of(origin, detections=detections) if shot.is_wanted else None
        except LitesplitError as error:
            origin = origin._replace(error=error)
        # A step of a sequence that fails leaves the state as it was, but a video goes on after a gap.
        if self.tracking and not self._live:
            self.tracking = Tracking()
        return Prediction.of(origin)

    def _read(self, name: str, given: Given | LitesplitError) -> Generator[_Shot]:
        try:
            if isinstance(given, LitesplitError):
                raise given
            if isinstance(given, File) and is_video(given):
                yield from self._frames(name, given)
                return
            origin = Origin(name, start=self._time, frame=self._live.before.frames) if self._live else Origin(name)
            shot = _Shot(origin, self._pixels(name, given))
        except LitesplitError as error:
            shot = _Shot(Origin(name, error=error))
        self.is_done = True
        yield shot

    def _frames(self, name: str, file: File) -> Iterator[_Shot]:
        if self._live:
            raise InputMismatch("A step of a sequence is one picture: send a video outside a sequence.")
        settings = self._pipeline.settings
        self.tracking = Tracking() if settings.track else None
        schedule = FrameSchedule(settings.hop)
        for frame in video_frames(file, self._pipeline.limits):
            is_wanted = schedule.takes(frame)
            if isinstance(frame, Damage):
                yield _Shot(frame_origin(name, frame))
            elif is_wanted or settings.track:
                yield _Shot(frame_origin(name, frame), frame.pixels(), is_wanted)

    def _pixels(self, name: str, given: Given) -> Array:
        white = self._pipeline.settings.white
        with readable(name):
            if isinstance(given, File):
                with opened_picture(given, self._pipeline.limits, white) as picture:
                    return _stored_colours(picture)
            if isinstance(given, Image.Image):
                given.load()
                return _stored_colours(as_picture(given, white))
        raise InputMismatch("A bundle takes pictures and videos: give a file, or pixels as uint8.")


def advanced(streams: Sequence[InputStream]) -> Rounds[list[list[Prediction]]]:
    """Each stream's next results, from shared batches. A stream for which there is no room yet has none."""
    room = _Room()
    return together([stream.advance(_FRAMES, room) for stream in streams])


def _stored_colours(picture: Picture) -> Array:
    """Like MediaPipe, it leaves an RGB picture's colour profile aside."""
    if 0 in picture.size:
        raise InputMismatch("The picture has no pixels: send another.")
    image = picture.opaque().image
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
