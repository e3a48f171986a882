"""Constraints on the order of nodes that their tensors do not show."""

from collections.abc import Iterator
from itertools import pairwise

from litesplit.engine.dtypes import DType
from litesplit.engine.graph import Graph, Model
from litesplit.engine.partition.grouping import Edge

CONTROL_METADATA = "model_control_dependencies"
_CONTROL_FLOW = {"IF", "WHILE", "CALL_ONCE"}


def control_edges(model: Model) -> list[list[Edge]]:
    """For each subgraph, the edges that the model's metadata states, or else those among its stateful nodes."""
    stated = _stated_edges(model.metadata.get(CONTROL_METADATA, memoryview(b"")), len(model.graphs))
    return [stateful_edges(graph) for graph in model.graphs] if stated is None else stated


def stateful_edges(graph: Graph) -> list[Edge]:
    handles = {index for index, tensor in enumerate(graph.tensors) if tensor.dtype is DType.RESOURCE}
    stateful = (
        position
        for position, node in enumerate(graph.nodes)
        if node.op in _CONTROL_FLOW or (handles and not handles.isdisjoint(node.inputs + node.outputs))
    )
    return list(pairwise(stateful))


def _stated_edges(data: memoryview, subgraphs: int) -> list[list[Edge]] | None:
    if not data or data[-1] & 0x80:
        return None
    numbers = _varints(data)

    def node() -> int:
        zigzag = next(numbers)
        return (zigzag >> 1) ^ -(zigzag & 1)

    try:
        if (next(numbers), next(numbers)) != (1, subgraphs):
            return None
        edges = [[(node(), node()) for _ in range(next(numbers))] for _ in range(subgraphs)]
    except StopIteration:
        return None
    return edges if next(numbers, None) is None else None


def _varints(data: memoryview) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, min(shift + 7, 64)
        if byte < 0x80:
            yield value
            value = shift = 0
