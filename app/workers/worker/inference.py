"""The worker that runs models: it merges what has arrived into batches, and keeps each sequence's steps in order."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from litesplit.config import Config
from litesplit.engine.backends.batch_row import Work
from litesplit.engine.backends.torch.tiers.tiered_trace import MAX_ROWS
from litesplit.engine.dtypes import Array
from litesplit.engine.lru import Lru
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice, Files, Kernels, RunOptions
from litesplit.engine.results import json_fields
from litesplit.engine.runner import ModelRunner, Request
from litesplit.engine.tasks.files import decode_inputs
from litesplit.engine.tasks.ranking import top_of_request
from litesplit.errors import DeadlineExceeded, LitesplitError, TooLarge
from litesplit.logs import request_id
from litesplit.store.models import ModelStore
from litesplit.workers.compiler import ChildCompiler
from litesplit.workers.internal_error import log_internal_error
from litesplit.workers.ipc.heartbeat import Heartbeat
from litesplit.workers.ipc.messages import Call, Compare, Infer, Inferred, Reply, Tune
from litesplit.workers.ipc.worker_spec import WorkerSpec
from litesplit.workers.own_process import open_own_device
from litesplit.workers.worker.background_jobs import run_background_job
from litesplit.workers.worker.batcher import Batcher
from litesplit.workers.worker.model_cache import ModelCache
from litesplit.workers.worker.sequences import OpenSequence, SequenceKey, Sequences, key_of

# One batch computes while the next is copied to the device.
_BATCHES_IN_FLIGHT = 2
# How long a batch of several requests should take. Rows that run one by one gain only shared overhead.
_MAPPED_SECONDS, _LOOPED_SECONDS = 0.1, 0.01
_RANKED_BYTES = 256


@dataclass(slots=True, eq=False)
class _Request:
    call: Call
    job: Infer
    sequence: OpenSequence | None = None
    # Set once its inputs have been checked.
    checked: Request = field(init=False)

    @property
    def plan(self) -> tuple[Choice, Precision]:
        chooser = self.sequence or self.job
        return chooser.choice, chooser.precision


@dataclass(slots=True, eq=False)
class _Batch:
    requests: list[_Request]
    runner: ModelRunner
    work: Work
    rows: int
    started: float
    due: float


@dataclass(slots=True)
class _BatchLimit:
    """How many rows of one kind of request make a batch."""

    max_rows: int = 1


def _likely_rows(given: Array | Files) -> int:
    return len(given.files) if isinstance(given, Files) else len(given) if given.ndim > 1 else 1


def _batch_key(request: _Request) -> Hashable:
    job = request.job
    return job.model_id, job.signature, request.plan, job.unbatched and request.call.call_id


class InferenceWorker:
    def __init__(self, config: Config, spec: WorkerSpec, heartbeat: Heartbeat) -> None:
        self.config, self.heartbeat = config, heartbeat
        self.device = open_own_device(spec.device, spec.threads, Kernels(config.kernels), config.tile_cache)
        self.device.preparing = self._preparing
        if config.compile_cache:
            self.device.compiler = ChildCompiler(config.compile_cache, config.limits.max_compile_cache_bytes)
        self.cache = ModelCache(ModelStore(config.store), config.limits, self.device, spec)
        self.needs_trim = False
        self.sequences = Sequences(config.limits)
        self.batcher: Batcher[_Request | Call] = Batcher()
        self.batch_limits: Lru[Hashable, _BatchLimit] = Lru(1024)
        # For each sequence with a step under way, the steps that wait for it.
        self.later_steps: dict[SequenceKey, deque[_Request]] = {}
        self.opening: set[SequenceKey] = set()
        self.in_flight: deque[_Batch] = deque()
        self.replies: list[Reply] = []

    @property
    def models(self) -> Sequence[str]:
        return self.cache.ids

    @property
    def gpu_memory_bytes(self) -> int:
        return self.device.memory[0]

    @property
    def dropped_kernels(self) -> int:
        return self.device.kernels.dropped if self.device.kernels else 0

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Extend the deadline during tracing and timing, since later requests reuse their results."""
        self.needs_trim = True
        with self.heartbeat.extended(self.config.timeout):
            yield

    @property
    def has_work(self) -> bool:
        return bool(self.batcher or self.in_flight or self.replies)

    def accept(self, call: Call, file: int | None) -> None:
        if not isinstance(call.job, Infer):
            self.batcher.add(call.call_id, call.job.model_id, None, call, MAX_ROWS)
            return
        request = _Request(call, call.job)
        if call.job.step:
            if key_of(call.job) in self.later_steps:
                self.later_steps[key_of(call.job)].append(request)
                return
            self.later_steps[key_of(call.job)] = deque()
        if not self._enqueue(request):
            self._release(request)

    def _enqueue(self, request: _Request) -> bool:
        job = request.job
        try:
            if job.step:
                request.sequence = self.sequences.resume(job, time.monotonic(), len(self.opening))
                if key_of(job) not in self.sequences.open:
                    self.opening.add(key_of(job))
        except LitesplitError as error:
            self.replies.append(Reply(request.call.call_id, error=error))
            return False
        # Until the model is loaded this is a guess, and it only decides how many requests share a batch.
        rows = min(map(_likely_rows, job.inputs.values()), default=1)
        self.batcher.add(request.call.call_id, job.model_id, _batch_key(request), request, max(rows, 1))
        return True

    def _release(self, request: _Request) -> None:
        """Lets the sequence's next step go ahead."""
        if request.job.step:
            key = key_of(request.job)
            self.opening.discard(key)
            while self.later_steps[key]:
                if self._enqueue(self.later_steps[key].popleft()):
                    return
            del self.later_steps[key]

    def _reply(self, request: _Request, result: Inferred | None = None, error: LitesplitError | None = None) -> None:
        self.replies.append(Reply(request.call.call_id, result, error))
        self._release(request)

    def cancel(self, call_id: int) -> None:
        if isinstance(request := self.batcher.remove(call_id), _Request):
            self._release(request)
            return
        for steps in self.later_steps.values():
            for step in [step for step in steps if step.call.call_id == call_id]:
                steps.remove(step)

    def forget(self, model_id: str) -> None:
        self.cache.forget(model_id)
        self.sequences.forget(model_id)

    def advance(self) -> Iterator[Reply]:
        self.sequences.expire(time.monotonic())
        if self.batcher and len(self.in_flight) < _BATCHES_IN_FLIGHT:
            taken = self.batcher.take(lambda kind: self.batch_limits.get(kind, _BatchLimit).max_rows)
            if isinstance(taken[0], Call):
                self._run_background_job(taken[0])
            else:
                self._start([request for request in taken if isinstance(request, _Request)])
        elif self.in_flight:
            self._resume(self.in_flight.popleft())
        if self.needs_trim:
            self.needs_trim = False
            self.cache.trim()
        replies, self.replies = self.replies, []
        return iter(replies)

    def _run_background_job(self, call: Call) -> None:
        assert isinstance(call.job, Tune | Compare)
        request_id.set(call.request_id)
        self.heartbeat.set_running([call.call_id])
        self.heartbeat.set_deadline(max(call.deadline, time.monotonic() + self.config.timeout))
        try:
            self.replies.append(Reply(call.call_id, run_background_job(call.job, self.cache.get(call.job.model_id))))
        except Exception as error:
            self.replies.append(Reply(call.call_id, error=self._reportable(error)))
        self.needs_trim = True

    def _start(self, requests: list[_Request]) -> None:
        now = time.monotonic()
        for request in [request for request in requests if request.call.deadline <= now]:
            requests.remove(request)
            self._reply(request, error=DeadlineExceeded("The deadline passed in the queue: raise timeout_ms."))
        if not requests:
            return
        job = requests[0].job
        request_id.set(requests[0].call.request_id)
        self.heartbeat.set_running([request.call.call_id for request in requests])
        # Later requests reuse the loaded model, so one request's short deadline must not end the loading.
        self.heartbeat.set_deadline(max(now + self.config.timeout, *(request.call.deadline for request in requests)))
        try:
            runner = self.cache.get(job.model_id)
            requests = [request for request in requests if self._check(request, runner)]
            work = runner.start([request.checked for request in requests])
        except Exception as error:
            self._fail(requests, error)
            return
        if requests:
            rows = sum(len(request.checked.rows) for request in requests)
            due = max(request.call.deadline for request in requests)
            self._resume(_Batch(requests, runner, work, rows, time.monotonic(), due))

    def _check(self, request: _Request, runner: ModelRunner) -> bool:
        """Decodes and checks the inputs, or replies with what is wrong with them."""
        job, state = request.job, request.sequence.state if request.sequence else None
        try:
            inputs = decode_inputs(runner, runner.signature(job.signature), job.inputs)
            options = RunOptions(job.signature, *request.plan)
            request.checked = runner.request(inputs, options, state, request.call.deadline)
        except Exception as error:
            self._fail([request], error)
            return False
        return True

    def _resume(self, batch: _Batch) -> None:
        self.heartbeat.set_running(
            [request.call.call_id for other in (batch, *self.in_flight) for request in other.requests]
        )
        self.heartbeat.set_deadline(max(batch.due, time.monotonic()))
        try:
            for _ in batch.work:
                self.in_flight.append(batch)
                return
        except Exception as error:
            self._fail(batch.requests, error)
            return
        now = time.monotonic()
        mapped = any(ran.backend == "torch" for ran in batch.requests[-1].checked.rows[0].ran)
        fitting = batch.rows * (_MAPPED_SECONDS if mapped else _LOOPED_SECONDS) / max(now - batch.started, 1e-6)
        self.batch_limits.get(_batch_key(batch.requests[0]), _BatchLimit).max_rows = int(
            min(max(fitting, 1 + mapped), MAX_ROWS)
        )
        for request in batch.requests:
            try:
                self._reply(request, self._result(request, batch, now))
            except Exception as error:
                self._fail([request], error)

    def _fail(self, requests: Sequence[_Request], error: Exception) -> None:
        reported = self._reportable(error)
        for request in requests:
            self._reply(request, error=reported)

    def _reportable(self, error: Exception) -> LitesplitError:
        """The error to reply with. Raises, which ends the worker, if memory ran out or the CUDA context is broken."""
        if isinstance(error, MemoryError):
            raise error
        self.device.check_health()
        return error if isinstance(error, LitesplitError) else log_internal_error(error)

    def _check_reply_size(self, request: Request, top_k: int) -> None:
        """Refuse a reply that is too large for the HTTP process, which unlike a worker is not disposable."""
        arrays, limits = [x for sample in request.sample_outputs() for x in sample.values()], self.config.limits
        size = sum(array.nbytes + _RANKED_BYTES * min(array.size, top_k) for array in arrays)
        if size > limits.max_reply_bytes:
            raise TooLarge(f"The outputs take {size:,} bytes, past {limits.named('max_reply_bytes')}: ask for less.")

    def _result(self, request: _Request, batch: _Batch, now: float) -> Inferred:
        job, checked = request.job, request.checked
        self._check_reply_size(checked, job.top_k)
        result = batch.runner.result(checked)
        top = top_of_request(batch.runner, checked, job.top_k) if job.top_k else None
        if request.sequence:
            if now > request.call.deadline:
                raise DeadlineExceeded("The deadline passed before the step ended: raise timeout_ms.")
            self.sequences.commit(job, request.sequence, result.state, now)
        execution = {
            "target": checked.choice.target,
            "precision": checked.precision.value,
            "batch_size": batch.rows,
            "queue_ms": round(1000 * (batch.started - request.call.sent), 3),
            "compute_ms": round(1000 * (now - batch.started), 3),
            "partitions": [json_fields(partition) for partition in result.partitions],
        }
        return Inferred(result.outputs, execution, len(checked.rows), top)
