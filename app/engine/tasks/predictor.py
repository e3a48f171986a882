"""From a user's inputs to results, in three steps that a caller may overlap: `prepare`, `run` and `read`."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from types import MappingProxyType
from weakref import WeakKeyDictionary

import numpy as np

from litesplit.engine.options import RunOptions, TargetName
from litesplit.engine.pausing import run_to_end
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.runner import ModelRunner, Request
from litesplit.engine.tasks.ports import image_layout
from litesplit.engine.tasks.predictions import Prediction, Predictions
from litesplit.engine.tasks.preprocess.preprocessor import Given, Prepared, Preprocessor
from litesplit.engine.tasks.resizing import place
from litesplit.engine.tasks.resolve import resolve
from litesplit.engine.tasks.settings import NO_SETTINGS, Settings
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tensors.quantization import dequantized
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import (
    DeadlineExceeded,
    InputMismatch,
    InvalidModel,
    InvalidSettings,
    LitesplitError,
    TorchFailed,
)

_CPU_BATCH, _GPU_BATCH = 8, 32
_BATCH_BYTES = 256 << 20
_MAX_NAME = 200
_NO_OPTIONS = RunOptions()
# Anchors are read once for each loaded model.
_detections: WeakKeyDictionary[ModelRunner, dict[str, TaskDetection]] = WeakKeyDictionary()


def detect_task(runner: ModelRunner, key: str | None) -> TaskDetection:
    """What the signature of this key takes and does."""
    signature = runner.signature(key)
    known = _detections.setdefault(runner, {})
    if signature.key not in known:
        known[signature.key] = TaskDetection(runner.model, signature, runner.metadata)
    return known[signature.key]


def text_name(text: str) -> str:
    """What a result calls a text: its start."""
    return (text if len(text) <= _MAX_NAME else text[: _MAX_NAME - 3] + "...").encode(errors="replace").decode()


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
        settings: Settings = NO_SETTINGS,
        saved: Settings = NO_SETTINGS,
        other_inputs: Mapping[str, Array] = MappingProxyType({}),
    ) -> None:
        """`settings` overrule the `saved` ones. `other_inputs` are the same for every picture, window or text."""
        self.runner = runner
        self.options = options
        self._other_inputs = other_inputs
        self._model = detect_task(runner, options.signature)
        self._postprocessor, self._settings, self.sources, self.unused = resolve(self._model, settings, saved)
        self._preprocessor = Preprocessor(model=self._model, limits=runner.limits, settings=settings, saved=saved)
        self.task = self._postprocessor.task
        self.takes = self._model.takes
        self.settings = replace(self._settings, task=None, labels=None)
        is_gpu = runner.device.torch_device.type == "cuda" and options.target_options.target != TargetName.CPU
        self.batch_size = _GPU_BATCH if is_gpu else _CPU_BATCH
        # What ran the last batch, or an earlier one that fell back.
        self.partitions: Sequence[PartitionRun] = ()
        self.largest_batch = 0
        # Errors of an input that are raised, and do not become its result.
        self.fatal_errors: tuple[type[LitesplitError], ...] = ()
        names = [port.name for port in self._model.ports.inputs]
        if unknown := other_inputs.keys() - names:
            raise InvalidSettings(f"The model has no input {min(unknown)[:80]!r}: name one of {names}.")

    def prepare(self, name: str, given: Given) -> Iterator[Prepared]:
        """The model's inputs: once, or for each window of a recording as it is asked for."""
        return self._preprocessor.for_task(name, given, self._other_inputs)

    def prepare_all(self, inputs: Iterable[tuple[str, Given]]) -> Iterator[Prepared | Prediction]:
        """`prepare` for each name and input. One that is bad becomes a failed result, and the others go on."""
        for name, given in inputs:
            try:
                yield from self.prepare(name, given)
            except LitesplitError as error:
                if isinstance(error, (InvalidSettings, InvalidModel, *self.fatal_errors)):
                    raise
                yield Prediction.failed(name, error)

    def run(self, batch: Sequence[Prepared]) -> list[Computed]:
        return run_to_end(self.running(batch))

    def running(self, batch: Sequence[Prepared], deadline: float = inf) -> Generator[object, None, list[Computed]]:
        """`run`, which yields wherever its caller may turn to other work."""
        requests = [self._request(each.inputs, deadline) for each in batch]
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
            size = image_layout(picture).size_of(request.samples.sample(0)[picture.name].shape)
            bare = replace(bare, placement=place(size, size))
        if not any(partition.note for partition in self.partitions):
            self.partitions = request.partitions
        return Computed(bare, request.sample_outputs()[0], request.partitions)

    def read(self, computed: Computed) -> Prediction:
        given = computed.prepared
        ports = self._model.ports.outputs
        if computed.error:
            if isinstance(computed.error, self.fatal_errors):
                raise computed.error
            return Prediction.failed(given.name, computed.error, given.start, given.end)
        # A model may give NaN or infinity, which postprocessors rank last or drop.
        with np.errstate(all="ignore"):
            outputs = {port.name: dequantized(computed.outputs[port.name], port.tensor) for port in ports}
            try:
                found = self._postprocessor.read(outputs, given.placement or place((1, 1), (1, 1)), self._settings)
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
        return Predictions(
            task=self.task,
            settings=self.settings,
            sources=self.sources,
            unused=self.unused,
            results=results,
            partitions=self.partitions,
        )
