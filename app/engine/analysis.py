"""All that can be said of a model without running it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from litesplit.config import Limits
from litesplit.engine.litert.delegate_check import check_delegate, unprepared
from litesplit.engine.litert.description import describe
from litesplit.engine.mobile.fix.leftovers import unfixed_nodes, with_fixability
from litesplit.engine.options import FixTarget, TargetName, TargetOptions
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.plan import MOBILE_TARGETS, Plan, judged_by
from litesplit.engine.partition.report import report
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.results.partitions import Advice, Report
from litesplit.engine.results.runs import Description, Timing
from litesplit.engine.runtime.backends.targets import TARGETS, plan_for
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.system.processes import CAN_FORK, Crashed, isolated

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R", Report, Advice)


@dataclass(eq=False)
class ModelAnalysis:
    """A model's description, reports and advice. LiteRT's native code prepares the model in this process."""

    model: TfliteModel

    @cached_property
    def description(self) -> Description:
        try:
            return self._ask_litert(describe)
        except Crashed as crash:
            problem = f"LiteRT {crash} while preparing the model: export it again."
            return replace(describe(self.model, prepare=False), runnable=False, problem=problem)

    @cached_property
    def delegate_check(self) -> DelegateCheck:
        try:
            return self._ask_litert(check_delegate)
        except Crashed as crash:
            return unprepared(f"LiteRT {crash} while preparing the model.")

    def report(self, target_options: TargetOptions, timings: Sequence[Timing] = ()) -> Report:
        """How the target splits the model. For the target `auto`, `timings` are the runner's."""
        return self._explained(report, target_options, timings)

    def advice(self, target_options: TargetOptions, timings: Sequence[Timing] = ()) -> Advice:
        advice = self._explained(advise, target_options, timings)
        if target_options.target not in list(FixTarget) or not advice.advice:
            return advice
        target = TARGETS[target_options.target]
        blockers = {blocker.code for blocker in target.adapt_check(self.model, self.delegate_check).blockers}
        try:
            unfixed = self._ask_litert(partial(unfixed_nodes, target=target.name))
        except Crashed as crash:
            log.warning("The advice does not say what fix can remove, because LiteRT %s", crash)
            return advice
        return advice if unfixed is None else with_fixability(advice, blockers, unfixed)

    def _ask_litert(self, function: Callable[[TfliteModel], T]) -> T:
        """Call a function that has LiteRT prepare the model. Only an `IsolatedAnalysis` raises `Crashed`."""
        return function(self.model)

    def _explained(
        self,
        explain: Callable[[TfliteModel, Plan, DelegateCheck], R],
        target_options: TargetOptions,
        timings: Sequence[Timing],
    ) -> R:
        mobile = MOBILE_TARGETS.get(target_options.target)
        judged = judged_by(mobile, self.model, self.delegate_check) if mobile else self.model
        plan = plan_for(judged, target_options, {timing.subgraph: timing.ops_to_replace for timing in timings})
        result = explain(judged, plan, plan.target.adapt_check(self.model, self.delegate_check))
        return replace(result, timings=tuple(timings)) if target_options.target == TargetName.AUTO else result


@dataclass(eq=False)
class IsolatedAnalysis(ModelAnalysis):
    """An analysis that asks LiteRT only in child processes, so that a crash or a hang becomes a finding."""

    # How long LiteRT may take over the model.
    seconds: float

    def _ask_litert(self, function: Callable[[TfliteModel], T]) -> T:
        if CAN_FORK:
            return isolated(partial(function, self.model), self.seconds)
        # A model is made of views of its file, which cannot be pickled.
        assert self.model.source
        return isolated(partial(_on_file, function, self.model.source), self.seconds)


def _on_file(function: Callable[[TfliteModel], T], content: bytes) -> T:
    return function(read_model(content, Limits.from_environment()))
