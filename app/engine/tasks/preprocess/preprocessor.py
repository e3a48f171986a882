"""The one way from what a user gives to a model's inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from weakref import WeakKeyDictionary

from PIL import Image

from litesplit.config import Limits
from litesplit.engine.media.arrays import is_npz, read_arrays, read_npy
from litesplit.engine.media.formats import START_BYTES, File, Kind, format_of
from litesplit.engine.media.image import read_picture
from litesplit.engine.media.text import read_text
from litesplit.engine.tasks.ports import Port
from litesplit.engine.tasks.preprocess.audio import Sound, input_windows, stated_rate
from litesplit.engine.tasks.preprocess.image import PictureInput, stated_scaling
from litesplit.engine.tasks.preprocess.text import Encoder, text_encoder
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import INPUT_SETTINGS, NO_SETTINGS, Settings, Task, merged, setting_layers
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, InvalidSettings

# An array, or arrays by name, are the model's own tensors.
Given = File | Image.Image | Sound | str | Array | Mapping[str, Array]
# A vocabulary is read once for each loaded model.
_encoders: WeakKeyDictionary[TaskDetection, Encoder] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Prepared:
    """A model's inputs for one picture, text or window of a recording."""

    name: str
    inputs: Mapping[str, Array]
    _: KW_ONLY
    placement: Placement | None = None
    # Of a window, in seconds.
    start: float | None = None
    end: float | None = None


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

    def for_input(self, name: str, file: File) -> Iterator[Prepared]:
        """The file as the input of this name: once, or for each window of a recording as it is asked for."""
        port = self._ports[name]
        if file.kind is Kind.RECORDING:
            yield from self._windows(file.name, port, file)
        elif file.kind is Kind.ARRAY:
            yield Prepared(file.name, read_arrays(file, [name], self._limits))
        else:
            yield self._picture(file.name, port, read_picture(file, self._limits, keep_alpha=True))

    def for_task(self, name: str, given: Given, others: Mapping[str, Array]) -> Iterator[Prepared]:
        """All inputs: what is given, for those that take its kind, and the `others`, which arrays may replace.

        Raises `InvalidSettings` for a fault that every such input would meet, and other errors for this one's, in a
        damaged recording after some of its windows.
        """
        free = [each for each in self._ports if each not in others]
        if isinstance(given, File) and given.kind is not Kind.RECORDING:
            given = self._decoded(given, free)
        if not isinstance(given, File | Sound | Image.Image | str):
            arrays = given if isinstance(given, Mapping) else dict.fromkeys(free[:1], given)
            named = dict(zip(free, arrays.values(), strict=True)) if len(arrays) == len(free) == 1 else arrays
            yield Prepared(name, {**others, **named})
            return
        for prepared in self._by_kind(name, given):
            if missing := next((self._ports[each] for each in free if each not in prepared.inputs), None):
                raise InvalidSettings(
                    f"The model also takes the input {missing.name!r}, {missing}: give an array under that name."
                )
            yield replace(prepared, inputs={**others, **prepared.inputs})

    def sound_settings(self, port: Port) -> Settings:
        return self._settings(stated_rate(port))

    def _decoded(self, file: File, free: list[str]) -> Given:
        if self._model.takes == "text" and not format_of(file.read(START_BYTES)):
            return read_text(file.read(), repr(file.name[-120:]))
        if file.kind is not Kind.ARRAY:
            return read_picture(file, self._limits, keep_alpha=True)
        others = self._ports.keys() - free
        return read_arrays(file, free, self._limits, optional=others) if is_npz(file) else read_npy(file)

    def _by_kind(self, name: str, given: File | Sound | Image.Image | str) -> Iterator[Prepared]:
        """A picture, a text or a recording, as the inputs that take such."""
        model = self._model
        if isinstance(given, Image.Image):
            if not model.picture or model.takes != "image":
                raise self._takes_no("picture")
            try:
                self._picture_input(model.picture)
            except InputMismatch as error:
                raise InvalidSettings(str(error)) from error
            yield self._picture(name, model.picture, given)
        elif isinstance(given, str):
            if model.takes != "text" and (model.picture or model.takes == "audio"):
                raise self._takes_no("text")
            if model not in _encoders:
                _encoders[model] = text_encoder(model.ports)
            yield Prepared(name, _encoders[model](given.encode(errors="replace").decode()))
        elif not model.waveform or model.takes in ("text", "image"):
            raise self._takes_no("recording")
        elif not self.sound_settings(model.waveform).sample_rate:
            raise InvalidSettings("The model does not say at what rate it takes sound: set sample_rate, such as 16000.")
        else:
            yield from self._windows(name, model.waveform, given)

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

    def _picture(self, name: str, port: Port, image: Image.Image) -> Prepared:
        values, placement = self._picture_input(port)(image)
        return Prepared(name, {port.name: values}, placement=placement)

    def _windows(self, name: str, port: Port, given: File | Sound) -> Iterator[Prepared]:
        for start, end, samples in input_windows(port, given, self.sound_settings(port), self._limits):
            yield Prepared(name, {port.name: samples}, start=start, end=end)

    def _takes_no(self, kind: str) -> InputMismatch:
        inputs = ", ".join(map(str, self._model.ports.inputs[:8]))
        wanted = {"image": "a picture", "audio": "a recording", "text": "a text", "array": "an array, as .npy"}
        return InputMismatch(f"The model's inputs ({inputs}) take no {kind}: send {wanted[self._model.takes]}.")
