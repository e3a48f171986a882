"""An inference request in a worker, from its arrival to its reply."""

from collections.abc import Generator, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from litesplit.engine.options import Precision, RunOptions, TargetOptions
from litesplit.engine.results.encoding import json_fields
from litesplit.engine.runtime.backends.executable import Row
from litesplit.engine.runtime.runner import ModelRunner, Request, SequenceState
from litesplit.engine.tasks.postprocess.ranking import ranked_entries, top_of_request
from litesplit.engine.tasks.predictor import detect_task
from litesplit.engine.tasks.preprocess.files import decoding_inputs
from litesplit.engine.tasks.settings import Files
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import TooLarge
from litesplit.workers.ipc.messages import Call, Infer, Inferred
from litesplit.workers.worker.sequences import OpenSequence

_RANKED_BYTES = 256


@dataclass(slots=True, eq=False)
class OpenRequest:
    call: Call
    job: Infer
    sequence: OpenSequence | None = None
    # Set while its files are being decoded.
    decoding: Generator[int, None, dict[str, Any]] | None = None
    # Set once its inputs have been checked.
    checked: Request | None = None
    sample_bytes: int = 0
    has_timed_a_sample: bool = False
    # Its rows that have gone into a batch, and those that have come out.
    rows_started: int = 0
    rows_done: int = 0
    decoded_bytes: int = 0
    reply_bytes: int = 0
    compute_seconds: float = 0
    # The largest batch that it was in.
    batch_size: int = 0
    # Slices that have run ahead of an earlier one, each with the size of its batch.
    early: list[tuple[Request, int]] = field(default_factory=list)
    # For each output, the rankings of the samples that are done.
    top: dict[str, Any] = field(default_factory=dict)
    # It has had its reply, or its caller has left.
    is_over: bool = False

    @property
    def plan(self) -> tuple[TargetOptions, Precision]:
        chooser = self.sequence or self.job
        return chooser.target_options, chooser.precision

    @property
    def kind(self) -> Hashable:
        """What it has in common with the requests that may share its batch."""
        return self.job.model_id, self.job.signature, self.plan

    def rows_left(self, runner: ModelRunner | None) -> int:
        """Its rows that have not gone into a batch. This is a guess until its inputs have been checked."""
        if self.checked:
            return len(self.checked.rows) - self.rows_started
        fewest = 0
        for name, given in self.job.inputs.items():
            rows = len(given.files) if isinstance(given, Files) else len(given) if given.ndim else 1
            if rows <= 1 or not (isinstance(given, Files) or self._has_sample_axis(name, given, runner)):
                return 1
            fewest = min(fewest or rows, rows)
        return fewest or 1

    def _has_sample_axis(self, name: str, given: Array, runner: ModelRunner | None) -> bool:
        tensor = runner.inputs.get(self.job.signature, {}).get(name) if runner else None
        if tensor is None:
            return given.ndim > 1
        declared = tensor.declared_shape
        return given.ndim > len(declared) or (given.ndim == len(declared) and declared[0] == 1)

    def check_more(self, runner: ModelRunner) -> None:
        """Decode one more file or, if none is left, check the inputs and set `checked`."""
        job = self.job
        inputs = job.inputs
        if self.decoding is None and Files in map(type, inputs.values()):
            self.decoding = decoding_inputs(detect_task(runner, job.signature), inputs, runner.limits)
        if self.decoding:
            try:
                self.decoded_bytes += next(self.decoding)
                return
            except StopIteration as decoded:
                inputs, self.decoding = decoded.value, None
        state = self.sequence.state if self.sequence else None
        self.checked = runner.request(inputs, RunOptions(job.signature, *self.plan), state, self.call.deadline)
        self.sample_bytes = sum(array.nbytes for array in self.checked.rows[0].values.values())

    def next_slice(self, rows: int) -> Request:
        """So many of the rows that are left, as a request that shares them with this one."""
        assert self.checked
        first, self.rows_started = self.rows_started, self.rows_started + rows
        is_whole = rows == len(self.checked.rows)
        return self.checked if is_whole else replace(self.checked, rows=self.checked.rows[first : first + rows])

    def trial_sample(self) -> Request:
        """A copy of its first row, to be run only to see how long that takes."""
        assert self.checked
        self.has_timed_a_sample = True
        first = self.checked.rows[0]
        return replace(self.checked, rows=[Row(dict(first.values), first.state, first.deadline)])

    def add_slice(self, done: Request, runner: ModelRunner, batch_size: int) -> bool:
        """Take in a slice that has run, and return whether all have. Raises the error of the first failed sample."""
        assert self.checked
        if done.error:
            raise done.error
        if done is self.checked:
            self._add_next_slice(done, batch_size, runner)
            return True
        # On a GPU a slice is launched while the one before it runs, and may end first.
        self.early.append((done, batch_size))
        while self.rows_done < len(self.checked.rows):
            first = self.checked.rows[self.rows_done]
            following = next((entry for entry in self.early if entry[0].rows[0] is first), None)
            if following is None:
                return False
            self.early.remove(following)
            self._add_next_slice(*following, runner)
        return True

    def _add_next_slice(self, done: Request, batch_size: int, runner: ModelRunner) -> None:
        assert self.checked
        if done is not self.checked and any(row.error for row in done.rows):
            # The error names the sample by its place in the whole request.
            replace(self.checked, rows=self.checked.rows[: self.rows_done + len(done.rows)]).sample_outputs()
        self.rows_done += len(done.rows)
        self._count_reply_bytes(done, runner)
        self.batch_size = max(self.batch_size, batch_size)
        if self.job.top_k and not self.checked.samples.is_batch:
            self.top = top_of_request(runner, done, self.job.top_k)
        elif self.job.top_k:
            for name, ranked in top_of_request(runner, done, self.job.top_k).items():
                self.top.setdefault(name, []).extend(ranked)

    def _count_reply_bytes(self, done: Request, runner: ModelRunner) -> None:
        """Refuse a reply that is too large for the HTTP process, which unlike a worker is not disposable."""
        self.reply_bytes += sum(array.nbytes for sample in done.sample_outputs() for array in sample.values())
        if self.job.top_k:
            self.reply_bytes += _RANKED_BYTES * ranked_entries(runner, done, self.job.top_k)
        limits = runner.limits
        if self.reply_bytes > limits.max_reply_bytes:
            raise TooLarge(
                f"The outputs take {self.reply_bytes:,} bytes or more, past {limits.named('max_reply_bytes')}: "
                "ask for less."
            )

    def result(self, runner: ModelRunner, now: float) -> tuple[Inferred, SequenceState]:
        """The reply, once every row is done, and the state for a sequence's next step."""
        assert self.checked
        result = runner.result(self.checked)
        execution = {
            "target": self.checked.target_options.target,
            "precision": self.checked.precision.value,
            "batch_size": self.batch_size,
            "queue_ms": round(1000 * (now - self.call.sent - self.compute_seconds), 3),
            "compute_ms": round(1000 * self.compute_seconds, 3),
            "partitions": [json_fields(partition) for partition in result.partitions],
        }
        top = self.top if self.job.top_k else None
        inferred = Inferred(
            outputs=result.outputs,
            execution=execution,
            samples=self.rows_done,
            top=top,
            model_id=self.job.model_id,
            ticket=self.call.call_id if self.job.step else None,
        )
        return inferred, result.state
