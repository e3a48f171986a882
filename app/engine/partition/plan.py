"""Judge, group, pick: from a model and a target to the split of every subgraph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from litesplit.engine.options import PartitionSettings
from litesplit.engine.partition.constants import constant_nodes, rewired
from litesplit.engine.partition.delegates.drift.build_failures import build_failures, check_compiled_model
from litesplit.engine.partition.delegates.drift.table import ML_DRIFT_RULES
from litesplit.engine.partition.delegates.drift.wrong_answers.detector import wrong_answers, wrong_outputs
from litesplit.engine.partition.delegates.operator_table import GPU_CLASSIC_RULES, LITERT_GPU_RULES
from litesplit.engine.partition.delegates.rule_table import RuleTable, judge_graph
from litesplit.engine.partition.grouping import Edge, Partition, control_edges, group, to_partitions
from litesplit.engine.partition.picking import Candidates, Rule, pick_classic, pick_drift, pick_mobile, pick_server
from litesplit.engine.partition.verdicts import Cause, DelegateCheck, NodeFault, Refusal, Verdict, WrongOutput
from litesplit.engine.tflite.graph import Graph, Node, TfliteModel
from litesplit.engine.tflite.origins import numbered

Verdicts = Sequence[Sequence[Verdict]]


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    judge: Callable[[TfliteModel, PartitionSettings], Verdicts]
    pick: Rule
    defaults: PartitionSettings
    # Whether the target predicts a phone's split, as opposed to choosing this server's.
    is_mobile: bool = False
    # Whether an app cannot change the partition limit.
    has_fixed_limit: bool = False
    # Why a supported node is not picked, if that is not for the partition limit.
    unpicked_reason: str | None = None
    # From the check of a model in LiteRT's interpreter to the one that holds in this target's runtime.
    adapt_check: Callable[[TfliteModel, DelegateCheck], DelegateCheck] = lambda _, check: check
    # The nodes, among those claimed in a graph, that the delegate is known not to build.
    build_failures: Callable[[Graph, Sequence[int]], Iterable[NodeFault]] = lambda *_: ()
    # From a graph and its claimed nodes to those that the delegate is known to compute wrongly.
    wrong_answers: Callable[[Graph, Sequence[int]], Iterable[NodeFault]] = lambda *_: ()
    # The outputs of a signature's graph that the runtime is known to get wrong.
    wrong_outputs: Callable[[Graph], Iterable[WrongOutput]] = lambda _: ()


@dataclass(frozen=True, slots=True)
class Split:
    """One subgraph under one target. Nodes are named by their positions."""

    verdicts: Sequence[Verdict]
    # None where the nodes cannot be put in any order.
    candidates: Candidates | None
    claimed: Sequence[int]
    nodes: Sequence[Node]
    partitions: Sequence[Partition]
    # The calling node, in words, if the subgraph runs on LiteRT as part of it.
    litert_caller: str | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    target: Target
    settings: PartitionSettings
    splits: Sequence[Split]

    @property
    def verdicts(self) -> Verdicts:
        return [split.verdicts for split in self.splits]


def mobile_target(name: str, rules: RuleTable, pick: Rule, defaults: PartitionSettings) -> Target:
    """A target that predicts the split of a delegate with these rules."""

    def judge(model: TfliteModel, settings: PartitionSettings) -> Verdicts:
        return [judge_graph(graph, settings, rules) for graph in model.graphs]

    return Target(name=name, judge=judge, pick=pick, defaults=defaults, is_mobile=True)


def _judge_nothing(model: TfliteModel, _: PartitionSettings) -> Verdicts:
    refusal = Refusal(Cause.TARGET, "the target cpu leaves every node to LiteRT")
    return [[refusal] * len(graph.nodes) for graph in model.graphs]


ML_DRIFT = replace(
    mobile_target("ml-drift", ML_DRIFT_RULES, pick_drift, PartitionSettings(1, allow_quant_ops=True)),
    has_fixed_limit=True,
    adapt_check=check_compiled_model,
    build_failures=build_failures,
    wrong_answers=wrong_answers,
    wrong_outputs=wrong_outputs,
)
LITERT_GPU = mobile_target("litert-gpu", LITERT_GPU_RULES, pick_mobile, PartitionSettings(1, allow_quant_ops=True))
GPU_CLASSIC = mobile_target("gpu-classic", GPU_CLASSIC_RULES, pick_classic, PartitionSettings(1, allow_quant_ops=False))
CPU = Target(name="cpu", judge=_judge_nothing, pick=pick_server, defaults=PartitionSettings(0, allow_quant_ops=True))
MOBILE_TARGETS = {target.name: target for target in (ML_DRIFT, LITERT_GPU, GPU_CLASSIC)}


def judged_by(target: Target, model: TfliteModel, check: DelegateCheck) -> TfliteModel:
    """The model as the target's rules see it."""
    # Many of ML Drift's rules read the shapes of results, which old converters store wrongly or not at all.
    return target.adapt_check(model, check).as_prepared(model) if target is ML_DRIFT else model


