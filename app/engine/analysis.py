"""All that can be said of a model with no GPU and no driver."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from litesplit.engine.litert.delegate_check import check_delegate, unprepared
from litesplit.engine.mobile.fix.leftovers import unfixed_nodes, with_fixability
from litesplit.engine.mobile.ranges.check import RangeCheck, check_constants, check_ranges
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.options import FixTarget, TargetName, TargetOptions
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.plan import ML_DRIFT, MOBILE_TARGETS, Plan, judged_by
from litesplit.engine.partition.report import report
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.results.partitions import Advice, Report, Summary
from litesplit.engine.results.runs import Description, Timing
from litesplit.engine.runnability import ask_litert, description_of
from litesplit.engine.runtime.backends.targets import TARGETS, plan_for
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.memory_estimate import peak_bytes
from litesplit.system.processes import Crashed

_MOST_RUN_MACS, _MOST_RUN_BYTES = 30 * 10**9, 256 << 20
log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R", Report, Advice)


@dataclass(eq=False)
class ModelAnalysis:
    """A model's description, reports and advice."""

    model: TfliteModel
    # If set, LiteRT is asked only in child processes, for so long at most, so that a crash or a hang becomes a finding.
    seconds: float | None = None
    # Whether reports on `ml-drift` warn of fp16, and the user's inputs, on which that is then measured.
    checks_fp16: bool = field(default=True, kw_only=True)
    calls: Sequence[SignatureCall] = field(default=(), kw_only=True)
    # By the nodes that were claimed.
    range_checks: dict[Hashable, RangeCheck] = field(default_factory=dict, kw_only=True)

    @cached_property
    def description(self) -> Description:
        return description_of(self.model, self.seconds)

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
        return ask_litert(function, self.model, self.seconds)

    def _explained(
        self,
        explain: Callable[[TfliteModel, Plan, DelegateCheck], R],
        target_options: TargetOptions,
        timings: Sequence[Timing],
    ) -> R:
        mobile = MOBILE_TARGETS.get(target_options.target)
        judged = judged_by(mobile, self.model, self.delegate_check) if mobile else self.model
        plan = plan_for(judged, target_options, {timing.subgraph: timing.ops_to_replace for timing in timings})
        result: R = explain(judged, plan, plan.target.adapt_check(self.model, self.delegate_check))
        if mobile is ML_DRIFT and self.checks_fp16 and result.summary.delegate_applies:
            claims = {index: tuple(split.claimed) for index, split in enumerate(plan.splits)}
            ranges: RangeCheck = self._range_check(claims, result.summary)
            return replace(result, warnings=(*result.warnings, *ranges.warnings), notes=ranges.notes)
        return replace(result, timings=tuple(timings)) if target_options.target == TargetName.AUTO else result

    def _range_check(self, claims: Mapping[int, tuple[int, ...]], totals: Summary) -> RangeCheck:
        if (key := tuple(claims.values())) not in self.range_checks:
            reason = None if self.calls else _why_not_run(self.delegate_check.as_prepared(self.model), totals)
            try:
                if not reason:
                    self.range_checks[key] = self._ask_litert(partial(check_ranges, claims=claims, calls=self.calls))
            except Crashed as crash:
                reason = f"LiteRT {crash} while running the model."
            if reason:
                self.range_checks[key] = check_constants(self.model, claims, reason)
        return self.range_checks[key]


def _why_not_run(model: TfliteModel, totals: Summary) -> str | None:
    """Why a report, which must come at once, does not run the model on random inputs."""
    remedy = "Give `litesplit partition` an input, or run `litesplit verify`."
    if any(node.op == "WHILE" for graph in model.graphs for node in graph.nodes):
        return f"the model has a loop, which a random input may not end. {remedy}"
    is_large = totals.macs > _MOST_RUN_MACS or max(map(peak_bytes, model.graphs)) > _MOST_RUN_BYTES
    return f"the model is too large to run at once. {remedy}" if is_large else None
