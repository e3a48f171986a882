"""The worker that runs models: it does what its scheduler says, one turn at a time, and sees only arrays."""

import logging
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from litesplit.config import Config, Limits
from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.executable import WAIT, Work
from litesplit.engine.runtime.runner import Request, SequenceState
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import DeadlineExceeded, LitesplitError, OutOfMemory, QueueFull
from litesplit.logs import log_internal_error, request_id
from litesplit.store.models import ModelStore
from litesplit.workers.compilers.inductor import ChildCompiler
from litesplit.workers.compilers.triton_kernels import prepare_in_background
from litesplit.workers.ipc.messages import Call, FindSequence, Infer, Inferred, Reply, StepOutcome
from litesplit.workers.ipc.supervision import Heartbeat, WorkerSpec
from litesplit.workers.process_setup import open_own_device
from litesplit.workers.worker.batcher import TURN_SECONDS, past_deadline
from litesplit.workers.worker.model_cache import ModelCache
from litesplit.workers.worker.open_request import OpenRequest
from litesplit.workers.worker.scheduler import NewBatch, Pace, Scheduler
from litesplit.workers.worker.sequences import Sequences
from litesplit.workers.worker.steps import CALLERS_STATE, Steps
from litesplit.workers.worker.trial_runs import starting
from litesplit.workers.worker.unbatched_jobs import unbatched_job

log = logging.getLogger(__name__)
_MEMORY_CHECK_SECONDS = 1.0


class _Member(NamedTuple):
    """A request's rows in a batch."""

    request: OpenRequest
    start: int
    rows: Request


@dataclass(slots=True, eq=False)
class _RunningBatch:
    members: list[_Member]
    work: Work
    pace: Pace
    # Its results are thrown away, as it only measures the pace.
    is_trial: bool
    # The time of its own turns, and how much of that went into tracing and the like.
    seconds: float = 0
    preparing_seconds: float = 0


@dataclass(slots=True, eq=False)
class _UnbatchedJob:
    call: Call
    work: Generator[object, None, Any] | None = None