def make_plan(
    model: TfliteModel, target: Target, settings: PartitionSettings, verdicts: Verdicts | None = None
) -> Plan:
    """The split of every subgraph. `verdicts`, if given, replace the target's own."""
    model = numbered(model)
    verdicts = target.judge(model, settings) if verdicts is None else verdicts
    splits = [
        _split(graph, judged, edges, target, settings.max_delegated_partitions)
        for graph, judged, edges in zip(model.graphs, verdicts, control_edges(model), strict=True)
    ]
    if not target.is_mobile:
        _undelegate_callees(model, splits)
    return Plan(target, settings, splits)


def _split(graph: Graph, verdicts: Sequence[Verdict], edges: Sequence[Edge], target: Target, limit: int) -> Split:
    supported = {position for position, verdict in enumerate(verdicts) if verdict is None}
    groups = group(graph.nodes, supported, edges)
    if groups is None and not target.is_mobile:
        # Only a delegate fails on control edges that cannot be met. LiteRT runs such a model, so they are ignored.
        edges, groups = (), group(graph.nodes, supported)
    if groups is None:
        return Split(verdicts=verdicts, candidates=None, claimed=[], nodes=graph.nodes, partitions=_undelegated(graph))
    candidates = [members for members in groups if members[0] in supported]
    skipped = graph.is_for_validation and target.is_mobile
    claimed = [] if skipped else target.pick(graph, candidates, limit)
    chosen = set(claimed)
    nodes = rewired(graph, chosen)
    if chosen != supported or nodes != graph.nodes:
        groups = group(nodes, chosen, edges) or []
    if not target.is_mobile:
        groups = _merge_constant_group(graph, groups, chosen)
    partitions = to_partitions(nodes, groups, chosen, graph.outputs)
    return Split(verdicts=verdicts, candidates=candidates, claimed=claimed, nodes=nodes, partitions=partitions)


def _undelegated(graph: Graph) -> list[Partition]:
    return to_partitions(graph.nodes, [range(len(graph.nodes))], (), graph.outputs) if graph.nodes else []


def _merge_constant_group(graph: Graph, groups: list[list[int]], chosen: set[int]) -> list[list[int]]:
    """The groups, with a first one that only folds constants merged into the next delegated one.

    They are unchanged if the group between those two reads its results.
    """
    if len(groups) < 3 or groups[0][0] not in chosen or not constant_nodes(graph).issuperset(groups[0]):
        return groups
    folded, between, computing, *rest = groups
    readers = graph.readers()
    between_nodes = set(between)
    if any(not between_nodes.isdisjoint(readers[tensor]) for node in folded for tensor in graph.nodes[node].outputs):
        return groups
    return [between, folded + computing, *rest]


def _undelegate_callees(model: TfliteModel, splits: list[Split]) -> None:
    """Undelegate, in `splits`, each subgraph that only undelegated nodes call. LiteRT runs it as part of them."""
    entries = model.entry_subgraphs
    decided = set(entries)
    for entry in entries:
        decided.update(model.reachable(model.graphs[entry].nodes[node] for node in splits[entry].claimed))
    for entry in entries:
        for caller in (node for node in model.graphs[entry].nodes if node.subgraphs):
            for index in set(model.reachable([caller])) - decided:
                graph = model.graphs[index]
                split = replace(splits[index], claimed=[], nodes=graph.nodes, partitions=_undelegated(graph))
                splits[index] = replace(split, litert_caller=f"{caller} of subgraph {entry}")
                decided.add(index)
