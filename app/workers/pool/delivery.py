"""Telling a sequence's worker what became of the reply to a step."""

from collections.abc import Callable

from litesplit.workers.ipc.messages import StepOutcome


class Delivery:
    """One request's caller and, if it is a step that has run, the way to settle that step.

    The worker holds the sequence's next step back until then, so a front end must call `settle` on every path.
    """

    __slots__ = ("_outcome", "caller", "tell_worker")

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.tell_worker: Callable[[StepOutcome], None] | None = None
        self._outcome: StepOutcome | None = None

    @property
    def is_sent(self) -> bool:
        return self._outcome is StepOutcome.SENT

    def settle(self, outcome: StepOutcome) -> None:
        """Only the first outcome counts, except that a reply which was sent can still come into doubt."""
        if self.tell_worker and (self._outcome is None or (self.is_sent and outcome is StepOutcome.IN_DOUBT)):
            self._outcome = outcome
            self.tell_worker(outcome)
