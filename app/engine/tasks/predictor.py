"""From decoded inputs to results, in three steps that a caller may overlap: `prepare`, `run` and `read`."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from types import MappingProxyType
from weakref import WeakKeyDictionary

import numpy as np

from litesplit.engine.options import RunOptions, TargetName
from litesplit.engine.pausing import run_to_end
from litesplit.engine.results.predictions import Prediction, Predictions, Settings, Task
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.runner import ModelRunner, Request
from litesplit.engine.tasks.inputs import AudioWindow, Decoded, Picture
from litesplit.engine.tasks.picture_input import PictureInput, Unresized
from litesplit.engine.tasks.pixels import image_layout
from litesplit.engine.tasks.ports import Port
from litesplit.engine.tasks.resizing import Placement, place
from litesplit.engine.tasks.resolving import resolve
from litesplit.engine.tasks.task_detection import Recognition
from litesplit.engine.tasks.waveforms import Waveform, waveform_frames, waveform_input
from litesplit.engine.tensors.quantization import dequantized
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import DeadlineExceeded, InputMismatch, InvalidSettings, LitesplitError, TorchFailed

_CPU_BATCH, _GPU_BATCH, _BATCH_BYTES = 8, 32, 256 << 20
_NO_SETTINGS, _NO_OPTIONS = Settings(), RunOptions()
# Anchors and vocabularies are read once for each loaded model.
_recognitions: WeakKeyDictionary[ModelRunner, dict[str, Recognition]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Prepared:
    name: str
    inputs: Mapping[str, Array | Unresized]
    placement: Placement | None = None
    start: float | None = None
    end: float | None = None

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.inputs.values())


@dataclass(frozen=True, slots=True)
class Computed:
    # Without its inputs.
    prepared: Prepared
    outputs: Mapping[str, Array]
    partitions: Sequence[PartitionRun] = ()
    error: LitesplitError | None = None


class Predictor:
    """One model under one set of settings. Any thread may prepare and read, and one at a time may run."""

    def __init__(
        self,
        runner: ModelRunner,
        options: RunOptions = _NO_OPTIONS,
        settings: Settings = _NO_SETTINGS,
        saved: Settings = _NO_SETTINGS,
        other_inputs: Mapping[str, Array] = MappingProxyType({}),
    ) -> None:
        """`settings` overrule the `saved` ones. `other_inputs` are the same for every picture, window or text."""
        self.runner, self.options, self.other_inputs = runner, options, other_inputs
        signature, known = runner.signature(options.signature), _recognitions.setdefault(runner, {})
        if signature.key not in known:
            known[signature.key] = Recognition(runner.model, signature, runner.metadata)
        self._model = known[signature.key]
        self._reader, self._settings, self.sources, self.unused = resolve(self._model, settings, saved)
        self.task, self.takes, self.labels = self._reader.task, self._model.takes, self._settings.labels
        self.settings = replace(self._settings, task=None, labels=None)
        is_gpu = runner.device.torch_device.type == "cuda" and options.target_options.target != TargetName.CPU
        self.resizes_on_device, self.batch_size = is_gpu, _GPU_BATCH if is_gpu else _CPU_BATCH
        # What ran the last batch, or an earlier one that fell back.
        self.partitions: Sequence[PartitionRun] = ()
        self.largest_batch = 0
        # Errors of an input that are raised, and do not become its result.
        self.fatal_errors: tuple[type[LitesplitError], ...] = ()
        if unknown := other_inputs.keys() - {port.name for port in self._model.ports.inputs}:
            names = [port.name for port in self._model.ports.inputs]
            raise InvalidSettings(f"The model has no input {min(unknown)[:80]!r}: name one of {names}.")

    @property
    def takes_alpha(self) -> bool:
        """Whether a picture's fourth channel is its alpha. That of a segmenter is the mask of the frame before."""
        port = self._model.picture
        return bool(port and image_layout(port.name, port.tensor).channels == 4 and self.task is not Task.SEGMENTATION)

    @cached_property
    def waveform(self) -> Waveform:
        """The windows that a recording must be cut into."""
        port, rate, hop = self._waveform_port, self.settings.sample_rate, self.settings.hop
        if not rate:
            raise InvalidSettings("The model does not say at what rate it takes sound: set sample_rate, such as 16000.")
        channels = port.metadata.channels or 1
        frames = waveform_frames(port.name, port.tensor, channels)
        return Waveform(rate, channels, frames, max(round(hop * rate), 1) if hop else frames)

    @property
    def _waveform_port(self) -> Port:
        if not self._model.waveform or self.takes == "text":
            raise self._takes_no("recording")
        return self._model.waveform

    @cached_property
    def _pictures(self) -> PictureInput:
        if not self._model.picture or self.takes != "image":
            raise self._takes_no("picture")
        return PictureInput(self._model.picture, self.settings, self._reader.padding, self.task is Task.SEGMENTATION)

    def _takes_no(self, kind: str) -> InputMismatch:
        inputs = ", ".join(f"{port.tensor.dtype}{list(port.shape)}" for port in self._model.ports.inputs[:8])
        wanted = {"image": "a picture", "audio": "a recording", "text": "a text", "array": "an array, as .npy"}
        return InputMismatch(f"The model's inputs ({inputs}) take no {kind}: send {wanted[self.takes]}.")

    def prepare(self, name: str, given: Decoded) -> Prepared:
        """Raises `InvalidSettings` for a fault that every such input would meet, and other errors for this one's."""
        picture = self._model.picture
        if isinstance(given, Picture):
            value, placement = self._pictures.prepare(given, self.resizes_on_device)
            return Prepared(name, self._completed({self._pictures.port.name: value}), placement)
        if isinstance(given, AudioWindow):
            port = self._waveform_port
            samples = waveform_input(port.name, given.samples, port.tensor, self.waveform.channels)
            return Prepared(name, self._completed({port.name: samples}), None, given.start, given.end)
        if isinstance(given, str):
            if self.takes != "text" and (picture or self.takes == "audio"):
                raise self._takes_no("text")
            return Prepared(name, self._completed(self._model.encoder(given.encode(errors="replace").decode())))
        free = [port.name for port in self._model.ports.inputs if port.name not in self.other_inputs]
        arrays = dict(given) if isinstance(given, Mapping) else dict.fromkeys(free[:1], given)
        if len(arrays) == len(free) == 1:
            arrays = dict(zip(free, arrays.values(), strict=True))
        return Prepared(name, {**self.other_inputs, **arrays})

    def _completed(self, inputs: Mapping[str, Array | Unresized]) -> dict[str, Array | Unresized]:
        every = {**self.other_inputs, **inputs}
        if missing := next((port for port in self._model.ports.inputs if port.name not in every), None):
            raise InvalidSettings(
                f"The model also takes the input {missing.name!r}, {missing.tensor.dtype}{list(missing.shape)}: "
                "give an array under that name."
            )
        return every

    def run(self, batch: Sequence[Prepared]) -> list[Computed]:
        return run_to_end(self.running(batch))

    def running(self, batch: Sequence[Prepared], deadline: float = inf) -> Generator[object, None, list[Computed]]:
        """`run`, which yields wherever its caller may turn to other work."""
        waiting = [value for each in batch for value in each.inputs.values() if isinstance(value, Unresized)]
        finished = iter(self._pictures.finished(waiting, self.runner.device.torch_device) if waiting else ())
        requests: list[Request | LitesplitError] = []
        for each in batch:
            inputs = {name: next(finished) if isinstance(x, Unresized) else x for name, x in each.inputs.items()}
            requests.append(self._request(inputs, deadline))
        accepted = [request for request in requests if isinstance(request, Request)]
        self.largest_batch = max(self.largest_batch, len(accepted))
        yield from self.runner.start(accepted)
        return [self._computed(prepared, request) for prepared, request in zip(batch, requests, strict=True)]

    def _request(self, inputs: Mapping[str, Array], deadline: float) -> Request | LitesplitError:
        try:
            request = self.runner.request(inputs, self.options, deadline=deadline)
        except LitesplitError as error:
            return error
        if (count := request.samples.count) > 1:
            return InputMismatch(f"The arrays hold {count:,} samples, but an input gives one result: send them apart.")
        return request

    def _computed(self, prepared: Prepared, request: Request | LitesplitError) -> Computed:
        bare = replace(prepared, inputs={})
        if isinstance(request, LitesplitError):
            return Computed(bare, {}, error=request)
        if error := request.error or request.rows[0].error:
            # These say nothing about the input.
            if request.error or isinstance(error, DeadlineExceeded | TorchFailed):
                raise error
            return Computed(bare, {}, error=error)
        if (picture := self._model.picture) and not bare.placement:
            size = image_layout(picture.name, picture.tensor).size_of(request.samples.sample(0)[picture.name].shape)
            bare = replace(bare, placement=place(size, size))
        if not any(partition.note for partition in self.partitions):
            self.partitions = request.partitions
        return Computed(bare, request.sample_outputs()[0], request.partitions)

    def read(self, computed: Computed) -> Prediction:
        given, ports = computed.prepared, self._model.ports.outputs
        if computed.error:
            if isinstance(computed.error, self.fatal_errors):
                raise computed.error
            return Prediction.failed(given.name, computed.error, given.start, given.end)
        # A model may give NaN or infinity, which readers rank last or drop.
        with np.errstate(all="ignore"):
            outputs = {port.name: dequantized(computed.outputs[port.name], port.tensor) for port in ports}
            try:
                found = self._reader.read(outputs, given.placement or place((1, 1), (1, 1)), self._settings)
            except (ValueError, IndexError) as error:
                shapes = [list(output.shape) for output in outputs.values()]
                mismatch = InputMismatch(
                    f"The outputs have the shapes {shapes}, which are no result of the task {self.task} "
                    f"({str(error)[:120].rstrip('.')}): run the model for its raw tensors."
                )
                return Prediction.failed(given.name, mismatch, given.start, given.end)
        return Prediction(given.name, given.start, given.end, **found)

    def predict(self, items: Iterable[Prepared | Prediction]) -> Iterator[Prediction]:
        """The results in order, computed a batch at a time. A `Prediction`, such as a failure, keeps its place."""
        return (result for result in self.predicting(items) if result)

    def predicting(self, items: Iterable[Prepared | Prediction], deadline: float = inf) -> Iterator[Prediction | None]:
        """`predict`, which also yields None wherever its caller may turn to other work."""
        batch: list[Prepared | Prediction] = []
        size = 0
        for item in items:
            batch.append(item)
            size += item.nbytes if isinstance(item, Prepared) else 0
            yield None
            if len(batch) >= self.batch_size or size >= _BATCH_BYTES:
                yield from self._results(batch, deadline)
                batch, size = [], 0
        yield from self._results(batch, deadline)

    def _results(self, batch: Sequence[Prepared | Prediction], deadline: float) -> Iterator[Prediction | None]:
        work = self.running([item for item in batch if isinstance(item, Prepared)], deadline)
        try:
            while True:
                next(work)
                yield None
        except StopIteration as done:
            computed = iter(done.value)
        for item in batch:
            yield self.read(next(computed)) if isinstance(item, Prepared) else item

    def summary(self, results: Sequence[Prediction]) -> Predictions:
        return Predictions(self.task, self.settings, self.sources, self.unused, results, self.partitions)
