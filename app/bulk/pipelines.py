"""What a runner does with each file: preprocess and run it for raw outputs, or also postprocess for predictions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from litesplit.bulk.inputs import LoadedInput
from litesplit.bulk.job import BulkJob
from litesplit.engine.media.arrays import read_arrays
from litesplit.engine.media.formats import File
from litesplit.engine.pausing import run_to_end
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.tasks.pipeline import Computed, Sample
from litesplit.engine.tasks.postprocess.drawing import drawings
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.predictor import Predictor, detect_task
from litesplit.engine.tasks.preprocess.image import stated_scaling
from litesplit.engine.tasks.preprocess.preprocessor import Preprocessor
from litesplit.engine.tasks.settings import DEFAULTS
from litesplit.engine.tensors.outputs import joined
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import LitesplitError, OutOfMemory

if TYPE_CHECKING:
    from litesplit.engine.runtime.runner import ModelRunner, Request, Result

DEFAULT_BATCH_SIZE = 32
_TRUNCATED = "A text is longer than the model takes, so only its start was read."


class RawOutputs(NamedTuple):
    """The outputs for a file, or for one window of a recording, and their highest scores if those were asked for."""

    arrays: Mapping[str, Array]
    top: Mapping[str, Any]


class ResultPart(NamedTuple):
    """Results of one input. Those of a video or a long recording come in several parts, one after the other."""

    input: LoadedInput
    is_last: bool = True
    # Why the input has no further results.
    error: LitesplitError | None = None
    outputs: Sequence[RawOutputs] = ()
    predictions: Sequence[Prediction] = ()
    # By the suffix that each gets.
    drawings: Mapping[str, bytes] = {}
    # Why a partition did not run as planned, and what else the user should know.
    notes: Collection[str] = ()


Runner = Callable[[Iterable[LoadedInput]], Iterator[ResultPart]]


class BulkPipeline(Protocol):
    """The three steps for a file. Any thread may prepare and read, and one at a time may run."""

    batch_size: int
    # If so, reading is work enough for threads.
    has_postprocessor: bool

    def __init__(self, runner: "ModelRunner", job: BulkJob) -> None: ...

    def prepare(self, file: File) -> Iterator[tuple[Any, int, int]]:
        """The items that the file decodes to, each with its number of samples and of bytes."""

    def run(self, items: Sequence[Any]) -> Iterator[Any]:
        """What the model makes of each item."""

    def read(self, part: ResultPart, computed: Sequence[Any]) -> ResultPart:
        """The part, with the results of these items."""


class RawPipeline:
    """A model's outputs as they are. A file may hold any number of samples."""

    has_postprocessor = False

    def __init__(self, runner: "ModelRunner", job: BulkJob) -> None:
        self._runner = runner
        self._job = job
        self.batch_size = job.batch_size or DEFAULT_BATCH_SIZE
        self.model = model = detect_task(runner, job.options.signature)
        self._preprocessor = Preprocessor(model, job.limits, job.settings)
        defaults = next(map(self._preprocessor.sound_settings, model.ports.inputs), DEFAULTS)
        stated: dict[str, Any] = stated_scaling(model.picture) if model.picture else {}
        self.resolved = replace(defaults, **stated | job.settings.given())

    def prepare(self, file: File) -> Iterator[tuple["Request", int, int]]:
        for inputs in self._inputs(file):
            request = self._runner.request(inputs, self._job.options)
            yield request, request.samples.count, sum(array.nbytes for array in request.samples.stacked.values())

    def _inputs(self, file: File) -> Iterator[Mapping[str, Array]]:
        """The file's inputs, or a batch of one for each window of a recording that has several."""
        names = [port.name for port in self.model.ports.inputs]
        if len(names) != 1:
            yield read_arrays(file, names, self._job.limits)
            return
        samples = (each.inputs for each in self._preprocessor.for_input(names[0], file))
        first = list(islice(samples, 2))
        for inputs in chain(first, samples):
            yield {name: x[None] for name, x in inputs.items()} if len(first) > 1 else inputs

    def run(self, items: Sequence["Request"]) -> Iterator["Request"]:
        complete(self._runner.start(items, self.batch_size))
        return iter(items)

    def read(self, part: ResultPart, computed: Sequence["Request"]) -> ResultPart:
        try:
            results = [self._runner.result(each) for each in computed]
        except LitesplitError as error:
            return part._replace(error=part.error or error)
        outputs = [RawOutputs(result.outputs, self._top(each)) for result, each in zip(results, computed, strict=True)]
        return part._replace(outputs=outputs, notes=_notes(results))

    def _top(self, request: "Request") -> dict[str, Any]:
        if not (count := self._job.settings.top_k):
            return {}
        samples = request.samples
        outputs = joined(request.outputs(), samples.is_batch)
        return run_to_end(self.model.ranker.ranking(outputs, samples.shapes, count, samples.is_batch))


class PredictionPipeline:
    """Labels, boxes, masks or keypoints, and their drawings."""

    has_postprocessor = True

    def __init__(self, runner: "ModelRunner", job: BulkJob) -> None:
        self._job = job
        self.predictor = predictor = Predictor(runner, job.options, job.settings, other_inputs=job.other_inputs)
        self.batch_size = job.batch_size or predictor.batch_size
        pipeline, given = predictor.pipeline, job.settings
        self.resolved = replace(pipeline.settings, task=pipeline.task, labels=given.labels, vocabulary=given.vocabulary)

    def prepare(self, file: File) -> Iterator[tuple[Sample, int, int]]:
        samples = self.predictor.pipeline.prepare(file.name, file, self._job.other_inputs)
        return ((each, 1, each.nbytes) for each in samples)

    def run(self, items: Sequence[Sample]) -> Iterator[Computed]:
        for first in range(0, len(items), self.batch_size):
            yield from self.predictor.run(items[first : first + self.batch_size])

    def read(self, part: ResultPart, computed: Sequence[Computed]) -> ResultPart:
        results = [self.predictor.pipeline.read(each) for each in computed]
        notes = _notes(computed) | {_TRUNCATED for each in results if each.truncated}
        return with_predictions(part._replace(notes=notes), results, self._job)


def with_predictions(part: ResultPart, results: Sequence[Prediction], job: BulkJob) -> ResultPart:
    """The part with these results and, if it is a picture that is to be drawn, its drawings."""
    content = part.input.content
    is_picture = len(results) == 1 and not results[0].error and results[0].frame is None
    if job.draws and isinstance(content, bytes) and is_picture:
        try:
            part = part._replace(drawings=drawings(content, results[0], job.limits, job.settings.white))
        except OutOfMemory as error:
            # A drawing takes the picture at its full size, which the model may not have.
            part = part._replace(error=error)
    return part._replace(predictions=results)


def _notes(computed: Sequence["Result"] | Sequence[Computed]) -> set[str]:
    return {partition.note for each in computed for partition in each.partitions if partition.note}
