"""Running files in batches, in order and in bounded memory. Threads decode the next and read the last meanwhile."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from litesplit.bulk.inputs import LoadedInput
from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.pipelines import DEFAULT_BATCH_SIZE, BulkPipeline, ResultPart
from litesplit.bulk.timings import cached_timing
from litesplit.config import MIB
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import InvalidSettings, LitesplitError
from litesplit.system.threads import default_threads
from litesplit.workers.process_setup import open_own_device

if TYPE_CHECKING:
    from litesplit.engine.runtime.runner import ModelRunner

P = TypeVar("P", bound=BulkPipeline)
_BYTES_AHEAD = 64 * MIB
_BATCH_BYTES = 64 * MIB
_PART_BYTES = 4 * MIB
_FEW_VALUES = 1 << 16


@dataclass(slots=True)
class _DecodedPart:
    """Some of what a file decodes to. A picture is one part with one item, and a long recording many parts."""

    input: LoadedInput
    # What is still to be decoded, or None in the file's last part.
    rest: Iterator[tuple[Any, int, int]] | None = None
    items: list[Any] = field(default_factory=list)
    samples: int = 0
    # Of the items, and of the file if it is in memory.
    nbytes: int = 0
    # Why decoding stopped after these items.
    error: LitesplitError | None = None


def runner_opener(
    job: BulkJob, compute: ComputeOptions, tiles: Path | None, timings: Path | None
) -> Callable[[TfliteModel], "ModelRunner"]:
    """Open the device, which imports torch, and return what gives a model its runner there."""
    from litesplit.engine.runtime.runner import ModelRunner

    threads = compute.threads or default_threads()
    device = open_own_device(compute.device, threads, compute.kernels, tiles)

    def open_runner(model: TfliteModel) -> ModelRunner:
        runner = ModelRunner(model=model, device=device, threads=threads, limits=job.limits)
        if timings and model.source:
            runner.timing_store = partial(cached_timing, timings, model.source)
        return runner

    return open_runner


class BatchRunner(Generic[P]):
    def __init__(
        self,
        pipeline: type[P],
        job: BulkJob,
        compute: ComputeOptions,
        tiles: Path | None = None,
        timings: Path | None = None,
    ) -> None:
        """`compute` names one device. The folders remember tuned kernels, and what `auto` has measured."""
        runner = runner_opener(job, compute, tiles, timings)(read_model(job.model, job.limits))
        self.pipeline = pipeline(runner, job)
        self._batch_size = self.pipeline.batch_size
        if not job.batch_size and _has_small_outputs(runner, job.options.signature):
            # LiteRT's threads spin while decoding takes their cores, so the two should take few and long turns.
            self._batch_size = max(self._batch_size, DEFAULT_BATCH_SIZE)
        self._pool = ThreadPoolExecutor(runner.threads)

    def run(self, inputs: Iterable[LoadedInput]) -> Iterator[ResultPart]:
        """The results, in the inputs' order. Raises an error that is no fault of any one input."""
        reading: Iterable[ResultPart] = ()
        for batch in self._batches(inputs):
            if fatal := next((each.error for each in batch if isinstance(each.error, InvalidSettings)), None):
                yield from reading
                raise fatal
            parts = [ResultPart(each.input, is_last=not each.rest, error=each.error) for each in batch]
            computed = self.pipeline.run([item for each in batch for item in each.items])
            by_part = (list(islice(computed, len(each.items))) for each in batch)
            if self.pipeline.has_postprocessor:
                earlier, reading = reading, self._pool.map(self.pipeline.read, parts, by_part)
                yield from earlier
            else:
                yield from map(self.pipeline.read, parts, by_part)
        yield from reading

    def _batches(self, inputs: Iterable[LoadedInput]) -> Iterator[list[_DecodedPart]]:
        """The decoded parts, in lists of a batch's samples or more, or fewer where those are large."""
        batch: list[_DecodedPart] = []
        samples = nbytes = 0
        for part in self._decoded(iter(inputs)):
            batch.append(part)
            samples += max(part.samples, 1)
            nbytes += part.nbytes
            if samples >= self._batch_size or nbytes >= _BATCH_BYTES:
                yield batch
                batch = []
                samples = nbytes = 0
        if batch:
            yield batch

    def _decoded(self, inputs: Iterator[LoadedInput]) -> Iterator[_DecodedPart]:
        # Each part that is being decoded, with the bytes of its file.
        ahead: deque[tuple[Future[_DecodedPart], int]] = deque()
        # What a file will unfold to is not known, so it is taken to be as much as the largest of late.
        unfolded = _BYTES_AHEAD // 2
        while True:
            while (
                len(ahead) < 2 * self._batch_size
                and sum(max(size, unfolded) for _, size in ahead) < _BYTES_AHEAD
                and (loaded := next(inputs, None))
            ):
                ahead.append((self._pool.submit(self._decode_part, loaded), _held_bytes(loaded)))
            if not ahead:
                return
            part = ahead.popleft()[0].result()
            unfolded = max(part.nbytes, unfolded // 2)
            if part.rest:
                ahead.appendleft((self._pool.submit(self._decode_part, part.input, part.rest), 0))
            yield part

    def _decode_part(self, loaded: LoadedInput, rest: Iterator[tuple[Any, int, int]] | None = None) -> _DecodedPart:
        """The input's first part, or the next of its `rest`."""
        part = _DecodedPart(loaded)
        try:
            if loaded.error:
                raise loaded.error
            items = rest or self.pipeline.prepare(loaded.as_file())
            for item, samples, nbytes in items:
                part.items.append(item)
                part.samples += samples
                part.nbytes += nbytes
                if len(part.items) > 1 and (part.samples >= self._batch_size or part.nbytes >= _PART_BYTES):
                    part.rest = items
                    break
        except LitesplitError as error:
            part.error = error
        part.nbytes += _held_bytes(loaded)
        return part


def _has_small_outputs(runner: "ModelRunner", key: str | None) -> bool:
    """Whether a sample's outputs are known to be small, as a batch's are all held until they are read."""
    signature = runner.signature(key)
    tensors = runner.model.graphs[signature.subgraph].tensors
    has_open_inputs = any(-1 in tensors[index].declared_shape for index in signature.inputs.values())
    return not has_open_inputs and sum(tensors[index].size for index in signature.outputs.values()) <= _FEW_VALUES


def _held_bytes(loaded: LoadedInput) -> int:
    return len(loaded.content) if isinstance(loaded.content, bytes) else 0
