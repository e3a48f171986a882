"""The state of a worker's open sequences."""

from collections import OrderedDict
from dataclasses import dataclass

from litesplit.config import Limits
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice
from litesplit.engine.runner import SequenceState
from litesplit.errors import SequenceConflict, TooManySequences, UnknownSequence
from litesplit.workers.ipc.messages import Infer

SequenceKey = tuple[str, str]


@dataclass(frozen=True, slots=True)
class OpenSequence:
    choice: Choice
    precision: Precision
    state: SequenceState
    last_used: float


def key_of(job: Infer) -> SequenceKey:
    assert job.step
    return job.model_id, job.step.sequence_id


class Sequences:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.open: OrderedDict[SequenceKey, OpenSequence] = OrderedDict()

    def resume(self, job: Infer, now: float, starting: int) -> OpenSequence:
        """The sequence that the step runs on, unchanged until `commit`. `starting` counts those about to open."""
        assert job.step
        self.expire(now)
        known = self.open.get(key_of(job))
        if job.step.starts:
            if known is None and not job.step.ends and len(self.open) + starting >= self.limits.max_sequences:
                raise TooManySequences(
                    f"Open sequences have reached {self.limits.named('max_sequences')}: end some first."
                )
            return OpenSequence(job.choice, job.precision, SequenceState(), now)
        if known is None:
            raise UnknownSequence(
                f"The sequence {job.step.sequence_id!r} was never started, has ended, or was idle for over "
                f"{self.limits.sequence_idle_seconds} s: begin it with sequence_start."
            )
        if (job.has_explicit_target and job.choice != known.choice) or (
            job.has_explicit_precision and job.precision != known.precision
        ):
            raise SequenceConflict(
                f"The sequence {job.step.sequence_id!r} started with the target {known.choice.target} and the "
                f"precision {known.precision}: keep those and its partition settings, or start it again."
            )
        return known

    def commit(self, job: Infer, before: OpenSequence, state: SequenceState, now: float) -> None:
        assert job.step
        self.open.pop(key_of(job), None)
        if not job.step.ends:
            self.open[key_of(job)] = OpenSequence(before.choice, before.precision, state, now)

    def expire(self, now: float) -> None:
        while self.open and now - next(iter(self.open.values())).last_used > self.limits.sequence_idle_seconds:
            self.open.popitem(last=False)

    def forget(self, model_id: str) -> None:
        self.open = OrderedDict((key, value) for key, value in self.open.items() if key[0] != model_id)
