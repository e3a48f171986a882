"""All that can be said of a model without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from litesplit.engine.analysis.delegate_check import check_delegate
from litesplit.engine.analysis.description import describe
from litesplit.engine.backends.targets import plan_for
from litesplit.engine.graph import Model
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.partition.plan import Plan
from litesplit.engine.partition.report import report
from litesplit.engine.requests import Choice, TargetName
from litesplit.engine.results import Advice, Description, Report, Timing

R = TypeVar("R", Report, Advice)


@dataclass(eq=False)
class ModelAnalysis:
    """The two cached properties run LiteRT's native code on the model, in this process."""

    model: Model

    @cached_property
    def description(self) -> Description:
        return describe(self.model)

    @cached_property
    def delegate_check(self) -> DelegateCheck:
        return check_delegate(self.model)

    def report(self, choice: Choice, timings: Sequence[Timing] = ()) -> Report:
        """For the target `auto`, `timings` are the runner's."""
        return self._explained(report, choice, timings)

    def advice(self, choice: Choice, timings: Sequence[Timing] = ()) -> Advice:
        return self._explained(advise, choice, timings)

    def _explained(
        self, explain: Callable[[Model, Plan, DelegateCheck], R], choice: Choice, timings: Sequence[Timing]
    ) -> R:
        plan = plan_for(self.model, choice, {timing.subgraph: timing.ops_to_replace for timing in timings})
        result = explain(self.model, plan, self.delegate_check)
        return replace(result, timings=tuple(timings)) if choice.target == TargetName.AUTO else result
