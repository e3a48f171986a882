"""The worker that turns files and texts into samples, and outputs into results. It has no torch, and runs no model."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from PIL import Image

from litesplit.config import MIB, Config
from litesplit.engine.media.formats import START_BYTES, File, Kind, kind_of
from litesplit.engine.results.encoding import json_fields, to_json
from litesplit.engine.tasks.landmarks.bundle import LandmarkBundle, landmark_bundle
from litesplit.engine.tasks.landmarks.streams import LandmarkPipeline
from litesplit.engine.tasks.pipeline import Pipeline, Sample, SampleBatch, TaskPipeline, with_outputs
from litesplit.engine.tasks.predictions import text_name
from litesplit.engine.tasks.preprocess.files import decoding_inputs
from litesplit.engine.tasks.settings import Files
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tensors.outputs import BatchOutputs
from litesplit.engine.tflite.archives import is_model
from litesplit.engine.tflite.bundles import read_bundle
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError, OutOfMemory
from litesplit.logs import log_internal_error, request_id
from litesplit.store.models import ModelStore
from litesplit.system.heap import release_freed_memory
from litesplit.workers.ipc.codec import unpacked_settings
from litesplit.workers.ipc.messages import (
    AnswerRound,
    Call,
    Decode,
    FindLandmarks,
    LandmarkRound,
    Postprocess,
    Postprocessed,
    PredictInput,
    Preprocess,
    Preprocessed,
    Rank,
    Reply,
    Resume,
    SentFile,
    WorkerEnded,
)
from litesplit.workers.ipc.shared_memory import STEP_BYTES
from litesplit.workers.ipc.supervision import Heartbeat
from litesplit.workers.process_setup import set_up_own_process
from litesplit.workers.worker.batcher import TURN_SECONDS, Batcher, past_deadline
from litesplit.workers.worker.landmark_job import LandmarkJob
from litesplit.workers.worker.model_source import ModelSource

# A bundle is kept with its weights.
_CACHED_MODELS, _CACHED_BUNDLES = 256, 8
# A pipeline counts as its settings' bytes, which labels can make many, and at least so many.
_PIPELINE_BYTES, _CACHED_PIPELINE_BYTES = 1 << 16, 32 * MIB
# A batch ends at so many samples, or at so many bytes of inputs and outputs.
_BATCH_SAMPLES, _BATCH_BYTES = 64, 4 * MIB
# What one ranked score takes in the HTTP process.
_RANKED_BYTES = 256
# Jobs that are waiting already run in a row for so long, and are answered together. Their samples then reach the
# HTTP process and the worker together too, which costs those far less than one at a time.
_GATHERING_SECONDS, _JOBS_IN_A_TURN = 0.025, 32
_Work = Generator[object, None, Any]


class _Built(NamedTuple):
    pipeline: Pipeline
    # Its JSON: in general, and where all inputs are arrays.
    summaries: Sequence[bytes]
    # One sample's, as far as the file states them.
    output_bytes: int
    cost: int


class _Cursor(NamedTuple):
    """The samples of a `Preprocess` that are still to come."""

    next: Sample
    rest: Iterator[Sample]
    output_bytes: int
    deadline: float


@dataclass(slots=True, eq=False)
class _Task:
    call: Call
    work: _Work
    is_long: bool


class DecoderWorker:
    # For its status: it has no device.
    dropped_kernels = gpu_memory_bytes = 0

    def __init__(self, config: Config, heartbeat: Heartbeat) -> None:
        set_up_own_process()
        Image.init()
        self.config = config
        self.heartbeat = heartbeat
        self.source = ModelSource(ModelStore(config.store))
        self.models: Sequence[str] = ()
        # For each model its signatures, which hold none of its weights.
        self._signatures: LRUCache[str, dict[str, TaskDetection]] = LRUCache(_CACHED_MODELS)
        self._bundles: LRUCache[str, LandmarkBundle] = LRUCache(_CACHED_BUNDLES)
        self._pipelines: LRUCache[tuple[str, str, bytes], _Built] = LRUCache(
            _CACHED_PIPELINE_BYTES, lambda built: built.cost
        )
        self._tasks: Batcher[_Task] = Batcher()
        self.cursors: dict[int, _Cursor | LandmarkJob] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._tasks)

    def accept(self, call: Call, file: int | None) -> None:
        job = call.job
        cursor = self.cursors.pop(job.cursor, None) if isinstance(job, Resume | AnswerRound) else None
        is_long = job.is_long if isinstance(job, Preprocess | Postprocess) else isinstance(job, Resume)
        self._queue(_Task(call, self._working(call, cursor), is_long))

    def _queue(self, task: _Task, first: bool = False) -> None:
        """Each kind of job has a queue for small requests and one for large ones, and all take turns."""
        job = task.call.job
        self._tasks.add(task.call.call_id, job.model_id, (type(job), task.is_long), task, 1, first)

    def cancel(self, call_id: int) -> bool:
        self._tasks.remove(call_id)
        self.cursors.pop(call_id, None)
        return False

    def forget(self, model_id: str) -> None:
        self.source.forget(model_id)
        self._signatures.pop(model_id, None)
        self._bundles.pop(model_id, None)
        self._list_models()
        for key in [key for key in self._pipelines if key[0] == model_id]:
            del self._pipelines[key]

    def advance(self) -> Iterator[Reply]:
        now = time.monotonic()
        # Nobody cancels the cursors of an HTTP process that has ended.
        for call_id in [call_id for call_id, cursor in self.cursors.items() if cursor.deadline < now]:
            del self.cursors[call_id]
        if not self._tasks:
            return
        # Half are left, so that there is work while these go round.
        tasks = deque(self._tasks.take(lambda _: min(len(self._tasks) // 2, _JOBS_IN_A_TURN)))
        while tasks and (reply := self._run(tasks[0], now + TURN_SECONDS)):
            tasks.popleft()
            yield reply
            if time.monotonic() > now + _GATHERING_SECONDS:
                break
        # Ahead of their like, so that only one of those holds half its result.
        for task in reversed(tasks):
            self._queue(task, first=True)
        if time.monotonic() > now + 4 * TURN_SECONDS:
            # What took so long may have taken much memory, and every decoder would come to keep as much.
            release_freed_memory()

    def _run(self, task: _Task, turn_ends: float) -> Reply | None:
        """The task's reply, or None if it has not ended within the turn."""
        call = task.call
        request_id.set(call.request_id)
        self.heartbeat.set_running([call.call_id])
        self.heartbeat.beat(self.config.timeout)
        try:
            if time.monotonic() > call.deadline:
                raise past_deadline()
            while True:
                next(task.work)
                if time.monotonic() > turn_ends:
                    task.is_long = True
                    return None
        except StopIteration as done:
            return Reply(call.call_id, done.value)
        except (LitesplitError, WorkerEnded) as error:
            return Reply(call.call_id, error=error.with_traceback(None))
        except MemoryError:
            advice = "Memory ran out while the input was decoded or read: send a smaller one, or provide more memory."
            return Reply(call.call_id, error=OutOfMemory(advice))
        except Exception as error:
            return Reply(call.call_id, error=log_internal_error(error))

    def _working(self, call: Call, cursor: _Cursor | LandmarkJob | None) -> _Work:
        """Work that yields wherever it may be paused or given up, and returns the call's result."""
        job = call.job
        if isinstance(job, Preprocess):
            built = self._built(job)
            # Copies, since the samples may outlast the call's slots.
            others = {name: array.copy() for name, array in job.other_inputs.items()}
            return self._next_batch(call, built.pipeline.prepare_all(_named(job.inputs), others), built.output_bytes)
        if isinstance(job, FindLandmarks):
            pipeline = LandmarkPipeline(
                self._bundle(job.model_id), self.config.limits, *unpacked_settings(job.settings)
            )
            first = self._next_round(call, LandmarkJob(job, pipeline, _named(job.inputs), deadline=call.deadline))
            return first._replace(summary=_summary(job.model_id, pipeline))
        if isinstance(job, AnswerRound) and isinstance(cursor, LandmarkJob):
            return self._next_round(call, cursor, job.outputs)
        if isinstance(cursor, _Cursor):
            return self._next_batch(call, chain([cursor.next], cursor.rest), cursor.output_bytes, cursor.rest)
        if isinstance(job, Resume | AnswerRound):
            # The process that had its cursor has been replaced.
            raise WorkerEnded(was_running=False)
        if isinstance(job, Postprocess):
            return (yield from self._postprocessing(job))
        if isinstance(job, Decode):
            settings, saved = unpacked_settings(job.settings)
            files = {name: Files(list(map(_file, each)), settings, saved) for name, each in job.files.items()}
            return (yield from decoding_inputs(self._model(job.model_id)[job.signature], files, self.config.limits))
        if isinstance(job, Rank):
            ranker = self._model(job.model_id)[job.signature].ranker
            entries = ranker.entries(job.outputs, job.shapes, job.count)
            self.config.limits.check_reply(job.outputs.nbytes + _RANKED_BYTES * entries)
            return (yield from ranker.ranking(job.outputs, job.shapes, job.count, job.is_batch))
        if job.model_id not in self.models:
            content = self.source.content(job.model_id)
            (self._model if is_model(content) else self._bundle)(job.model_id, content)
        return []

    def _model(self, model_id: str, content: bytes | None = None) -> dict[str, TaskDetection]:
        if model_id not in self._signatures:
            model = read_model(content or self.source.content(model_id), self.config.limits)
            metadata = read_metadata(model)
            self._signatures[model_id] = {each.key: TaskDetection(model, each, metadata) for each in model.entry_points}
            self._list_models()
        return self._signatures[model_id]

    def _bundle(self, model_id: str, content: bytes | None = None) -> LandmarkBundle:
        if model_id not in self._bundles:
            bundle = read_bundle(content or self.source.content(model_id), self.config.limits)
            assert bundle
            self._bundles[model_id] = landmark_bundle(bundle)
            self._list_models()
        return self._bundles[model_id]

    def _list_models(self) -> None:
        self.models = tuple(sorted([*self._signatures, *self._bundles]))

    def _next_round(
        self, call: Call, landmarks: LandmarkJob, outputs: Sequence[Sequence[BatchOutputs]] = ()
    ) -> LandmarkRound:
        # Copies, since some outputs are read only after the call's slots have been given back.
        own = [[x._replace(arrays={name: y.copy() for name, y in x.arrays.items()}) for x in each] for each in outputs]
        asked = landmarks.next_round(call.call_id, own)
        if asked.cursor is not None:
            self.cursors[asked.cursor] = landmarks
        return asked

    def _built(self, job: Preprocess | Postprocess) -> _Built:
        """The pipeline for the job's model and settings, which is built at their first use."""
        key = job.model_id, job.signature, job.settings
        if not (built := self._pipelines.get(key)):
            model = self._model(job.model_id)[job.signature]
            pipeline = Pipeline(model, self.config.limits, *unpacked_settings(job.settings))
            built = self._pipelines[key] = _Built(
                pipeline=pipeline,
                summaries=[_summary(job.model_id, pipeline, only_arrays) for only_arrays in (False, True)],
                output_bytes=sum(port.tensor.size * port.tensor.dtype.numpy.itemsize for port in model.ports.outputs),
                cost=min(_PIPELINE_BYTES + len(job.settings), _CACHED_PIPELINE_BYTES),
            )
        return built

    def _next_batch(
        self, call: Call, samples: Iterator[Sample], output_bytes: int, rest: Iterator[Sample] | None = None
    ) -> Preprocessed:
        """A batch of what is ready within a turn. Any further samples are left under a cursor."""
        turn_ends = time.monotonic() + TURN_SECONDS
        batch = SampleBatch()
        cursor = None
        is_full = False
        for sample in samples:
            if is_full or not batch.add(sample):
                cursor = call.call_id
                self.cursors[cursor] = _Cursor(sample, rest or samples, output_bytes, deadline=call.deadline)
                break
            is_large = len(batch.origins) >= _BATCH_SAMPLES or batch.nbytes + batch.rows * output_bytes >= _BATCH_BYTES
            is_full = is_large or time.monotonic() > turn_ends
        return Preprocessed(origins=batch.origins, inputs=batch.stacked(), rows=batch.rows, cursor=cursor)

    def _postprocessing(self, job: Postprocess) -> Generator[object, None, Postprocessed]:
        built = self._built(job)
        limits = self.config.limits
        # One buffer, since orjson leaves kilobytes of spare room in each small result.
        results = bytearray()
        for computed in with_outputs(job.origins, job.parts):
            if results:
                results += b","
                yield None
            results += to_json(built.pipeline.read(computed))
            limits.check_reply(len(results), "results")
        return Postprocessed(np.frombuffer(results, np.uint8), built.summaries[job.only_arrays])


def _summary(model_id: str, pipeline: TaskPipeline, only_arrays: bool = False) -> bytes:
    fields = json_fields(pipeline.summary((), (), only_arrays))
    del fields["results"], fields["partitions"]
    return to_json({"model_id": model_id, **fields})


def _named(inputs: Sequence[PredictInput]) -> list[tuple[str, File | str]]:
    return [(text_name(given), given) if isinstance(given, str) else (given[0], _file(given)) for given in inputs]


def _file(sent: SentFile) -> File:
    """The file with bytes of its own, as the call's slot is lent only until the reply. A long recording has none."""
    name, content = sent
    is_long_recording = content.nbytes > STEP_BYTES and kind_of(content[:START_BYTES].tobytes()) is Kind.RECORDING
    return File(name, content.data if is_long_recording else content.tobytes())
