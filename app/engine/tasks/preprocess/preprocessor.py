"""The one way from what a user gives to a model's inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from PIL import Image

from litesplit.config import Limits
from litesplit.engine.media.arrays import is_npz, read_arrays, read_npy
from litesplit.engine.media.formats import START_BYTES, File, Kind, format_of, readable
from litesplit.engine.media.image import Picture, as_picture, opened_picture
from litesplit.engine.media.text import lines_of, read_text
from litesplit.engine.media.video import Damage, Frame, is_video, video_frames
from litesplit.engine.tasks.ports import Port, waveform_frames
from litesplit.engine.tasks.predictions import Origin, text_name
from litesplit.engine.tasks.preprocess.audio import Sound, input_windows, stated_rate
from litesplit.engine.tasks.preprocess.image import PictureInput, least_size, stated_scaling
from litesplit.engine.tasks.preprocess.text import Encoder, text_encoder
from litesplit.engine.tasks.settings import (
    INPUT_SETTINGS,
    NO_SETTINGS,
    TEXT_SETTINGS,
    Settings,
    Task,
    as_settings_fault,
    merged,
    setting_layers,
)
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, InvalidSettings

# An array, or arrays by name, are the model's own tensors.
Given = File | Image.Image | Sound | str | Array | Mapping[str, Array]
# The metadata's vocabulary is read once for each loaded model.
_encoders: WeakKeyDictionary[TaskDetection, Encoder] = WeakKeyDictionary()
_WANTED = {"image": "a picture", "audio": "a recording", "text": "a text", "array": "an array, as .npy"}


class Prepared(NamedTuple):
    """A model's inputs for one picture, frame, text or window of a recording. One with an error has none."""

    origin: Origin
    inputs: Mapping[str, Array]


def frame_origin(name: str, frame: Frame | Damage) -> Origin:
    if isinstance(frame, Damage):
        return Origin(name, start=frame.start, end=frame.end, error=frame.error(name))
    return Origin(name, start=frame.start, frame=frame.number)


