"""Grouping refused nodes by what their author has to change, which is not always the first reason for each."""

from collections import defaultdict
from dataclasses import dataclass, field

from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.partition.delegates.versions import version_raisers
from litesplit.engine.partition.plan import Verdicts
from litesplit.engine.partition.verdicts import Cause, Refusal
from litesplit.engine.tflite.graph import NodeIndex, TfliteModel

_NOT_THE_AUTHORS = (Cause.FP16_WEIGHT, Cause.TARGET)
_SETTINGS = (Cause.QUANT_SETTING, Cause.NO_OPENCL)
# These unpack weights that are stored small, which folding would undo.
_UNPACKING = ("DEQUANTIZE", "DENSIFY")


@dataclass(slots=True)
class RootCause:
    # That of the first node, under the cause that they all share.
    refusal: Refusal
    nodes: list[NodeIndex] = field(default_factory=list)
    # Nodes that need no change. They are refused for a version that `nodes` force on their operator.
    bystanders: list[NodeIndex] = field(default_factory=list)

    @property
    def mended(self) -> list[NodeIndex]:
        return self.nodes + self.bystanders


def root_causes(model: TfliteModel, verdicts: Verdicts, is_mobile: bool) -> list[RootCause]:
    refusals = {
        (subgraph, node): refusal
        for subgraph, judged in enumerate(verdicts)
        for node, refusal in enumerate(judged)
        if refusal and refusal.cause not in _NOT_THE_AUTHORS
    }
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
    """A run of tensors with too many axes is lowered as one, so every refused node along it has that cause."""
    first = next((refusal for refusal in refusals.values() if refusal.cause is Cause.RANK), None)
    if first is None:
        return {}

    def has_too_many_axes(subgraph: int, node: int) -> bool:
        graph = model.graphs[subgraph]
        return any(len(tensor.shape) > MAX_RANK for tensor in graph.operands(graph.nodes[node]))

    found = (index for index, refusal in refusals.items() if refusal.cause is Cause.RANK or has_too_many_axes(*index))
    return dict.fromkeys(found, first)


def _by_constants(model: TfliteModel, refusals: dict[NodeIndex, Refusal]) -> dict[NodeIndex, Refusal]:
    """Whatever the delegate has against a node that reads only constants, the node need not be there."""
    constant = {subgraph: constant_nodes(model.graphs[subgraph]) for subgraph in {index[0] for index in refusals}}
    return {
        (subgraph, node): Refusal(Cause.CONSTANT, refusal.reason)
        for (subgraph, node), refusal in refusals.items()
        if node in constant[subgraph]
        and refusal.cause not in _SETTINGS
        and model.graphs[subgraph].nodes[node].op not in _UNPACKING
    }
