"""The order of each sequence's steps. A step changes the state only once its reply is known to have been sent."""

import time
from collections.abc import Callable

from litesplit.engine.runtime.runner import SequenceState
from litesplit.errors import LitesplitError
from litesplit.workers.ipc.messages import SequenceId, StepOutcome
from litesplit.workers.worker.open_request import OpenRequest
from litesplit.workers.worker.sequences import Sequences, key_of

# The key under which a sequence holds the state that its callers compute.
CALLERS_STATE = "caller"


class Steps:
    def __init__(
        self,
        sequences: Sequences,
        start: Callable[[OpenRequest], None],
        refuse: Callable[[OpenRequest, LitesplitError], None],
    ) -> None:
        """`start` or `refuse` is called for each step, when those before it are over."""
        self._sequences, self._start, self._refuse = sequences, start, refuse
        # The steps that are under way or waiting, in the order of their arrival. Several models may share a key.
        self.pending: dict[SequenceId, list[OpenRequest]] = {}
        # By ticket, the steps that have been answered, each with the state that it would leave.
        self._unsettled: dict[int, tuple[OpenRequest, SequenceState]] = {}

    def add(self, request: OpenRequest) -> None:
        sequence = key_of(request.job).sequence
        self.pending.setdefault(sequence, []).append(request)
        self._start_ready(sequence)

    def remove(self, request: OpenRequest) -> None:
        """Drop a step that is still waiting, or that is over, and start those that waited for it."""
        key = key_of(request.job)
        if request.sequence:
            self._sequences.release(key)
        self.pending[key.sequence].remove(request)
        self._start_ready(key.sequence)

    def end(self, request: OpenRequest, state: SequenceState | None) -> None:
        """End a step that was started. With the `state` that it computed, the next waits until it is settled."""
        if state:
            self._unsettled[request.call.call_id] = request, state
        else:
            self.remove(request)

    def settle(self, ticket: int, outcome: StepOutcome, callers_state: bytes | None = None) -> None:
        """`callers_state` is what the caller of a step of no rows has computed."""
        if ticket not in self._unsettled:
            if outcome is StepOutcome.IN_DOUBT:
                self._sequences.lose(ticket)
            return
        request, state = self._unsettled.pop(ticket)
        assert request.sequence
        if callers_state is not None:
            state = SequenceState({CALLERS_STATE: callers_state})
        if outcome is not StepOutcome.NOT_SENT:
            kept = state if outcome is StepOutcome.SENT else None
            self._sequences.commit(request.job, request.sequence, kept, time.monotonic(), ticket)
        self.remove(request)

    def _start_ready(self, sequence: SequenceId) -> None:
        """Start each step that shares neither its model nor its name with an earlier one.

        The name counts because it may move between two steps. A step of another model must not wait: a stream sends
        its replies in order, so two streams with the same sequence ids would wait for each other.
        """
        steps = self.pending[sequence]
        busy: set[str] = set()
        for request in list(steps):
            references = _references(request)
            if request.sequence is None and busy.isdisjoint(references):
                try:
                    request.sequence = self._sequences.resume(request.job, time.monotonic())
                except LitesplitError as error:
                    steps.remove(request)
                    self._refuse(request, error)
                    continue
                self._start(request)
            busy.update(references)
        if not steps:
            del self.pending[sequence]


def _references(request: OpenRequest) -> tuple[str, str]:
    """The id of the step's model, and the name or id that the request gave."""
    job = request.job
    assert job.step
    return job.model_id, job.step.name or job.model_id
