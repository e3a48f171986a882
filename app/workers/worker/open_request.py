"""An inference request in a worker, from its arrival to its reply."""

from dataclasses import dataclass, field

from litesplit.config import MIB, Limits
from litesplit.engine.options import Precision, RunOptions, TargetOptions
from litesplit.engine.runtime.runner import ModelRunner, Request, SequenceState
from litesplit.engine.tasks.landmarks.device_crops import runner_inputs
from litesplit.engine.tensors.outputs import BatchOutputs, check_succeeded, joined
from litesplit.engine.tensors.samples import BatchAxis, Samples
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import LitesplitError
from litesplit.workers.ipc.messages import Call, Infer, Inferred
from litesplit.workers.worker.scheduler import Pace, Queued
from litesplit.workers.worker.sequences import OpenSequence

# The outputs of requests that travel as one call should fit a slot.
_MERGED_OUTPUT_BYTES = 8 * MIB


@dataclass(slots=True, eq=False)
class OpenRequest:
    call: Call
    job: Infer
    inputs: dict[str, Array] = field(init=False)
    sequence: OpenSequence | None = None
    # Set once it may run, which for a step is after those before it.
    queued: Queued | None = None
    # Set once there is known to be memory for it.
    admitted: Request | None = None
    # Its slices that are in a batch, and so may still read its inputs.
    running: list[Request] = field(default_factory=list)
    rows_done: int = 0
    parts: list[BatchOutputs] = field(default_factory=list)
    # By their first row, the outputs of slices that have ended ahead of an earlier one, as they may on a GPU.
    early: dict[int, list[BatchOutputs]] = field(default_factory=dict)
    compute_seconds: float = 0
    # The largest batch that it was in.
    batch_size: int = 0
    # Its answer, which is sent once nothing of it is running.
    error: LitesplitError | None = None

    def __post_init__(self) -> None:
        self.inputs = runner_inputs(self.job.inputs, self.job.windows)

    @property
    def plan(self) -> tuple[TargetOptions, Precision]:
        chooser = self.sequence or self.job
        return chooser.target_options, chooser.precision

    def as_queued(self) -> Queued:
        job = self.job
        self.queued = Queued(
            call_id=self.call.call_id,
            model_id=job.model_id,
            kind=(job.model_id, job.signature, self.plan),
            rows=job.rows,
            sample_bytes=sum([array.nbytes for array in self.inputs.values()]) // job.rows,
            deadline=self.call.deadline,
            is_long=job.is_long,
            unbatched=job.unbatched,
        )
        return self.queued

    def begin_slice(self, runner: ModelRunner, start: int, stop: int) -> Request:
        """These rows as a request to run. Raises if there is no memory for the whole."""
        self.admitted = whole = self.admitted or self._admit(runner)
        self.running.append(whole if stop - start == self.job.rows else whole.rows(start, stop))
        return self.running[-1]

    def _admit(self, runner: ModelRunner) -> Request:
        job = self.job
        options = RunOptions(job.signature, *self.plan)
        if self.sequence:
            # Its name may have moved, so that it was checked against another model than its sequence's.
            sample = {name: array[0, ...] for name, array in job.inputs.items()}
            return runner.request(sample, options, self.sequence.state, self.call.deadline)
        samples = Samples(BatchAxis.EXTRA, job.rows, self.inputs)
        request = runner.admit(runner.signature(job.signature), samples, options, deadline=self.call.deadline)
        request.batch.is_separate = job.is_separate
        return request

    def add_outputs(self, start: int, parts: list[BatchOutputs], batch_size: int, limits: Limits) -> bool:
        """Take in what a slice gave, and return whether all have. Raises the error that ends the request, if any."""
        assert self.queued
        self.batch_size = max(self.batch_size, batch_size)
        self.queued.held_bytes += sum([part.nbytes for part in parts])
        # The HTTP process, which would have to hold them, is not disposable as a worker is.
        limits.check_reply(self.queued.held_bytes)
        self.early[start] = parts
        while following := self.early.pop(self.rows_done, None):
            if not self.job.is_separate:
                check_succeeded(following, self.job.rows > 1, self.rows_done)
            self.parts += following
            self.rows_done += sum([part.rows for part in following])
        return self.rows_done == self.job.rows

    def result(self, pace: Pace, now: float) -> tuple[Inferred, SequenceState]:
        """The reply, once every row is done, and the state for a sequence's next step."""
        job, queued, admitted = self.job, self.queued, self.admitted
        assert queued and admitted
        fitting = _MERGED_OUTPUT_BYTES * job.rows // max(queued.held_bytes, 1)
        inferred = Inferred(
            parts=self.parts if job.is_separate else [joined(self.parts, job.rows > 1)],
            model_id=job.model_id,
            target=admitted.target_options.target,
            precision=admitted.precision,
            batch_size=self.batch_size,
            queue_ms=round(1000 * (now - self.call.sent - self.compute_seconds), 3),
            compute_ms=round(1000 * self.compute_seconds, 3),
            batch_rows=min(pace.batch_rows(queued.sample_bytes), fitting),
            ticket=self.call.call_id if job.step else None,
        )
        return inferred, SequenceState(admitted.batch.state)
