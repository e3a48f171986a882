"""All that can be said of a model without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from litesplit.engine.analysis.delegate_check import check_delegate, unprepared
from litesplit.engine.analysis.description import describe
from litesplit.engine.backends.targets import plan_for
from litesplit.engine.graph import Model
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.partition.plan import Plan
from litesplit.engine.partition.report import Json, report
from litesplit.engine.requests import Choice, TargetName
from litesplit.workers.processes import Crashed, isolated


@dataclass(eq=False)
class Inspected:
    """A model, and what LiteRT says of it from a safe distance."""

    model: Model
    # How long LiteRT may take over it.
    seconds: float

    def description(self) -> Json:
        try:
            return isolated(lambda: describe(self.model), self.seconds)
        except Crashed as crash:
            problem = f"LiteRT {crash} while preparing the model: export it again."
            return describe(self.model, prepare=False) | {"runnable": False, "problem": problem}

    @cached_property
    def delegate_check(self) -> DelegateCheck:
        try:
            return isolated(lambda: check_delegate(self.model), self.seconds)
        except Crashed as crash:
            return unprepared(f"LiteRT {crash} while preparing the model.")

    def report(self, choice: Choice, timings: Sequence[Json] = ()) -> Json:
        return self._explained(report, choice, timings)

    def advice(self, choice: Choice, timings: Sequence[Json] = ()) -> Json:
        return self._explained(advise, choice, timings)

    def _explained(
        self, explain: Callable[[Model, Plan, DelegateCheck], Json], choice: Choice, timings: Sequence[Json]
    ) -> Json:
        plan = plan_for(self.model, choice, {timed["subgraph"]: timed["ops_to_replace"] for timed in timings})
        return explain(self.model, plan, self.delegate_check) | (
            {"timings": timings} if choice.target == TargetName.AUTO else {}
        )
