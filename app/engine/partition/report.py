"""A plan as a report: every node and tensor, the totals, and warnings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

from litesplit.engine.partition.cost import GraphCost, model_cost, total
from litesplit.engine.partition.delegates.rule_table import bhwc, gpu_type
from litesplit.engine.partition.delegates.versions import node_label, version_raisers
from litesplit.engine.partition.gpu_memory import gpu_memory
from litesplit.engine.partition.picking import largest
from litesplit.engine.partition.plan import Plan, Split, Target
from litesplit.engine.partition.verdicts import Cause, DelegateCheck, Verdict
from litesplit.engine.results.partitions import (
    NodeReport,
    PartitionReport,
    PlanWarning,
    Report,
    SubgraphReport,
    Summary,
    TensorReport,
)
from litesplit.engine.tflite.graph import Graph, Node, NodeIndex, TfliteModel
from litesplit.engine.tflite.origins import numbered

# Up to this many elements, the C++ library's unstable sort is an insertion sort, which keeps ties in order.
_STABLY_SORTED = 16
# The claimed nodes of each subgraph that the delegate is applied to.
Claims = Mapping[int, Sequence[int]]


def report(model: TfliteModel, plan: Plan, check: DelegateCheck) -> Report:
    costs = model_cost(model, check)
    claims = _claims(plan, check)
    on_cpu = _left_to_cpu(model, claims)
    explained = _with_version_raisers(model, plan)
    crossings = _crossings(plan, costs, claims, on_cpu)
    subgraphs = tuple(
        _subgraph(index, graph, explained, costs[index], index in claims, len(on_cpu[index]), crossings[index])
        for index, graph in enumerate(model.graphs)
    )
    return Report(
        target=plan.target.name,
        settings=plan.settings,
        warnings=tuple(warnings(model, plan, costs, check)),
        summary=with_gpu_memory(summary(model, plan, costs, check), model, plan, check),
        subgraphs=subgraphs,
    )


def _claims(plan: Plan, check: DelegateCheck) -> Claims:
    splits = enumerate(plan.splits)
    return {i: split.claimed for i, split in splits if not plan.target.is_mobile or check.admits_delegate(i)}


def _left_to_cpu(model: TfliteModel, claims: Claims) -> list[list[Node]]:
    """The nodes of each subgraph that run on the CPU. One that is called runs only if its caller is among those."""
    left: list[list[Node]] = [[] for _ in model.graphs]
    running = model.entry_subgraphs
    seen = set(running)
    for index in running:
        claimed = set(claims.get(index, ()))
        left[index] = [node for position, node in enumerate(model.graphs[index].nodes) if position not in claimed]
        called = {callee for node in left[index] for callee in node.subgraphs} - seen
        seen |= called
        running += called
    return left


def _crossings(plan: Plan, costs: Sequence[GraphCost], claims: Claims, on_cpu: list[list[Node]]) -> list[int]:
    """How often each subgraph's run changes device. A partition that only computes constants does not count."""
    counts = []
    called = {callee for nodes in on_cpu for node in nodes for callee in node.subgraphs}
    for index, (split, cost) in enumerate(zip(plan.splits, costs, strict=True)):
        sides = [part.delegated for part in split.partitions if any(cost.bytes[node] for node in part.nodes)]
        sides = [False, *sides, False] if index in called else sides
        counts.append(sum(before != after for before, after in pairwise(sides)) if index in claims else 0)
    return counts


def summary(model: TfliteModel, plan: Plan, costs: Sequence[GraphCost], check: DelegateCheck) -> Summary:
    claims = _claims(plan, check)
    on_cpu = _left_to_cpu(model, claims)
    pairs = list(zip(plan.splits, costs, strict=True))
    delegated = [(part, cost) for split, cost in pairs for part in split.partitions if part.delegated]
    return Summary(
        delegate_applies=0 in claims,
        nodes=sum(len(split.nodes) for split in plan.splits),
        delegated_nodes=sum(len(split.claimed) for split in plan.splits),
        delegated_partitions=len(delegated),
        macs=sum(sum(cost.macs) for cost in costs),
        delegated_macs=sum(total(cost.macs, split.claimed) for split, cost in pairs),
        boundary_bytes=sum(cost.boundary_bytes(part) for part, cost in delegated),
        work_percent=_percent(sum(total(costs[index].work, claimed) for index, claimed in claims.items()), costs),
        whole=0 in claims and not any(on_cpu) and not any(_build_failures(model, plan.target, claims)),
        cpu_nodes=sum(map(len, on_cpu)),
        crossings=sum(_crossings(plan, costs, claims, on_cpu)),
    )


