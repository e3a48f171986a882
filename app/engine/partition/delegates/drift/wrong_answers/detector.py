"""Finding the nodes of a graph that ML Drift is known to compute wrongly."""

from collections.abc import Iterable

from litesplit.engine.partition.delegates.drift.wrong_answers import axes, broadcasts, fusions, layers
from litesplit.engine.partition.delegates.drift.wrong_answers.delegated_graph import DelegatedGraph
from litesplit.engine.partition.delegates.drift.wrong_answers.fault import Fault
from litesplit.engine.partition.verdicts import WrongAnswer
from litesplit.engine.tflite.graph import Graph

FAULTS = tuple(
    each for module in (broadcasts, layers, axes, fusions) for each in vars(module).values() if isinstance(each, Fault)
)


def wrong_answers(graph: Graph, claimed: Iterable[int]) -> list[WrongAnswer]:
    """The known faults of the nodes at the `claimed` positions, in the graph's order."""
    delegated = DelegatedGraph(graph, claimed)
    return [
        WrongAnswer(position, fault.slug, condition, fault.remedy)
        for position, node in delegated.nodes.items()
        for fault in FAULTS
        if (node.op in fault.ops or not fault.ops) and (condition := fault.condition(delegated, node))
    ]
