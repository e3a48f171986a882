"""The state of a worker's open sequences."""

import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, replace
from typing import NamedTuple

from litesplit.config import Limits
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.runtime.runner import SequenceState
from litesplit.errors import SequenceConflict, SequenceLost, TooManySequences, UnknownSequence
from litesplit.workers.ipc.messages import Infer, SequenceId, SequenceOnOtherModel, state_gone
from litesplit.workers.worker.sequence_list import SequenceList


class SequenceKey(NamedTuple):
    model_id: str
    sequence: SequenceId


@dataclass(frozen=True, slots=True)
class OpenSequence:
    target_options: TargetOptions
    precision: Precision
    # None once it is unknown whether the caller got the reply to the last step.
    state: SequenceState | None
    last_used: float
    # The model's names that its steps have come under.
    names: frozenset[str] = frozenset()
    # The ticket of its last step.
    ticket: int | None = None


def key_of(job: Infer) -> SequenceKey:
    assert job.step
    return SequenceKey(job.model_id, job.step.sequence)


class Sequences:
    def __init__(self, limits: Limits, list_fd: int) -> None:
        self.limits = limits
        self._listed = SequenceList(list_fd, time.monotonic())
        self.open: OrderedDict[SequenceKey, OpenSequence] = OrderedDict()
        # For a name and a sequence, the model that the sequence is open on, which the name may have left.
        self.models_by_name: dict[tuple[str, SequenceId], str] = {}
        self._open_by_caller: Counter[str] = Counter()
        # The sequences whose first step is under way.
        self._opening: set[SequenceKey] = set()

    def resume(self, job: Infer, now: float) -> OpenSequence:
        """The sequence that the step runs on, unchanged until `commit`. Call `release` when the step is over."""
        assert job.step
        self.expire(now)
        known = self.open.get(key_of(job))
        if job.step.starts:
            if known is None and not job.step.ends:
                self._reserve(key_of(job))
            return OpenSequence(
                target_options=job.target_options, precision=job.precision, state=SequenceState(), last_used=now
            )
        if (model_id := self.models_by_name.get((job.step.name, job.step.sequence), job.model_id)) != job.model_id:
            raise SequenceOnOtherModel(model_id)
        if known is None:
            if any(self._listed.is_lost(each, job.step.sequence, now) for each in (job.model_id, job.step.name)):
                raise state_gone(job.step.sequence_id)
            raise UnknownSequence(
                f"The sequence {job.step.sequence_id!r} was never started, has ended, or was idle for over "
                f"{self.limits.sequence_idle_seconds} s: begin it with sequence_start."
            )
        if known.state is None:
            raise SequenceLost(
                f"The reply to a step of the sequence {job.step.sequence_id!r} broke off, so its state is in doubt: "
                "start it again."
            )
        if (job.step.has_explicit_target and job.target_options != known.target_options) or (
            job.step.has_explicit_precision and job.precision != known.precision
        ):
            raise SequenceConflict(
                f"The sequence {job.step.sequence_id!r} started with the target {known.target_options.target} and the "
                f"precision {known.precision}: keep those and its partition settings, or start it again."
            )
        return known

    def _reserve(self, key: SequenceKey) -> None:
        """Count a new sequence against its caller's own limit, so that no caller can use up or observe another's."""
        caller = key.sequence.caller
        opening = sum(other.sequence.caller == caller for other in self._opening)
        if self._open_by_caller[caller] + opening >= self.limits.max_sequences:
            raise TooManySequences(f"Open sequences have reached {self.limits.named('max_sequences')}: end some first.")
        self._opening.add(key)

    def release(self, key: SequenceKey) -> None:
        self._opening.discard(key)

    def commit(self, job: Infer, before: OpenSequence, state: SequenceState | None, now: float, ticket: int) -> None:
        """Apply a step. With no `state`, the sequence stays as one that is lost."""
        assert job.step
        key, sequence, name = key_of(job), job.step.sequence, job.step.name
        earlier_model = self.models_by_name.get((name, sequence), job.model_id)
        if job.step.starts and earlier_model != job.model_id:
            self._close(SequenceKey(earlier_model, sequence))
        names = self._close(key) | ({name} if name else set())
        if job.step.starts:
            for each in (job.model_id, name):
                self._listed.remove(each, sequence)
        if job.step.ends and state:
            return
        self.open[key] = OpenSequence(
            target_options=before.target_options,
            precision=before.precision,
            state=state,
            last_used=now,
            names=names,
            ticket=ticket,
        )
        self._open_by_caller[sequence.caller] += 1
        for each in names:
            self.models_by_name.setdefault((each, sequence), job.model_id)
        for each in (job.model_id, *names):
            self._listed.add(each, sequence, now + self.limits.sequence_idle_seconds)

    def lose(self, ticket: int) -> None:
        """Drop the state of the sequence whose last step had this ticket, if there is one."""
        if key := next((key for key in reversed(self.open) if self.open[key].ticket == ticket), None):
            self.open[key] = replace(self.open[key], state=None)

    def _close(self, key: SequenceKey) -> frozenset[str]:
        """Drop the sequence if it is open, and return the names that led to it."""
        if (closed := self.open.pop(key, None)) is None:
            return frozenset()
        self._open_by_caller[key.sequence.caller] -= 1
        own = frozenset(name for name in closed.names if self.models_by_name.get((name, key.sequence)) == key.model_id)
        for name in own:
            del self.models_by_name[name, key.sequence]
        for each in (key.model_id, *own):
            self._listed.remove(each, key.sequence)
        return own

    def expire(self, now: float) -> None:
        while self.open and now - next(iter(self.open.values())).last_used > self.limits.sequence_idle_seconds:
            self._close(next(iter(self.open)))

    def forget(self, model_id: str) -> None:
        for key in [key for key in self.open if key.model_id == model_id]:
            self._close(key)