def with_gpu_memory(totals: Summary, model: TfliteModel, plan: Plan, check: DelegateCheck) -> Summary:
    if not plan.target.is_mobile:
        return totals
    prepared = check.as_prepared(model)
    each = [gpu_memory(prepared.graphs[index], claimed) for index, claimed in _claims(plan, check).items()]
    largest_buffer = max((memory.largest_buffer for memory in each), default=0)
    return replace(totals, largest_buffer_bytes=largest_buffer, peak_gpu_bytes=sum(memory.peak for memory in each))


def _percent(work: int, costs: Sequence[GraphCost]) -> float:
    """The work as a percentage of the model's, rounded down so that 100 means all of it."""
    return work * 10_000 // max(sum(sum(cost.work) for cost in costs), 1) / 100


def warnings(model: TfliteModel, plan: Plan, costs: Sequence[GraphCost], check: DelegateCheck) -> Iterator[PlanWarning]:
    claims = _claims(plan, check)
    yield from _build_failures(model, plan.target, claims)
    yield from _wrong_answers(numbered(model), plan.target, claims)
    if plan.target.is_mobile:
        for blocker in check.blockers:
            yield PlanWarning(
                code=blocker.code,
                message=blocker.message,
                subgraph=blocker.subgraph,
                node=blocker.node,
                tensor=blocker.tensor,
            )
    limit = plan.settings.max_delegated_partitions
    for index, (split, cost) in enumerate(zip(plan.splits, costs, strict=True)):
        if split.candidates is None:
            message = "The model's control dependencies name a missing node or form a cycle, so nothing is claimed."
            yield PlanWarning("unordered_nodes", message, index)
            continue
        claimed = set(split.claimed)
        ranked = largest(split.candidates, 0)
        kept = [candidate for candidate in ranked if not claimed.isdisjoint(candidate)]
        dropped = [candidate for candidate in ranked if claimed.isdisjoint(candidate)]
        if not kept or not dropped:
            continue
        if plan.target.is_mobile and len(ranked) > _STABLY_SORTED and len(kept[-1]) == len(dropped[0]):
            message = (
                f"The partitions that start at nodes {kept[-1][0]} and {dropped[0][0]} have the same count of nodes, "
                f"{len(dropped[0])}, and among {len(ranked)} candidates the platform's sort decides "
                f"which the limit of {limit} keeps."
            )
            yield PlanWarning(code="platform_tie", message=message, subgraph=index, node=dropped[0][0])
        heaviest = max(dropped, key=lambda nodes: total(cost.work, nodes))
        lightest = min(kept, key=lambda nodes: total(cost.work, nodes))
        if total(cost.work, heaviest) > total(cost.work, lightest):
            costliest = split.nodes[max(heaviest, key=cost.work.__getitem__)]
            message = (
                f"The partition with most nodes is not the one with most work: {len(lightest)} nodes with "
                f"{_percent(total(cost.work, lightest), costs):g}% of the work are delegated, while the partition that "
                f"holds {costliest}, with {_percent(total(cost.work, heaviest), costs):g}%, is left out."
            )
            yield PlanWarning(code="largest_is_not_heaviest", message=message, subgraph=index, node=costliest.origin)


def _with_version_raisers(model: TfliteModel, plan: Plan) -> Plan:
    """The plan, where a node that is refused for a version that another forces on it names that other."""
    raisers = cache(lambda op: dict(version_raisers(model, op)))

    def explained(refusal: Verdict, index: NodeIndex) -> Verdict:
        found = raisers(refusal.subject) if refusal and refusal.cause is Cause.VERSION else {}
        if not refusal or not found or index in found:
            return refusal
        other, feature = next(iter(found.items()))
        return replace(refusal, reason=f"{refusal.reason}: node {node_label(other)} raises it, with {feature}")

    splits = [
        replace(split, verdicts=[explained(verdict, (index, node)) for node, verdict in enumerate(split.verdicts)])
        for index, split in enumerate(plan.splits)
    ]
    return replace(plan, splits=splits)


