"""Finding the nodes that ML Drift is known to compute wrongly, and the outputs that it leaves unwritten."""

from collections.abc import Iterable, Iterator

from litesplit.engine.partition.delegates.drift.wrong_answers import fusions, single_nodes
from litesplit.engine.partition.delegates.drift.wrong_answers.fault import DelegatedGraph, Fault
from litesplit.engine.partition.verdicts import NodeFault, WrongOutput
from litesplit.engine.tflite.graph import Graph

FAULTS = [each for module in (single_nodes, fusions) for each in vars(module).values() if isinstance(each, Fault)]


def wrong_answers(graph: Graph, claimed: Iterable[int]) -> list[NodeFault]:
    """The known faults of the nodes at the `claimed` positions, in the graph's order."""
    delegated = DelegatedGraph(graph, claimed)
    return [
        NodeFault(node=position, slug=fault.slug, condition=condition, remedy=fault.remedy)
        for position, node in delegated.nodes.items()
        for fault in FAULTS
        if (node.op in fault.ops or not fault.ops) and (condition := next(fault.condition(delegated, node), None))
    ]


def wrong_outputs(graph: Graph) -> Iterator[WrongOutput]:
    """The graph's outputs that `CompiledModel` never writes, whichever nodes the accelerator takes."""
    for index in dict.fromkeys(graph.outputs):
        if index in graph.inputs:
            yield WrongOutput(index, "it is an input too (output_is_input)")
        elif graph.outputs.count(index) > 1:
            yield WrongOutput(index, "it is listed twice (output_listed_twice)")
