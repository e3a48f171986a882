"""Constraints on the order of nodes that their tensors do not show."""

from itertools import pairwise

from litesplit.engine.partition.grouping import Edge
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, TfliteModel
from litesplit.engine.tflite.origins import stated_edges

_CONTROL_FLOW = {"IF", "WHILE", "CALL_ONCE"}


def control_edges(model: TfliteModel) -> list[list[Edge]]:
    """For each subgraph, the edges that the model's metadata states, or else those among its stateful nodes."""
    stated = stated_edges(model)
    return [stateful_edges(graph) for graph in model.graphs] if stated is None else stated


def stateful_edges(graph: Graph) -> list[Edge]:
    handles = {index for index, tensor in enumerate(graph.tensors) if tensor.dtype is DType.RESOURCE}
    stateful = (
        position
        for position, node in enumerate(graph.nodes)
        if node.op in _CONTROL_FLOW or (handles and not handles.isdisjoint(node.inputs + node.outputs))
    )
    return list(pairwise(stateful))
