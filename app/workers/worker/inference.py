"""The worker that runs models. Small requests merge into batches, large ones run in slices, and all take turns."""

import time
from collections import deque
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Any

from cachetools import LRUCache

from litesplit.config import Config, Limits
from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.executable import WAIT, Work
from litesplit.engine.runtime.runner import ModelRunner, Request, SequenceState
from litesplit.errors import DeadlineExceeded, LitesplitError, OutOfMemory, QueueFull
from litesplit.logs import log_internal_error, request_id
from litesplit.store.models import ModelStore
from litesplit.workers.compilers.inductor import ChildCompiler
from litesplit.workers.compilers.triton_kernels import prepare_in_background
from litesplit.workers.ipc.messages import Call, FindSequence, Infer, Predict, Reply, StepOutcome
from litesplit.workers.ipc.supervision import Heartbeat, WorkerSpec
from litesplit.workers.process_setup import open_own_device
from litesplit.workers.worker.batcher import Batcher, Pace
from litesplit.workers.worker.model_cache import ModelCache
from litesplit.workers.worker.open_request import OpenRequest
from litesplit.workers.worker.sequences import Sequences
from litesplit.workers.worker.steps import Steps
from litesplit.workers.worker.trial_runs import starting
from litesplit.workers.worker.unbatched_jobs import unbatched_job

# One batch computes while the next is copied to the device.
_BATCHES_IN_FLIGHT = 2
# Work that has gone on for this long gives way to other work at its next pause.
TURN_SECONDS = 0.05
# All of a model's work that needs several turns shares one queue, so that its small requests get every other turn.
_LONG_WORK = None
# The share of a worker's memory that half-done requests may hold, before the later ones wait for the oldest.
_HALF_DONE_SHARE = 0.25
_MEMORY_CHECK_SECONDS = 1.0
_REMEMBERED_PACES = 1024


@dataclass(slots=True, eq=False)
class _Batch:
    """Whole requests, or a slice of one."""

    slices: list[tuple[OpenRequest, Request]]
    runner: ModelRunner
    work: Work
    pace: Pace
    # Its results are thrown away, as it only measures the pace.
    is_trial: bool = False
    # The time of its own turns, and how much of that went into tracing and the like.
    seconds: float = 0
    preparing_seconds: float = 0


@dataclass(slots=True, eq=False)
class _UnbatchedJob:
    call: Call
    work: Generator[object, None, Any] | None = None


def _past_deadline() -> DeadlineExceeded:
    return DeadlineExceeded("The deadline passed before the work was done: raise timeout_ms, or send less at once.")


