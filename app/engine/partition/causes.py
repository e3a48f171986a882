"""Grouping refused nodes by what their author has to change, which is not always the first reason for each."""

from collections import defaultdict
from dataclasses import dataclass, field

from litesplit.engine.partition.constants import UNPACKING_OPS, constant_nodes
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.partition.delegates.versions import version_raisers
from litesplit.engine.partition.plan import Verdicts
from litesplit.engine.partition.verdicts import Cause, Refusal
from litesplit.engine.tflite.graph import NodeIndex, TfliteModel

_SETTINGS = (Cause.QUANT_SETTING, Cause.NO_OPENCL)


@dataclass(slots=True)
class RootCause:
    # The first node's, under the cause that all the nodes share.
    refusal: Refusal
    nodes: list[NodeIndex] = field(default_factory=list)
    # Nodes that need no change. They are refused for a version that `nodes` force on their operator.
    bystanders: list[NodeIndex] = field(default_factory=list)

    @property
    def freed(self) -> list[NodeIndex]:
        """The nodes that are supported once the cause is removed."""
        return self.nodes + self.bystanders


def model_refusals(verdicts: Verdicts) -> dict[NodeIndex, Refusal]:
    """The refusals that a change to the model could end."""
    return {
        (subgraph, node): refusal
        for subgraph, judged in enumerate(verdicts)
        for node, refusal in enumerate(judged)
        if refusal and refusal.cause not in (Cause.FP16_WEIGHT, Cause.TARGET)
    }


def root_causes(model: TfliteModel, verdicts: Verdicts, is_mobile: bool) -> list[RootCause]:
    refusals = model_refusals(verdicts)
    if is_mobile:
        refusals |= _by_rank(model, refusals) | _by_constants(model, refusals)
    by_version = defaultdict(list)
    for index, refusal in refusals.items():
        if refusal.cause is Cause.VERSION:
            by_version[refusal.subject].append(index)
    blamed: dict[NodeIndex, Refusal] = {}
    for op, indices in by_version.items():
        if raisers := {index: None for index, _ in version_raisers(model, op) if index in refusals}:
            blamed |= {index: refusals[next(iter(raisers))] for index in indices if index not in raisers}
    causes: dict[tuple[Cause, str], RootCause] = {}
    for index, refusal in refusals.items():
        if index not in blamed:
            causes.setdefault((refusal.cause, refusal.subject), RootCause(refusal)).nodes.append(index)
    for index, refusal in blamed.items():
        causes[refusal.cause, refusal.subject].bystanders.append(index)
    return list(causes.values())


def _by_rank(model: TfliteModel, refusals: dict[NodeIndex, Refusal]) -> dict[NodeIndex, Refusal]:
    """One refusal for all refused nodes with too many axes, since a run of such tensors is lowered as one."""
    first = next((refusal for refusal in refusals.values() if refusal.cause is Cause.RANK), None)
    if first is None:
        return {}

    def has_too_many_axes(subgraph: int, node: int) -> bool:
        graph = model.graphs[subgraph]
        return any(len(tensor.shape) > MAX_RANK for tensor in graph.operands(graph.nodes[node]))

    found = (index for index, refusal in refusals.items() if refusal.cause is Cause.RANK or has_too_many_axes(*index))
    return dict.fromkeys(found, first)


def _by_constants(model: TfliteModel, refusals: dict[NodeIndex, Refusal]) -> dict[NodeIndex, Refusal]:
    """The cause CONSTANT for each refused node that reads only constants, since folding it removes it."""
    constant = {subgraph: constant_nodes(model.graphs[subgraph]) for subgraph in {index[0] for index in refusals}}
    return {
        (subgraph, node): Refusal(Cause.CONSTANT, refusal.reason)
        for (subgraph, node), refusal in refusals.items()
        if node in constant[subgraph]
        and refusal.cause not in _SETTINGS
        and model.graphs[subgraph].nodes[node].op not in UNPACKING_OPS
    }