def _build_failures(model: TfliteModel, target: Target, claims: Claims) -> Iterator[PlanWarning]:
    for index, claimed in claims.items():
        graph = model.graphs[index]
        for failure in target.build_failures(graph, claimed):
            message = (
                f"The accelerator claims node {failure.node} ({graph.nodes[failure.node].op}), and then fails to "
                f"build the model: {failure.condition}. {failure.remedy}"
            )
            kind = graph.nodes[failure.node].op
            yield PlanWarning(code="fails_to_build", message=message, subgraph=index, node=failure.node, kind=kind)


def _wrong_answers(model: TfliteModel, target: Target, claims: Claims) -> Iterator[PlanWarning]:
    for index, claimed in claims.items():
        graph = model.graphs[index]
        for wrong in target.wrong_answers(graph, claimed):
            message = (
                f"Node {wrong.node} ({graph.nodes[wrong.node].op}) gives wrong numbers on the accelerator: "
                f"{wrong.condition} ({wrong.slug}). {wrong.remedy}"
            )
            code = "wrong_on_accelerator"
            yield PlanWarning(code=code, message=message, subgraph=index, node=wrong.node, kind=wrong.slug)
    for index in model.entry_subgraphs:
        for output in target.wrong_outputs(model.graphs[index]) if index in claims else ():
            message = (
                f"The output {model.graphs[index].tensors[output.tensor].name!r} gives wrong numbers on the "
                f"accelerator: {output.condition}. Give out a MUL by 1 of it."
            )
            yield PlanWarning("wrong_on_accelerator", message, index, tensor=output.tensor)


def _reasons(split: Split, plan: Plan) -> list[str | None]:
    """Why each node is not delegated."""
    reasons = [each.reason if each else "the subgraph's control dependencies cannot be met" for each in split.verdicts]
    claimed = set(split.claimed)
    inside_caller = split.litert_caller and f"its subgraph runs on LiteRT, inside {split.litert_caller}"
    winners_first = sorted(split.candidates or [], key=claimed.isdisjoint)
    for rank, candidate in enumerate(largest(winners_first, 0), 1):
        past_limit = (
            f"its partition, of {len(candidate)} nodes, is number {rank} by size, "
            f"and max_delegated_partitions is {plan.settings.max_delegated_partitions}"
        )
        for node in candidate:
            reasons[node] = inside_caller or plan.target.unpicked_reason or past_limit
    return [None if node in claimed else reason for node, reason in enumerate(reasons)]


def _supported_partitions(split: Split) -> int:
    if set(split.claimed).issuperset(node for node, verdict in enumerate(split.verdicts) if verdict is None):
        return sum(partition.delegated for partition in split.partitions)
    return len(split.candidates or ())


def _subgraph(
    index: int, graph: Graph, plan: Plan, cost: GraphCost, delegate_applies: bool, on_cpu: int, crossings: int
) -> SubgraphReport:
    split = plan.splits[index]
    reasons = _reasons(split, plan)
    return SubgraphReport(
        index=index,
        name=graph.name,
        delegate_applies=delegate_applies,
        inputs=graph.inputs,
        outputs=graph.outputs,
        ops_to_replace=tuple(split.claimed),
        cpu_nodes=on_cpu,
        crossings=crossings,
        supported_partitions=_supported_partitions(split),
        partitions=tuple(
            PartitionReport(
                delegated=partition.delegated,
                nodes=partition.nodes,
                inputs=partition.inputs,
                outputs=partition.outputs,
                macs=total(cost.macs, partition.nodes),
                bytes=total(cost.bytes, partition.nodes),
                boundary_bytes=cost.boundary_bytes(partition),
            )
            for partition in split.partitions
        ),
        nodes=tuple(
            NodeReport(
                index=node.origin,
                op=node.op,
                version=node.version,
                inputs=node.inputs,
                outputs=node.outputs,
                supported=verdict is None or reason is None,
                delegated=reason is None,
                reason=reason,
                macs=macs,
                bytes=moved,
            )
            for node, verdict, reason, macs, moved in zip(
                split.nodes, split.verdicts, reasons, cost.macs, cost.bytes, strict=True
            )
        ),
        tensors=tuple(
            TensorReport(
                index=position,
                name=tensor.name,
                dtype=tensor.dtype,
                shape=tensor.shape,
                constant=tensor.is_constant,
                bhwc=bhwc(tensor.shape),
                gpu_dtype=gpu_type(tensor.dtype),
            )
            for position, tensor in enumerate(graph.tensors)
        ),
    )
