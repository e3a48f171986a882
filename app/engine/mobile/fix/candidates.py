"""Rewritten models as the files that would be handed over, and which of two is better."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from litesplit.config import Limits
from litesplit.engine.litert.delegate_check import check_delegate
from litesplit.engine.mobile.fix.checking import Deviation
from litesplit.engine.mobile.fix.search.mending import FIX_SHAPES, FixResult, Wishes, mend
from litesplit.engine.mobile.fix.search.obstacles import FAULTS
from litesplit.engine.mobile.fix.search.pruning import compacted
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.partition.plan import judged_by, make_plan
from litesplit.engine.partition.report import report
from litesplit.engine.results.partitions import Report
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model


@dataclass(eq=False)
class Candidate:
    wishes: Wishes
    mended: FixResult
    # As read from their bytes.
    model: TfliteModel
    tail: TfliteModel | None
    # Against the original, once that is known.
    difference: Deviation | None = None

    @classmethod
    def unchanged(cls, model: TfliteModel, wishes: Wishes) -> Self:
        return cls(wishes, FixResult(model, None, ()), model, None)

    @classmethod
    def of(cls, model: TfliteModel, wishes: Wishes, left_out: Collection[str], limits: Limits) -> Self:
        if not (mended := mend(model, wishes, left_out)).applied:
            return cls.unchanged(model, wishes)
        written = read_model(write_model(compacted(mended.model, model)), limits)
        return cls(wishes, mended, written, read_model(write_model(mended.tail), limits) if mended.tail else None)

    @property
    def is_changed(self) -> bool:
        return bool(self.mended.applied)

    @cached_property
    def _check(self) -> DelegateCheck:
        return check_delegate(self.model)

    @cached_property
    def judged(self) -> TfliteModel:
        return judged_by(self.wishes.target, self.model, self._check)

    @cached_property
    def report(self) -> Report:
        target = self.wishes.target
        plan = make_plan(self.judged, target, target.defaults)
        return report(self.judged, plan, target.adapt_check(self.model, self._check))

    @property
    def wrong_nodes(self) -> int:
        return sum(warning.code in FAULTS for warning in self.report.warnings)

    @property
    def optional_rewrites(self) -> list[str]:
        """The names of those that could be left out, in the order of their first use."""
        return list(dict.fromkeys(each.name for each in self.mended.applied if each.name != FIX_SHAPES))

    def loses_to(self, other: "Candidate") -> bool:
        """Being right comes before the share of the work."""
        if self.wrong_nodes != other.wrong_nodes:
            return self.wrong_nodes > other.wrong_nodes
        return self.report.summary.work_percent < other.report.summary.work_percent and not self.report.summary.whole

    def gains_on(self, other: "Candidate") -> bool:
        new, old = self.report.summary, other.report.summary
        gains = self.wrong_nodes < other.wrong_nodes, new.work_percent > old.work_percent, new.cpu_nodes < old.cpu_nodes
        return new.delegate_applies and any(gains) and not self.loses_to(other)
