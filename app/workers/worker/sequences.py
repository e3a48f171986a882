"""The state of a worker's open sequences."""

from collections import OrderedDict
from dataclasses import dataclass

from litesplit.config import Limits
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice
from litesplit.engine.runner import SequenceState
from litesplit.errors import SequenceConflict, TooManySequences, UnknownSequence
from litesplit.workers.ipc.messages import Infer, SequenceOnOtherModel

SequenceKey = tuple[str, str]


@dataclass(frozen=True, slots=True)
class OpenSequence:
    choice: Choice
    precision: Precision
    state: SequenceState
    last_used: float
    # The model's names that its steps have come under.
    names: frozenset[str] = frozenset()


def key_of(job: Infer) -> SequenceKey:
    assert job.step
    return job.model_id, job.step.sequence_id


class Sequences:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.open: OrderedDict[SequenceKey, OpenSequence] = OrderedDict()
        # For a name and a sequence's id, the model that the sequence is open on, which the name may have left.
        self.models_by_name: dict[tuple[str, str], str] = {}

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
        if (model_id := self.models_by_name.get((job.step.name, job.step.sequence_id), job.model_id)) != job.model_id:
            raise SequenceOnOtherModel(model_id)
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
        sequence_id, name = job.step.sequence_id, job.step.name
        earlier_model = self.models_by_name.get((name, sequence_id), job.model_id)
        if job.step.starts and earlier_model != job.model_id:
            self._close((earlier_model, sequence_id))
        names = self._close(key_of(job)) | ({name} if name else set())
        if not job.step.ends:
            self.open[key_of(job)] = OpenSequence(before.choice, before.precision, state, now, names)
            for each in names:
                self.models_by_name.setdefault((each, sequence_id), job.model_id)

    def _close(self, key: SequenceKey) -> frozenset[str]:
        """Drop the sequence if it is open, and return the names that led to it."""
        (model_id, sequence_id), closed = key, self.open.pop(key, None)
        names = closed.names if closed else ()
        own = frozenset(name for name in names if self.models_by_name.get((name, sequence_id)) == model_id)
        for name in own:
            del self.models_by_name[name, sequence_id]
        return own

    def expire(self, now: float) -> None:
        while self.open and now - next(iter(self.open.values())).last_used > self.limits.sequence_idle_seconds:
            self._close(next(iter(self.open)))

    def forget(self, model_id: str) -> None:
        for key in [key for key in self.open if key[0] == model_id]:
            self._close(key)
