"""What to change in a model, in the order that leads to a whole one. Each change is tried by partitioning again."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace

from litesplit.engine.partition.causes import RootCause, root_causes
from litesplit.engine.partition.cost import model_cost
from litesplit.engine.partition.delegates.remedies import remedy_for
from litesplit.engine.partition.plan import Plan, make_plan
from litesplit.engine.partition.report import summary, warnings, with_gpu_memory
from litesplit.engine.partition.verdicts import Blocker, Cause, DelegateCheck
from litesplit.engine.results.encoding import json_fields
from litesplit.engine.results.partitions import Advice, AdviceItem, LimitShare, NodeReference, SplitShare, Summary
from litesplit.engine.tflite.custom_operators import npu_compiler
from litesplit.engine.tflite.graph import NodeIndex, TfliteModel

# Bounds the nodes that are partitioned again for the table of limits.
_LIMIT_TABLE_NODES = 300_000


class _WhatIf:
    """Partitions the model again under changed verdicts or limits, assuming that the delegate applies at all."""

    def __init__(self, model: TfliteModel, plan: Plan, check: DelegateCheck) -> None:
        self.model = model
        self.plan = plan
        self.costs = model_cost(model, check)
        self.check = replace(check, blockers=())
        self.now = self.outcome(plan)

    def outcome(self, plan: Plan) -> SplitShare:
        totals = summary(self.model, plan, self.costs, self.check)
        return SplitShare(**{field.name: getattr(totals, field.name) for field in fields(SplitShare)})

    def supporting(self, indices: Collection[NodeIndex]) -> SplitShare:
        verdicts = [list(judged) for judged in self.plan.verdicts]
        for subgraph, node in indices:
            verdicts[subgraph][node] = None
        return self.outcome(make_plan(self.model, self.plan.target, self.plan.settings, verdicts))

    def limited_to(self, limit: int) -> SplitShare:
        settings = replace(self.plan.settings, max_delegated_partitions=limit)
        return self.outcome(make_plan(self.model, self.plan.target, settings, self.plan.verdicts))


def advise(model: TfliteModel, plan: Plan, check: DelegateCheck) -> Advice:
    what_if = _WhatIf(model, plan, check)
    limits = {limit: what_if.limited_to(limit) for limit in _limits(plan)}
    totals = summary(model, plan, what_if.costs, check)
    blockers = check.blockers if plan.target.is_mobile else ()
    items = [_advise_on_blocker(model, blocker, what_if, totals) for blocker in blockers]
    freed: list[NodeIndex] = []
    so_far = what_if.now
    for cause in _ranked(root_causes(model, plan.verdicts, plan.target.is_mobile), what_if):
        freed += cause.freed
        so_far = what_if.supporting(freed)
        items.append(_advise_on_nodes(model, cause, what_if, so_far))
    # More partitions never make a model whole, so that comes last.
    items += () if plan.target.has_fixed_limit else _advise_on_limit(limits, what_if, so_far)
    by_limit = tuple(
        LimitShare(**json_fields(after), max_delegated_partitions=limit) for limit, after in limits.items()
    )
    return Advice(
        target=plan.target.name,
        settings=plan.settings,
        warnings=tuple(warnings(model, plan, what_if.costs, check)),
        summary=with_gpu_memory(totals, model, plan, check),
        advice=tuple(items),
        limits=by_limit,
    )


def _limits(plan: Plan) -> list[int]:
    most = max(len(split.candidates or ()) for split in plan.splits)
    affordable = max(_LIMIT_TABLE_NODES // max(sum(len(split.nodes) for split in plan.splits), 1), 4)
    return sorted({*range(1, min(most, affordable) + 1), max(most, 1)})


def _ranked(causes: Sequence[RootCause], what_if: _WhatIf) -> list[RootCause]:
    """The causes, by how much each keeps on the CPU when it is the only one left.

    What removing one alone would gain is no guide, since causes that interleave gain nothing until all are gone.
    """

    def damage(cause: RootCause) -> tuple[float, int]:
        left = what_if.supporting([index for other in causes if other is not cause for index in other.freed])
        return left.work_percent, -left.cpu_nodes

    return sorted(causes, key=damage) if len(causes) > 1 else list(causes)


def _counted(nodes: int) -> str:
    return f"{nodes} node{'s' * (nodes != 1)}"


def _describe_gain(after: SplitShare, now: SplitShare | Summary) -> str:
    if not after.cpu_nodes:
        return "the model is whole"
    nodes = f"the CPU keeps {_counted(after.cpu_nodes)}" + f", not {now.cpu_nodes}" * (after.cpu_nodes != now.cpu_nodes)
    if after.work_percent == now.work_percent:
        return nodes
    return f"{nodes}, and the GPU has {after.work_percent:g}% of the work, not {now.work_percent:g}%"


def _item(
    cause: str,
    message: str,
    reason: str,
    remedy: str | None,
    nodes: Sequence[NodeReference],
    after: SplitShare,
    now: SplitShare | Summary,
    so_far: SplitShare,
) -> AdviceItem:
    gain = round(after.work_percent - now.work_percent, 2)
    return AdviceItem(
        cause=cause,
        message=message,
        reason=reason,
        remedy=remedy,
        nodes=nodes,
        gain_percent=gain,
        after=after,
        work_percent_with_those_above=so_far.work_percent,
        cpu_nodes_with_those_above=so_far.cpu_nodes,
    )


def _node_references(model: TfliteModel, indices: Sequence[NodeIndex]) -> Sequence[NodeReference]:
    return tuple(NodeReference(graph, node, model.graphs[graph].nodes[node].op) for graph, node in indices)


def _advise_on_nodes(model: TfliteModel, cause: RootCause, what_if: _WhatIf, so_far: SplitShare) -> AdviceItem:
    """The advice on one cause. `so_far` is the outcome without this cause and those above it."""
    refusal = cause.refusal
    after = what_if.supporting(cause.freed)
    nodes = _node_references(model, cause.nodes)
    ops = {node.op for node in nodes}
    kind = f"{min(ops)} node" if len(ops) == 1 else "node"
    traits = {Cause.RANK: " of rank 5 or more", Cause.TYPE: f" on {refusal.subject}"}
    these = (f"this {kind}" if len(nodes) == 1 else f"these {len(nodes)} {kind}s") + traits.get(refusal.cause, "")
    change = "folded" if refusal.cause is Cause.CONSTANT else "supported"
    message = f"With {these} {change}, {_describe_gain(after, what_if.now)}."
    if so_far != after and after == what_if.now:
        message = f"With {these} {change}, and those above too, {_describe_gain(so_far, what_if.now)}."
    elif so_far != after:
        message += f" With those above too, {_describe_gain(so_far, so_far)}."
    if cause.bystanders:
        others = sorted({node.op for node in _node_references(model, cause.bystanders)})
        message += (
            f" That frees {_counted(len(cause.bystanders))} more ({', '.join(others)}), "
            "refused only for the version that their operator then no longer needs."
        )
    # The remedies are about the phone's delegate, but the settings are every target's.
    has_remedy = what_if.plan.target.is_mobile or refusal.cause is Cause.QUANT_SETTING
    remedy = " ".join(_remedies(model, cause, what_if.plan)) if has_remedy else None
    return _item(refusal.cause.value, message, refusal.reason, remedy or None, nodes, after, what_if.now, so_far)


def _remedies(model: TfliteModel, cause: RootCause, plan: Plan) -> Iterator[str]:
    """The cause's remedy, and those for what else is against its nodes. A folded node needs no other."""
    verdicts = plan.verdicts
    own = [] if cause.refusal.cause is Cause.CONSTANT else [verdicts[graph][node] for graph, node in cause.nodes]
    kinds = {(refusal.cause, refusal.subject): refusal for refusal in (cause.refusal, *own) if refusal}
    for position, refusal in enumerate(kinds.values()):
        if remedy := remedy_for(refusal, model):
            yield f"For {refusal.subject}: {remedy[0].lower()}{remedy[1:]}" if position else remedy