class Preprocessor:
    """One signature's inputs under one set of settings. Any thread may use it."""

    def __init__(
        self, model: TaskDetection, limits: Limits, settings: Settings = NO_SETTINGS, saved: Settings = NO_SETTINGS
    ) -> None:
        """`settings` overrule the `saved` ones, those the metadata, and that the defaults of the model's task."""
        self._model = model
        self._limits = limits
        self._chosen = settings, saved
        self._ports = {port.name: port for port in model.ports.inputs}
        self._postprocessor = model.postprocessor(settings, saved)
        self._pictures: dict[str, PictureInput] = {}
        self._given = merged(setting_layers(settings, saved, {}, NO_SETTINGS), ("white", "hop", *TEXT_SETTINGS))[0]
        self.takes = model.takes_with(self._given.vocabulary)
        # A model that takes the numbers of tokens may still lack what turns a text into those.
        self.reads_text = self.takes == "text" and bool(model.has_tokenizer or self._given.vocabulary)

    def for_input(self, name: str, file: File) -> Iterator[Prepared]:
        """The file as the input of this name: once, or for each window of a recording as it is asked for."""
        port = self._ports[name]
        if file.kind is Kind.RECORDING:
            yield from self._windows(file.name, port, file)
        elif file.kind is Kind.ARRAY:
            yield Prepared(Origin(file.name, is_array=True), read_arrays(file, [name], self._limits))
        else:
            with self._opened(file.name, file, port) as picture:
                prepared = self._picture(file.name, port, picture)
            yield prepared

    def for_task(self, name: str, given: Given, others: Mapping[str, Array]) -> Iterator[Prepared]:
        """All inputs: what is given, for those that take its kind, and the `others`, which arrays may replace.

        Raises `InvalidSettings` for a fault that every such input would meet, and other errors for this one's, in a
        damaged recording after some of its windows.
        """
        free = [each for each in self._ports if each not in others]
        if isinstance(given, File) and given.kind is Kind.ARRAY:
            optional = self._ports.keys() - free
            given = read_arrays(given, free, self._limits, optional=optional) if is_npz(given) else read_npy(given)
        if not isinstance(given, File | Sound | Image.Image | str):
            arrays = given if isinstance(given, Mapping) else dict.fromkeys(free[:1], given)
            named = dict(zip(free, arrays.values(), strict=True)) if len(arrays) == len(free) == 1 else arrays
            yield Prepared(Origin(name, is_array=True), {**others, **named})
            return
        for origin, inputs in self._by_kind(name, given):
            missing = next((self._ports[each] for each in free if each not in inputs), None)
            if missing and not origin.error:
                raise InvalidSettings(
                    f"The model also takes the input {missing.name!r}, {missing}: give an array under that name."
                )
            yield Prepared(origin, {**others, **inputs})

    def sound_settings(self, port: Port) -> Settings:
        return self._settings(stated_rate(port))

    def _by_kind(self, name: str, given: File | Sound | Image.Image | str) -> Iterator[Prepared]:
        """A picture, a video, a text or a recording, as the inputs that take such."""
        if isinstance(given, File) and self.takes == "text" and not format_of(given.read(START_BYTES)):
            given = read_text(given.read(), repr(given.name[-120:]))
        if isinstance(given, str):
            yield from self._texts(name, given)
        elif isinstance(given, File) and self.takes == "image" and is_video(given):
            for each in video_frames(given, self._limits, self._given.hop):
                yield self._frame(name, each)
        elif isinstance(given, Sound) or (isinstance(given, File) and given.kind is Kind.RECORDING):
            yield from self._windows(name, self._waveform(given), given)
        else:
            yield self._task_picture(name, given)

    def _task_picture(self, name: str, given: File | Image.Image) -> Prepared:
        port = self._model.picture
        with self._opened(name, given, port) as picture:
            if not port or self.takes != "image":
                raise self._takes_no("picture")
            with as_settings_fault():
                self._picture_input(port)
            return self._picture(name, port, picture)

    def _frame(self, name: str, frame: Frame | Damage) -> Prepared:
        origin = frame_origin(name, frame)
        if isinstance(frame, Damage):
            return Prepared(origin, {})
        picture, inputs = self._task_picture(name, frame.image())
        return Prepared(origin._replace(placement=picture.placement), inputs)

    def _settings(self, stated: Mapping[str, object]) -> Settings:
        defaults = self._postprocessor.defaults if self._postprocessor else NO_SETTINGS
        return merged(setting_layers(*self._chosen, stated, defaults), INPUT_SETTINGS)[0]

    def _picture_input(self, port: Port) -> PictureInput:
        if port.name not in self._pictures:
            task = self._postprocessor
            self._pictures[port.name] = PictureInput(
                port,
                self._settings(stated_scaling(port)),
                padding=task.padding if task else 0,
                has_mask_channel=bool(task and task.task is Task.SEGMENTATION),
            )
        return self._pictures[port.name]

    @contextmanager
    def _opened(self, name: str, given: File | Image.Image, port: Port | None) -> Iterator[Picture]:
        # Fitting the picture may run out of memory too.
        with readable(name):
            if isinstance(given, File):
                with opened_picture(
                    given, self._limits, self._given.white, least_size(port) if port else None
                ) as picture:
                    yield picture
            else:
                given.load()
                yield as_picture(given, self._given.white)

    def _picture(self, name: str, port: Port, picture: Picture) -> Prepared:
        values, placement = self._picture_input(port)(picture)
        return Prepared(Origin(name, placement), {port.name: values})

    @cached_property
    def _encoder(self) -> Encoder:
        model = self._model
        if self._given.vocabulary:
            return text_encoder(model.ports, self._given.vocabulary)
        if model not in _encoders:
            _encoders[model] = text_encoder(model.ports)
        return _encoders[model]

    def _texts(self, name: str, whole: str) -> Iterator[Prepared]:
        if self.takes in ("image", "audio"):
            raise self._takes_no("text")
        whole = whole.encode(errors="replace").decode()
        if not self._given.lines:
            inputs, is_cut = self._encoder(whole)
            yield Prepared(Origin(name, truncated=is_cut), inputs)
            return
        for number, line in enumerate(lines_of(whole or "\n"), 1):
            inputs, is_cut = self._encoder(line)
            yield Prepared(Origin(name, line=number, text=text_name(line), truncated=is_cut), inputs)

    def _waveform(self, given: File | Sound) -> Port:
        """The input that takes the recording. Raises if there is none, or its rate is not known."""
        port = self._model.waveform
        if not port and self.takes == "array" and self._ports:
            # This raises with the reason.
            waveform_frames(max(self._ports.values(), key=lambda each: each.tensor.size))
        if not port or self.takes in ("text", "image"):
            raise self._takes_no("recording")
        if not self.sound_settings(port).sample_rate:
            raise InvalidSettings(
                "The model does not say at what rate it takes sound, and any other gives wrong results: set "
                "sample_rate to the one that it was trained at, which its maker's documentation gives."
            )
        return port

    def _windows(self, name: str, port: Port, given: File | Sound) -> Iterator[Prepared]:
        for start, end, samples in input_windows(port, given, self.sound_settings(port), self._limits):
            yield Prepared(Origin(name, start=start, end=end), {port.name: samples})

    def _takes_no(self, kind: str) -> InputMismatch:
        inputs = ", ".join(map(str, self._model.ports.inputs[:8]))
        picture = self._model.picture
        may_be_spectrogram = kind == "recording" and picture and not picture.metadata.is_image
        other = ", or a spectrogram as .npy if that is what it takes" if may_be_spectrogram else ""
        return InputMismatch(f"The model's inputs ({inputs}) take no {kind}: send {_WANTED[self.takes]}{other}.")