class InferenceWorker:
    """A caller's deadline only stops that caller's work. The supervisor waits the server's timeout for every step."""

    def __init__(self, config: Config, spec: WorkerSpec, heartbeat: Heartbeat) -> None:
        self.config, self.heartbeat = config, heartbeat
        self.device = open_own_device(spec.device, spec.threads, Kernels(config.kernels), config.tile_cache)
        self.device.preparing, self.device.progress = self._preparing, self._beat
        self.device.sharers = spec.workers_on_device
        if config.compile_cache:
            self.device.compiler = ChildCompiler(config.compile_cache, config.limits.max_compile_cache_bytes)
        self.backlog = prepare_in_background(self.device, spec.threads)
        self.cache = ModelCache(store=ModelStore(config.store), limits=config.limits, device=self.device, spec=spec)
        self.needs_trim = False
        self.memory_checked_at = 0.0
        self.preparing_seconds = 0.0
        self.sequences = Sequences(config.limits)
        self.steps = Steps(self.sequences, self._enqueue, self._refuse)
        # Requests and jobs are queued under their call's id, and paused batches under a negative one.
        self.batcher: Batcher[OpenRequest | _Batch | _UnbatchedJob] = Batcher()
        self.paces: LRUCache[Hashable, Pace] = LRUCache(_REMEMBERED_PACES)
        self.requests: dict[int, OpenRequest] = {}
        # Requests that hold decoded files or outputs between turns, oldest first, and those that wait for room.
        self.half_done: dict[int, OpenRequest] = {}
        self.held_back: list[OpenRequest] = []
        self.in_flight: deque[_Batch] = deque()
        # Set by a turn that launched no second batch, since long work would otherwise keep the first waiting.
        self.is_collection_due = False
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

    @property
    def has_work(self) -> bool:
        return bool(self.batcher or self.in_flight or self.replies or self.backlog)

    def _beat(self) -> None:
        self.heartbeat.beat(self.config.timeout)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Tracing and timing are a step of their own, and no part of a model's pace."""
        self.needs_trim = True
        before, start = self.preparing_seconds, time.monotonic()
        self._beat()
        try:
            yield
        finally:
            self.preparing_seconds = before + time.monotonic() - start
            self._beat()

    def accept(self, call: Call, file: int | None) -> None:
        if isinstance(call.job, FindSequence):
            self.replies.append(Reply(call.call_id, self.sequences.models_by_name.get(call.job[:2])))
            return
        if not isinstance(call.job, Infer):
            self.batcher.add(call.call_id, call.job.model_id, _LONG_WORK, _UnbatchedJob(call), 1)
            return
        request = self.requests[call.call_id] = OpenRequest(call, call.job)
        if call.job.step:
            self.steps.add(request)
        else:
            self._enqueue(request)

    def _enqueue(self, request: OpenRequest) -> None:
        """Queue the request for its next turn, if it needs one and has no place yet."""
        call_id, job = request.call.call_id, request.job
        if request.is_over or call_id in self.batcher:
            return
        if rows := request.rows_left(self.cache.loaded.get(job.model_id)):
            kind = request.kind
            is_long = job.unbatched or (rows > 1 and rows > self._pace(kind).max_rows)
            self.batcher.add(call_id, job.model_id, _LONG_WORK if is_long else kind, request, rows)

    def _pace(self, kind: Hashable) -> Pace:
        return self.paces.get(kind) or self.paces.setdefault(kind, Pace())

    def _close(self, request: OpenRequest, state: SequenceState | None = None) -> None:
        """`state` is what a step has computed."""
        call_id, request.is_over = request.call.call_id, True
        del self.requests[call_id]
        self.batcher.remove(call_id)
        if self.half_done.pop(call_id, None):
            waiting, self.held_back = self.held_back, []
            for other in waiting:
                self._enqueue(other)
        if request.sequence:
            self.steps.end(request, state)

    def _refuse(self, request: OpenRequest, error: LitesplitError) -> None:
        if not request.is_over:
            self.replies.append(Reply(request.call.call_id, error=error))
            self._close(request)

    def cancel(self, call_id: int) -> None:
        request = self.requests.get(call_id)
        if request is None:
            self.batcher.remove(call_id)
            self.steps.settle(call_id, StepOutcome.NOT_SENT)
            return
        for row in request.checked.rows[request.rows_done : request.rows_started] if request.checked else ():
            row.deadline = -inf
        if request.job.step and request.sequence is None:
            self.steps.remove(request)
        if request.sequence and request.rows_started:
            # A step that is running ends as one that is late, since the next must not start beside it.
            request.call = request.call._replace(deadline=-inf)
        else:
            self._close(request)

    def forget(self, model_id: str) -> None:
        self.cache.forget(model_id)
        self.sequences.forget(model_id)

    def advance(self) -> Iterator[Reply]:
        self.sequences.expire(now := time.monotonic())
        self.backlog.take_turn(is_idle=not (self.batcher or self.in_flight or self.replies))
        if self.batcher and (flying := len(self.in_flight)) < _BATCHES_IN_FLIGHT and not self.is_collection_due:
            taken = self.batcher.take(lambda kind: 1 if kind is _LONG_WORK else self._pace(kind).max_rows)
            if isinstance(taken[0], _UnbatchedJob):
                self._run_unbatched_job(taken[0])
            elif isinstance(taken[0], _Batch):
                self._resume(taken[0])
            else:
                self._start([request for request in taken if isinstance(request, OpenRequest)])
            self.is_collection_due = 0 < flying == len(self.in_flight)
        elif self.in_flight:
            self.is_collection_due = False
            self._resume(self.in_flight.popleft())
        if self.needs_trim or now > self.memory_checked_at + _MEMORY_CHECK_SECONDS:
            self._beat()
            self.cache.trim(only_if_over=not self.needs_trim)
            self.needs_trim, self.memory_checked_at = False, now
        replies, self.replies = self.replies, []
        return iter(replies)

    def _begin_turn(self, calls: Sequence[Call]) -> float:
        """Record what is about to run, beside what is on the device, and return when its turn is over."""
        running = [call.call_id for call in calls]
        for batch in self.in_flight:
            running += [request.call.call_id for request, _ in batch.slices]
        request_id.set(calls[0].request_id)
        self.heartbeat.set_running(running)
        self._beat()
        return time.monotonic() + TURN_SECONDS

    def _run_unbatched_job(self, job: _UnbatchedJob) -> None:
        call, turn_ends = job.call, self._begin_turn([job.call])
        try:
            if time.monotonic() > call.deadline:
                raise _past_deadline()
            job.work = job.work or unbatched_job(call, self.cache.get(call.job.model_id))
            while True:
                if next(job.work) is WAIT or time.monotonic() > turn_ends:
                    self.batcher.add(call.call_id, call.job.model_id, _LONG_WORK, job, 1)
                    return
        except StopIteration as done:
            self.replies.append(Reply(call.call_id, done.value))
        except Exception as error:
            self.replies.append(Reply(call.call_id, error=self._reportable(error)))
        # A prediction is ordinary serving, and the next would only take the freed memory back.
        self.needs_trim |= not isinstance(call.job, Predict)

    def _start(self, requests: list[OpenRequest]) -> None:
        now = time.monotonic()
        for request in requests:
            if request.call.deadline <= now:
                self._refuse(request, _past_deadline())
        requests = [request for request in requests if not request.is_over and self._has_room(request)]
        if not requests:
            return
        turn_ends = self._begin_turn([request.call for request in requests])
        try:
            runner = self.cache.get(requests[0].job.model_id)
            batch = self._batch(requests, runner, turn_ends)
            # Loading and decoding were a step of their own.
            self._beat()
        except Exception as error:
            self._fail(requests, error)
            return
        if not batch or len(batch.slices) < len(requests):
            batched = {request for request, _ in batch.slices} if batch else set()
            for request in requests:
                if request not in batched:
                    self._continue_later(request)
        if batch:
            self._resume(batch, turn_ends)

    def _has_room(self, request: OpenRequest) -> bool:
        """Whether the request may go on. If not, it is held back until a half-done request ends."""
        call_id = request.call.call_id
        if call_id not in self.half_done or call_id == next(iter(self.half_done)):
            return True
        held = sum(other.decoded_bytes + other.reply_bytes for other in self.half_done.values())
        if held <= _HALF_DONE_SHARE * self.cache.budget_bytes:
            return True
        self.held_back.append(request)
        return False

    def _continue_later(self, request: OpenRequest) -> None:
        if not request.is_over:
            if request.decoded_bytes or request.reply_bytes:
                self.half_done[request.call.call_id] = request
            self._enqueue(request)

    def _batch(self, requests: list[OpenRequest], runner: ModelRunner, turn_ends: float) -> _Batch | None:
        """A batch of the requests that are ready within this turn and fit, or of a slice of one that is too large."""
        pace = self._pace(requests[0].kind)
        slices, rows = [], 0
        is_trial = False
        for request in requests:
            if not self._check(request, runner, turn_ends if request is requests[0] else turn_ends + TURN_SECONDS):
                if request.is_over:
                    continue
                break
            left = request.rows_left(runner)
            if rows + left <= pace.batch_rows(request.sample_bytes):
                slices.append((request, request.next_slice(left)))
                rows += left
            elif not slices:
                is_trial = not (pace.is_known or request.has_timed_a_sample)
                size = pace.slice_rows(left, request.sample_bytes)
                slices.append((request, request.trial_sample() if is_trial else request.next_slice(size)))
                break
        if not slices:
            return None
        start = time.monotonic()
        work = starting(runner, [part for _, part in slices])
        seconds = time.monotonic() - start
        return _Batch(slices, runner, work, pace, is_trial, seconds, seconds)

    def _check(self, request: OpenRequest, runner: ModelRunner, until: float) -> bool:
        """Decode and check the inputs until that time, and return whether they are ready. Replies if they are wrong."""
        try:
            while not request.checked:
                request.check_more(runner)
                if request.decoding and time.monotonic() > until:
                    return False
        except Exception as error:
            self._fail([request], error)
            return False
        return True

    def _resume(self, batch: _Batch, turn_ends: float | None = None) -> None:
        """Give the batch a turn, or the rest of the one in which it was made."""
        if turn_ends is None:
            turn_ends = self._begin_turn([request.call for request, _ in batch.slices])
        start, prepared = time.monotonic(), self.preparing_seconds
        try:
            is_done = self._run_turn(batch, turn_ends)
        except Exception as error:
            self._fail([request for request, _ in batch.slices], error)
            return
        now = time.monotonic()
        batch.seconds += now - start
        batch.preparing_seconds += self.preparing_seconds - prepared
        if is_done:
            self._finish(batch, now)

    def _run_turn(self, batch: _Batch, turn_ends: float) -> bool:
        """Run the batch until it waits for the device or its turn is over, and return whether it is done."""
        first = batch.slices[0][0]
        for pause in batch.work:
            if pause is None:
                self.in_flight.append(batch)
                # Its next slice is copied while this one computes.
                if not batch.is_trial:
                    self._continue_later(first)
                return False
            if (now := time.monotonic()) > turn_ends or pause is WAIT:
                for request, _ in batch.slices:
                    if now > request.call.deadline:
                        self._refuse(request, _past_deadline())
                if not all(request.is_over for request, _ in batch.slices):
                    self.batcher.add(-id(batch), first.job.model_id, _LONG_WORK, batch, 1)
                return False
        return True

    def _finish(self, batch: _Batch, now: float) -> None:
        rows = sample_bytes = 0
        has_failed = False
        for request, part in batch.slices:
            rows, sample_bytes = rows + len(part.rows), max(sample_bytes, request.sample_bytes)
            has_failed = has_failed or bool(part.error or part.rows[-1].error)
        if not has_failed:
            is_mapped = "torch" in [ran.backend for ran in part.rows[-1].ran]
            batch.pace.record(rows, sample_bytes, batch.seconds - batch.preparing_seconds, is_mapped)
        for request, part in batch.slices:
            request.compute_seconds += batch.seconds
            if not (request.is_over or batch.is_trial):
                try:
                    self._deliver(request, part, batch.runner, rows, now)
                except Exception as error:
                    self._fail([request], error)
            self._continue_later(request)

    def _deliver(self, request: OpenRequest, part: Request, runner: ModelRunner, batch_size: int, now: float) -> None:
        """Give the request the rows that have run, and reply if they were its last."""
        if not request.add_slice(part, runner, batch_size):
            return
        inferred, state = request.result(runner, now)
        if request.sequence and now > request.call.deadline:
            raise DeadlineExceeded("The deadline passed before the step ended: raise timeout_ms.")
        self.replies.append(Reply(request.call.call_id, inferred))
        self._close(request, state)

    def _fail(self, requests: Sequence[OpenRequest], error: Exception) -> None:
        reported = self._reportable(error, is_shared=len(requests) > 1)
        for request in requests:
            self._refuse(request, reported)

    def _reportable(self, error: Exception, is_shared: bool = False) -> LitesplitError:
        """The error to reply with, to one request or to several. Raises, which ends the worker, if CUDA is broken."""
        self.device.check_health()
        if not isinstance(error, MemoryError):
            # A traceback would keep the request's inputs until garbage is next collected.
            return error.with_traceback(None) if isinstance(error, LitesplitError) else log_internal_error(error)
        self.needs_trim = True
        if is_shared:
            return QueueFull("Memory ran out in a batch that this request shared with others: try again shortly.")
        return OutOfMemory(
            f"Memory ran out on {self.device}, whatever {Limits.variable('max_model_memory_bytes')} "
            "allows: send less at once, or provide more memory."
        )