def _advise_on_limit(limits: Mapping[int, SplitShare], what_if: _WhatIf, so_far: SplitShare) -> Iterator[AdviceItem]:
    """The lowest limit that comes within one percent of having none."""
    now = what_if.now
    most = limits[max(limits)].work_percent
    limit, after = next(row for row in limits.items() if row[1].work_percent >= most - 1)
    if after.work_percent > now.work_percent:
        reason = f"max_delegated_partitions is {what_if.plan.settings.max_delegated_partitions}"
        remedy = (
            f"If the model cannot change, set max_delegated_partitions to {limit}, and time it: "
            f"{after.boundary_bytes:,} bytes then cross "
            f"between CPU and GPU on each run, where {now.boundary_bytes:,} do now."
        )
        message = f"With a limit of {limit}, {_describe_gain(after, now)}."
        yield _item("partition_limit", message, reason, remedy, (), after, now, so_far)


def _advise_on_blocker(model: TfliteModel, blocker: Blocker, what_if: _WhatIf, totals: Summary) -> AdviceItem:
    nodes = () if blocker.node is None else _node_references(model, [(blocker.subgraph, blocker.node)])
    message = f"{blocker.message} Once the delegate is let in, {_describe_gain(what_if.now, totals)}."
    # The file that went into an NPU's compiler has other nodes, so this one's figures say nothing of it.
    if nodes and npu_compiler(nodes[0].op):
        message = blocker.message
    return _item(blocker.code, message, blocker.message, blocker.remedy, nodes, what_if.now, totals, what_if.now)