class InferenceWorker:
    """A caller's deadline only stops that caller's work. The supervisor waits the server's timeout for every step."""

    def __init__(self, config: Config, spec: WorkerSpec, heartbeat: Heartbeat) -> None:
        self.config = config
        self.heartbeat = heartbeat
        self.device = open_own_device(spec.device, spec.threads, Kernels(config.kernels), config.tile_cache)
        self.device.preparing = self._preparing
        self.device.progress = self._beat
        self.device.sharers = spec.workers_on_device
        if config.compile_cache:
            self.device.compiler = ChildCompiler(config.compile_cache, config.limits.max_compile_cache_bytes)
        self.backlog = prepare_in_background(self.device, spec.threads)
        self.cache = ModelCache(store=ModelStore(config.store), limits=config.limits, device=self.device, spec=spec)
        self.needs_trim = False
        self.memory_checked_at = 0.0
        self.preparing_seconds = 0.0
        self.sequences = Sequences(config.limits, spec.sequences_fd)
        self.scheduler: Scheduler[_RunningBatch | _UnbatchedJob] = Scheduler(lambda: self.cache.budget_bytes)
        self.steps = Steps(self.sequences, self._start_step, self._refuse)
        self.requests: dict[int, OpenRequest] = {}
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
        return bool(self.scheduler or self.replies or self.backlog)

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

    def pin(self, arena: Array) -> None:
        """Let a GPU read an HTTP process's samples where they lie."""
        if self.device.graph_api:
            try:
                self.device.graph_api.pin(arena)
            except RuntimeError as error:
                log.warning("Shared memory cannot be pinned, so each sample is copied once more: %s", error)

    def accept(self, call: Call, file: int | None) -> None:
        job = call.job
        if isinstance(job, Infer):
            request = self.requests[call.call_id] = OpenRequest(call, job)
            if job.step:
                self.steps.add(request)
            else:
                self.scheduler.add(request.as_queued())
        elif isinstance(job, FindSequence):
            self.replies.append(Reply(call.call_id, self.sequences.models_by_name.get((job.name, job.sequence))))
        else:
            self.scheduler.pause(call.call_id, job.model_id, _UnbatchedJob(call))

    def _start_step(self, request: OpenRequest) -> None:
        if request.job.rows:
            self.scheduler.add(request.as_queued())
            return
        state = request.sequence and request.sequence.state
        assert state
        call_id = request.call.call_id
        held = Inferred.unrun(request.job.model_id, *request.plan)._replace(
            ticket=call_id, state=(state.values or {}).get(CALLERS_STATE, b"")
        )
        self._close(request, Reply(call_id, held), state)

    def cancel(self, call_id: int) -> bool:
        if not (request := self.requests.get(call_id)):
            self.scheduler.drop(call_id)
            self.steps.settle(call_id, StepOutcome.NOT_SENT)
            return False
        if request.job.step and request.sequence is None:
            self.steps.remove(request)
        self._refuse(request, past_deadline())
        return True

    def forget(self, model_id: str) -> None:
        self.cache.forget(model_id)
        self.sequences.forget(model_id)

    def advance(self) -> Iterator[Reply]:
        self.sequences.expire(now := time.monotonic())
        self.backlog.take_turn(is_idle=not (self.scheduler or self.replies))
        turn = self.scheduler.next_turn(now)
        if isinstance(turn, NewBatch):
            self._start(turn)
        elif isinstance(turn, _RunningBatch):
            self._resume(turn, self._begin_turn([member.request.call for member in turn.members]))
        elif turn:
            self._run_unbatched_job(turn)
        if self.needs_trim or now > self.memory_checked_at + _MEMORY_CHECK_SECONDS:
            self._beat()
            self.cache.trim(only_if_over=not self.needs_trim)
            self.needs_trim = False
            self.memory_checked_at = now
        replies, self.replies = self.replies, []
        return iter(replies)

    def _begin_turn(self, calls: Sequence[Call]) -> float:
        """Record what is about to run, beside what is on the device, and return when its turn is over."""
        running = [call.call_id for call in calls]
        for batch in self.scheduler.in_flight:
            assert isinstance(batch, _RunningBatch)
            running += [member.request.call.call_id for member in batch.members]
        request_id.set(calls[0].request_id)
        self.heartbeat.set_running(running)
        self._beat()
        return time.monotonic() + TURN_SECONDS

    def _run_unbatched_job(self, job: _UnbatchedJob) -> None:
        call, turn_ends = job.call, self._begin_turn([job.call])
        try:
            if time.monotonic() > call.deadline:
                raise past_deadline()
            job.work = job.work or unbatched_job(call, self.cache.get(call.job.model_id))
            while True:
                # Never while the device may be reading its inputs, since a paused job is dropped at once if cancelled.
                if (pause := next(job.work)) is WAIT or (pause is not None and time.monotonic() > turn_ends):
                    self.scheduler.pause(call.call_id, call.job.model_id, job)
                    return
        except StopIteration as done:
            self.replies.append(Reply(call.call_id, done.value))
        except Exception as error:
            self.replies.append(Reply(call.call_id, error=self._reportable(error)))
        self.needs_trim = True

    def _start(self, new: NewBatch) -> None:
        for queued in new.expired:
            self._refuse(self.requests[queued.call_id], past_deadline())
        if not (requests := [self.requests[each.request.call_id] for each in new.slices]):
            return
        turn_ends = self._begin_turn([request.call for request in requests])
        try:
            runner = self.cache.get(requests[0].job.model_id)
        except Exception as error:
            self._fail(requests, error)
            return
        members = []
        for request, (_, start, stop) in zip(requests, new.slices, strict=True):
            try:
                members.append(_Member(request, start, request.begin_slice(runner, start, stop)))
            except Exception as error:
                self._fail([request], error)
        if members:
            # Loading was a step of its own.
            self._beat()
            work = starting(runner, [member.rows for member in members])
            self._resume(_RunningBatch(members, work, pace=new.pace, is_trial=new.is_trial), turn_ends)

    def _resume(self, batch: _RunningBatch, turn_ends: float) -> None:
        """Give the batch a turn, or the rest of the one in which it was made."""
        start, prepared = time.monotonic(), self.preparing_seconds
        try:
            is_done = self._run_turn(batch, turn_ends)
        except Exception as error:
            self._fail([member.request for member in batch.members], error)
            is_done = True
        now = time.monotonic()
        batch.seconds += now - start
        batch.preparing_seconds += self.preparing_seconds - prepared
        if is_done:
            self._finish(batch, now)

    def _run_turn(self, batch: _RunningBatch, turn_ends: float) -> bool:
        """Run the batch until it waits for the device or its turn is over. Returns whether it is done or unwanted."""
        first = batch.members[0].request
        for pause in batch.work:
            if pause is None:
                self.scheduler.in_flight.append(batch)
                # Its next slice is copied while this one computes.
                if first.queued and not batch.is_trial:
                    self.scheduler.add(first.queued)
                return False
            if (now := time.monotonic()) > turn_ends or pause is WAIT:
                for request, _, _ in batch.members:
                    if now > request.call.deadline:
                        self._refuse(request, past_deadline())
                if all(member.request.error for member in batch.members):
                    return True
                self.scheduler.pause(-id(batch), first.job.model_id, batch)
                return False
        return True

    def _finish(self, batch: _RunningBatch, now: float) -> None:
        outputs = [[] if member.request.error else member.rows.outputs() for member in batch.members]
        rows = sum([member.rows.samples.count for member in batch.members])
        if all(parts and not parts[-1].error for parts in outputs):
            sample_bytes = max([request.queued.sample_bytes for request, _, _ in batch.members if request.queued])
            is_mapped = "torch" in [ran.backend for ran in outputs[-1][-1].partitions]
            batch.pace.record(rows, sample_bytes, batch.seconds - batch.preparing_seconds, is_mapped)
        for (request, start, done), parts in zip(batch.members, outputs, strict=True):
            assert request.queued
            request.running.remove(done)
            request.compute_seconds += batch.seconds
            if request.error:
                self._refuse(request, request.error)
                continue
            try:
                if not batch.is_trial and request.add_outputs(start, parts, rows, self.config.limits):
                    self._answer(request, batch.pace, now)
            except Exception as error:
                self._fail([request], error)
            self.scheduler.add(request.queued)

    def _answer(self, request: OpenRequest, pace: Pace, now: float) -> None:
        inferred, state = request.result(pace, now)
        if request.sequence and now > request.call.deadline:
            raise DeadlineExceeded("The deadline passed before the step ended: raise timeout_ms.")
        self._close(request, Reply(request.call.call_id, inferred), state)

    def _refuse(self, request: OpenRequest, error: LitesplitError) -> None:
        """End the request with its first error.

        The reply waits until no batch holds any of its rows, since it lets the caller use their memory again, and lets
        a sequence's next step start.
        """
        request.error = request.error or error
        if request.queued:
            self.scheduler.remove(request.queued)
        for running in request.running:
            running.batch.give_up()
        if not request.running:
            self._close(request, Reply(request.call.call_id, error=request.error))

    def _close(self, request: OpenRequest, reply: Reply, state: SequenceState | None = None) -> None:
        """`state` is what a step has computed."""
        del self.requests[request.call.call_id]
        self.replies.append(reply)
        if request.queued:
            self.scheduler.remove(request.queued)
        if request.sequence:
            self.steps.end(request, state)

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
