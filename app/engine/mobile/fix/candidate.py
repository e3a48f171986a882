"""One result of the rewrites, and how it compares with another."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from litesplit.config import Limits
from litesplit.engine.litert.delegate_check import check_delegate
from litesplit.engine.mobile.fix.editing.pruning import compacted
from litesplit.engine.mobile.fix.equivalence import Deviation
from litesplit.engine.mobile.fix.search.obstacles import FAULTS
from litesplit.engine.mobile.fix.search.pipeline import FIX_SHAPES, RewrittenModel, Strategy
from litesplit.engine.partition.plan import Target, judged_by, make_plan
from litesplit.engine.partition.report import report
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.results.mobile import AppliedRewrite
from litesplit.engine.results.partitions import Report
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model


@dataclass(eq=False, kw_only=True)
class Candidate:
    """A rewritten model as the files that would be handed over."""

    target: Target
    strategy: Strategy
    rewritten: RewrittenModel
    original: TfliteModel
    limits: Limits
    # Against the original, once that is known.
    difference: Deviation | None = None

    @property
    def is_changed(self) -> bool:
        return bool(self.rewritten.changes)

    @cached_property
    def model(self) -> TfliteModel:
        """The rewritten model, as read from its bytes."""
        if not self.is_changed:
            return self.original
        return read_model(write_model(compacted(self.rewritten.model, self.original)), self.limits)

    @cached_property
    def tail(self) -> TfliteModel | None:
        return read_model(write_model(self.rewritten.tail), self.limits) if self.rewritten.tail else None

    def release_file(self) -> None:
        """Free the bytes, which are as large as the original's. They are written again if they are asked for."""
        for name in "model", "judged":
            vars(self).pop(name, None)

    @cached_property
    def _check(self) -> DelegateCheck:
        return check_delegate(self.model)

    @cached_property
    def judged(self) -> TfliteModel:
        return judged_by(self.target, self.model, self._check)

    @cached_property
    def report(self) -> Report:
        plan = make_plan(self.judged, self.target, self.target.defaults)
        return report(self.judged, plan, self.target.adapt_check(self.model, self._check))

    @property
    def wrong_nodes(self) -> int:
        return sum(warning.code in FAULTS for warning in self.report.warnings)

    @property
    def optional_rewrites(self) -> list[str]:
        """The names of the rewrites that could be left out, in the order of their first use."""
        return list(dict.fromkeys(each.name for each in self.rewritten.changes if each.name != FIX_SHAPES))

    def applied_rewrites(self) -> Iterator[AppliedRewrite]:
        origins: defaultdict[tuple[str, str, int], set[int | None]] = defaultdict(set)
        for each in self.rewritten.changes:
            origins[each.name, each.why, each.subgraph].add(each.origin)
        for (name, why, subgraph), nodes in origins.items():
            listed = tuple(sorted(node for node in nodes if node is not None))
            yield AppliedRewrite(name=name, subgraph=subgraph, nodes=listed, why=why)

    def loses_to(self, other: "Candidate") -> bool:
        """Whether it has more wrong nodes than the other or, with as many, leaves more of the work to the CPU."""
        if self.wrong_nodes != other.wrong_nodes:
            return self.wrong_nodes > other.wrong_nodes
        return self.report.summary.work_percent < other.report.summary.work_percent and not self.report.summary.whole

    def gains_on(self, other: "Candidate") -> bool:
        new, old = self.report.summary, other.report.summary
        gains = self.wrong_nodes < other.wrong_nodes, new.work_percent > old.work_percent, new.cpu_nodes < old.cpu_nodes
        return new.delegate_applies and any(gains) and not self.loses_to(other)
