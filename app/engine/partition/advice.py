"""What to change in a model, ranked by the gain that partitioning again with the change made would bring."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from litesplit.engine.graph import Model
from litesplit.engine.partition.cost import model_cost
from litesplit.engine.partition.delegate_check import Blocker, DelegateCheck
from litesplit.engine.partition.delegates.remedies import remedy_for
from litesplit.engine.partition.plan import Plan, make_plan
from litesplit.engine.partition.report import summary, warnings
from litesplit.engine.partition.verdicts import Cause, Refusal
from litesplit.engine.results import Advice, AdviceItem, LimitOutcome, NodeReference, Outcome, Summary, json_fields

# A subgraph, and a position in it.
NodeIndex = tuple[int, int]
# Bounds the nodes that are partitioned again for the table of limits.
_LIMIT_TABLE_NODES = 300_000


@dataclass(frozen=True, slots=True)
class _Cause:
    refusal: Refusal
    indices: list[NodeIndex]


class _WhatIf:
    """Partitions the model again under changed verdicts or limits, assuming that the delegate applies at all."""

    def __init__(self, model: Model, plan: Plan, check: DelegateCheck) -> None:
        self.model, self.plan = model, plan
        self.costs, self.check = model_cost(model, check), replace(check, blockers=())
        self.now = self.outcome(plan)

    def outcome(self, plan: Plan) -> Outcome:
        totals = summary(plan, self.costs, self.check)
        return Outcome(totals.work_percent, totals.delegated_nodes, totals.delegated_partitions, totals.boundary_bytes)

    def supporting(self, indices: Collection[NodeIndex]) -> Outcome:
        verdicts = [list(judged) for judged in self.plan.verdicts]
        for subgraph, node in indices:
            verdicts[subgraph][node] = None
        return self.outcome(make_plan(self.model, self.plan.target, self.plan.settings, verdicts))

    def limited_to(self, limit: int) -> Outcome:
        settings = replace(self.plan.settings, max_delegated_partitions=limit)
        return self.outcome(make_plan(self.model, self.plan.target, settings, self.plan.verdicts))


def advise(model: Model, plan: Plan, check: DelegateCheck) -> Advice:
    what_if = _WhatIf(model, plan, check)
    limits = {limit: what_if.limited_to(limit) for limit in _limits(plan)}
    ranked = sorted(
        [*(_advise_on_nodes(model, cause, what_if) for cause in _causes(plan)), *_advise_on_limit(limits, what_if)],
        key=lambda item: (-item.gain_percent, -item.after.delegated_nodes, item.after.boundary_bytes),
    )
    totals, blockers = summary(plan, what_if.costs, check), check.blockers if plan.target.is_mobile else ()
    items = [_advise_on_blocker(model, blocker, what_if, totals) for blocker in blockers]
    fixed: list[NodeIndex] = []
    for item in ranked:
        fixed += ((node.subgraph, node.index) for node in item.nodes)
        items.append(replace(item, work_percent_with_those_above=what_if.supporting(fixed).work_percent))
    by_limit = tuple(
        LimitOutcome(**json_fields(after), max_delegated_partitions=limit) for limit, after in limits.items()
    )
    return Advice(
        plan.target.name, plan.settings, tuple(warnings(plan, what_if.costs, check)), totals, tuple(items), by_limit
    )


def _limits(plan: Plan) -> list[int]:
    most = max(len(split.candidates or ()) for split in plan.splits)
    affordable = max(_LIMIT_TABLE_NODES // max(sum(len(split.nodes) for split in plan.splits), 1), 4)
    return sorted({*range(1, min(most, affordable) + 1), max(most, 1)})


def _causes(plan: Plan) -> list[_Cause]:
    indices: defaultdict[tuple[Cause, str], list[NodeIndex]] = defaultdict(list)
    first: dict[tuple[Cause, str], Refusal] = {}
    for subgraph, verdicts in enumerate(plan.verdicts):
        for node, refusal in enumerate(verdicts):
            if refusal and refusal.cause not in (Cause.FP16_WEIGHT, Cause.TARGET):
                first.setdefault((refusal.cause, refusal.subject), refusal)
                indices[refusal.cause, refusal.subject].append((subgraph, node))
    return [_Cause(refusal, indices[key]) for key, refusal in first.items()]


def _describe_gain(after: Outcome, now: Outcome) -> str:
    count = after.delegated_partitions
    holders = "one partition holds" if count == 1 else f"{count} partitions hold"
    if after.work_percent != now.work_percent:
        return f"{holders} {after.work_percent:g}% of the work, not {now.work_percent:g}%"
    if after.delegated_nodes != now.delegated_nodes:
        return f"{holders} {after.delegated_nodes} nodes, not {now.delegated_nodes}, and the same share of the work"
    return "nothing changes until another cause is mended too"


def _item(
    cause: str,
    message: str,
    reason: str,
    remedy: str | None,
    nodes: Sequence[NodeReference],
    after: Outcome,
    now: Outcome | Summary,
) -> AdviceItem:
    gain = round(after.work_percent - now.work_percent, 2)
    return AdviceItem(cause, message, reason, remedy, nodes, gain, after, after.work_percent)


def _node_references(model: Model, indices: Sequence[NodeIndex]) -> Sequence[NodeReference]:
    return tuple(NodeReference(graph, node, model.graphs[graph].nodes[node].op) for graph, node in indices)


def _advise_on_nodes(model: Model, cause: _Cause, what_if: _WhatIf) -> AdviceItem:
    refusal, after, nodes = cause.refusal, what_if.supporting(cause.indices), _node_references(model, cause.indices)
    ops = {node.op for node in nodes}
    kind = f"{ops.pop()} node" if len(ops) == 1 else "node"
    trait = {Cause.RANK: " of rank 5 or more", Cause.TYPE: f" on {refusal.subject}"}.get(refusal.cause, "")
    these = f"this {kind}{trait}" if len(nodes) == 1 else f"these {len(nodes)} {kind}s{trait}"
    # The remedies are about the phone's delegate, but the settings are every target's.
    remedy = remedy_for(refusal) if what_if.plan.target.is_mobile or refusal.cause is Cause.QUANT_SETTING else None
    message = f"With {these} supported, {_describe_gain(after, what_if.now)}."
    return _item(refusal.cause.value, message, refusal.reason, remedy, nodes, after, what_if.now)


def _advise_on_limit(limits: Mapping[int, Outcome], what_if: _WhatIf) -> Iterator[AdviceItem]:
    """The lowest limit that comes within one percent of having none."""
    now, most = what_if.now, limits[max(limits)].work_percent
    limit, after = next(row for row in limits.items() if row[1].work_percent >= most - 1)
    if after.work_percent > now.work_percent:
        reason = f"max_delegated_partitions is {what_if.plan.settings.max_delegated_partitions}"
        remedy = (
            f"Set max_delegated_partitions to {limit}, and time it: {after.boundary_bytes:,} bytes then cross "
            f"between CPU and GPU on each run, where {now.boundary_bytes:,} do now."
        )
        yield _item(
            "partition_limit", f"With a limit of {limit}, {_describe_gain(after, now)}.", reason, remedy, (), after, now
        )


def _advise_on_blocker(model: Model, blocker: Blocker, what_if: _WhatIf, totals: Summary) -> AdviceItem:
    nodes = () if blocker.node is None else _node_references(model, [(blocker.subgraph, blocker.node)])
    message = (
        f"{blocker.message} Once the delegate is let in, it takes {what_if.now.work_percent:g}% of the work, "
        f"not {totals.work_percent:g}%."
    )
    return _item(blocker.code, message, blocker.message, blocker.remedy, nodes, what_if.now, totals)
