"""All that can be said of a model without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from litesplit.engine.analysis.delegate_check import check_delegate
from litesplit.engine.analysis.description import describe
from litesplit.engine.analysis.fixability import unmended_nodes, with_fixability
from litesplit.engine.backends.targets import TARGETS, plan_for
from litesplit.engine.graph import Model, NodeIndex
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.partition.plan import ML_DRIFT, Plan, Target
from litesplit.engine.partition.report import report
from litesplit.engine.requests import Choice, FixTarget, TargetName
from litesplit.engine.results import Advice, Description, Report, Timing

R = TypeVar("R", Report, Advice)


@dataclass(eq=False)
class ModelAnalysis:
    """`description`, `delegate_check` and `unmended` run LiteRT's native code on the model, in this process."""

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
        advice = self._explained(advise, choice, timings)
        if choice.target not in list(FixTarget) or not advice.advice:
            return advice
        target = TARGETS[choice.target]
        blockers = {blocker.code for blocker in target.adapt_check(self.model, self.delegate_check).blockers}
        unmended = self.unmended(target)
        return advice if unmended is None else with_fixability(advice, blockers, unmended)

    def unmended(self, target: Target) -> set[NodeIndex] | None:
        return unmended_nodes(self.model, target)

    def judged_by(self, target: str) -> Model:
        """The model as the target's rules see it."""
        if target != TargetName.ML_DRIFT:
            return self.model
        # Many of its rules read the shapes of results, which old converters store wrongly or not at all.
        return ML_DRIFT.adapt_check(self.model, self.delegate_check).as_prepared(self.model)

    def _explained(
        self, explain: Callable[[Model, Plan, DelegateCheck], R], choice: Choice, timings: Sequence[Timing]
    ) -> R:
        judged = self.judged_by(choice.target)
        plan = plan_for(judged, choice, {timing.subgraph: timing.ops_to_replace for timing in timings})
        result = explain(judged, plan, plan.target.adapt_check(self.model, self.delegate_check))
        return replace(result, timings=tuple(timings)) if choice.target == TargetName.AUTO else result
