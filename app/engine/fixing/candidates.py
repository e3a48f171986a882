"""Rewritten models as the files that would be handed over, and which of two is better."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from litesplit.config import Limits
from litesplit.engine.analysis.model_analysis import ModelAnalysis
from litesplit.engine.fixing.checking import Difference
from litesplit.engine.graph import Model
from litesplit.engine.requests import Choice
from litesplit.engine.results import Report
from litesplit.engine.rewrites.mending import FIX_SHAPES, Mended, Wishes, mend
from litesplit.engine.rewrites.obstacles import FAULTS
from litesplit.engine.rewrites.pruning import compacted
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model


@dataclass(eq=False)
class Candidate:
    wishes: Wishes
    mended: Mended
    # As read from their bytes.
    model: Model
    tail: Model | None
    # Against the original, once that is known.
    difference: Difference | None = None

    @classmethod
    def unchanged(cls, model: Model, wishes: Wishes) -> Self:
        return cls(wishes, Mended(model, None, ()), model, None)

    @classmethod
    def of(cls, model: Model, wishes: Wishes, left_out: Collection[str], limits: Limits) -> Self:
        if not (mended := mend(model, wishes, left_out)).applied:
            return cls.unchanged(model, wishes)
        written = read_model(write_model(compacted(mended.model, model)), limits)
        return cls(wishes, mended, written, read_model(write_model(mended.tail), limits) if mended.tail else None)

    @property
    def is_changed(self) -> bool:
        return bool(self.mended.applied)

    @cached_property
    def analysis(self) -> ModelAnalysis:
        return ModelAnalysis(self.model)

    @cached_property
    def report(self) -> Report:
        return self.analysis.report(Choice(self.wishes.target.name))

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
