"""The order of each sequence's steps. A step changes the state only once its reply is known to have been sent."""

import time
from collections import deque
from collections.abc import Callable

from litesplit.engine.runner import SequenceState
from litesplit.errors import LitesplitError
from litesplit.workers.ipc.messages import SequenceId, StepOutcome
from litesplit.workers.worker.open_request import OpenRequest
from litesplit.workers.worker.sequences import Sequences


class Steps:
    def __init__(
        self,
        sequences: Sequences,
        start: Callable[[OpenRequest], None],
        refuse: Callable[[OpenRequest, LitesplitError], None],
    ) -> None:
        """`start` or `refuse` is called for each step, when those before it are over."""
        self._sequences, self._start, self._refuse = sequences, start, refuse
        # For each sequence with a step under way, the steps that wait for it. The model has no part in the key, since
        # the step under way may start the sequence on another.
        self.waiting: dict[SequenceId, deque[OpenRequest]] = {}
        # By ticket, the steps that have been answered, each with the state that it would leave.
        self._unsettled: dict[int, tuple[OpenRequest, SequenceState]] = {}

    def add(self, request: OpenRequest) -> None:
        sequence = _sequence_of(request)
        is_next = sequence not in self.waiting
        self.waiting.setdefault(sequence, deque()).append(request)
        if is_next:
            self._start_next(sequence)

    def remove(self, request: OpenRequest) -> None:
        """Drop a step that is still waiting."""
        self.waiting[_sequence_of(request)].remove(request)

    def end(self, request: OpenRequest, state: SequenceState | None) -> None:
        """End a step that was started. With the `state` that it computed, the next waits until it is settled."""
        if state:
            self._unsettled[request.call.call_id] = request, state
        else:
            self._start_next(_sequence_of(request))

    def settle(self, ticket: int, outcome: StepOutcome) -> None:
        if ticket not in self._unsettled:
            if outcome is StepOutcome.IN_DOUBT:
                self._sequences.lose(ticket)
            return
        request, state = self._unsettled.pop(ticket)
        assert request.sequence
        if outcome is not StepOutcome.NOT_SENT:
            kept = state if outcome is StepOutcome.SENT else None
            self._sequences.commit(request.job, request.sequence, kept, time.monotonic(), ticket)
        self._start_next(_sequence_of(request))

    def _start_next(self, sequence: SequenceId) -> None:
        self._sequences.release(sequence)
        while self.waiting[sequence]:
            request = self.waiting[sequence].popleft()
            try:
                request.sequence = self._sequences.resume(request.job, time.monotonic())
            except LitesplitError as error:
                self._refuse(request, error)
            else:
                self._start(request)
                return
        del self.waiting[sequence]


def _sequence_of(request: OpenRequest) -> SequenceId:
    assert request.job.step
    return request.job.step.sequence
