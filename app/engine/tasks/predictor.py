"""A pipeline with its model's runner, for predictions within one process."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from litesplit.engine.options import RunOptions, TargetName
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.tasks.pipeline import NO_ARRAYS, Computed, Pipeline, Sample, SampleBatch, with_outputs
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.settings import NO_SETTINGS, Settings
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tensors.outputs import BatchOutputs, last_partitions
from litesplit.engine.tensors.samples import BatchAxis, Samples
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InvalidSettings, LitesplitError

if TYPE_CHECKING:
    from litesplit.engine.runtime.runner import ModelRunner, Request

CPU_BATCH, GPU_BATCH = 8, 32
_BATCH_BYTES = 256 << 20
_CACHED_PIPELINES = 16
_NO_OPTIONS = RunOptions()
# Anchors are read once for each loaded model, and a pipeline is built once for its settings.
_detections: WeakKeyDictionary["ModelRunner", dict[str, TaskDetection]] = WeakKeyDictionary()
_pipelines: WeakKeyDictionary["ModelRunner", LRUCache[tuple[TaskDetection, Settings], Pipeline]] = WeakKeyDictionary()


def detect_task(runner: "ModelRunner", key: str | None) -> TaskDetection:
    """What the signature of this key takes and does."""
    signature = runner.signature(key)
    known = _detections.setdefault(runner, {})
    if signature.key not in known:
        known[signature.key] = TaskDetection(runner.model, signature, runner.metadata)
    return known[signature.key]


class Predictor:
    """One run of a pipeline over some inputs. One thread at a time may run it."""

    def __init__(
        self,
        runner: "ModelRunner",
        options: RunOptions = _NO_OPTIONS,
        settings: Settings = NO_SETTINGS,
        other_inputs: Mapping[str, Array] = NO_ARRAYS,
    ) -> None:
        """`other_inputs` are the same for every picture, window or text."""
        self.runner = runner
        self.options = options
        self.other_inputs = other_inputs
        model = detect_task(runner, options.signature)
        built = _pipelines.setdefault(runner, LRUCache(_CACHED_PIPELINES))
        self.pipeline = built[model, settings] = built.get((model, settings)) or Pipeline(
            model, runner.limits, settings
        )
        is_gpu = runner.device.torch_device.type == "cuda" and options.target_options.target != TargetName.CPU
        self.batch_size = GPU_BATCH if is_gpu else CPU_BATCH
        # What ran the last batch, or an earlier one that fell back.
        self.partitions: Sequence[PartitionRun] = ()
        names = [port.name for port in model.ports.inputs]
        if unknown := other_inputs.keys() - names:
            raise InvalidSettings(f"The model has no input {min(unknown)[:80]!r}: name one of {names}.")

    def run(self, samples: Sequence[Sample]) -> list[Computed]:
        """Run the samples together."""
        batches = [SampleBatch()]
        for sample in samples:
            if not batches[-1].add(sample):
                batches.append(SampleBatch())
                batches[-1].add(sample)
        requests = [self._request(batch) for batch in batches]
        complete(self.runner.start([request for request in requests if not isinstance(request, list)]))
        computed: list[Computed] = []
        for batch, request in zip(batches, requests, strict=True):
            parts = request if isinstance(request, list) else request.outputs()
            computed += with_outputs(batch.origins, parts)
            self.partitions = last_partitions(self.partitions, parts)
        return computed

    def _request(self, batch: SampleBatch) -> "Request | list[BatchOutputs]":
        """The batch as a request, or else all that becomes of it."""
        if not batch.rows:
            return []
        samples = Samples(BatchAxis.EXTRA, batch.rows, batch.stacked())
        try:
            request = self.runner.admit(self.runner.signature(self.options.signature), samples, self.options)
        except LitesplitError as error:
            return [BatchOutputs(batch.rows, {}, error=error)]
        request.batch.is_separate = True
        return request

    def predict(self, samples: Iterable[Sample]) -> Iterator[Prediction]:
        """The results in order, computed a batch at a time."""
        batch: list[Sample] = []
        size = 0
        for sample in samples:
            batch.append(sample)
            size += sample.nbytes
            if len(batch) >= self.batch_size or size >= _BATCH_BYTES:
                yield from map(self.pipeline.read, self.run(batch))
                batch, size = [], 0
        yield from map(self.pipeline.read, self.run(batch))
