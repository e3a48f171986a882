"""Repairing the node order and quantised axes that old or careless converters leave in a sound file."""

from dataclasses import replace

from litesplit.engine.graph import Graph, Model, Tensor
from litesplit.engine.partition.grouping import group
from litesplit.engine.partition.ordering import stateful_edges
from litesplit.engine.tflite.origins import numbered


def normalize(model: Model) -> Model:
    """The model with its nodes in running order and valid quantised axes, or the same object if it has both.

    Each node's origin is its position in the given model.
    """
    model = numbered(model)
    graphs = tuple(_normalized(graph) for graph in model.graphs)
    return model if graphs == model.graphs else replace(model, graphs=graphs)


def _normalized(graph: Graph) -> Graph:
    tensors = tuple(map(_with_valid_axis, graph.tensors))
    (order,) = group(graph.nodes, (), stateful_edges(graph)) or group(graph.nodes, ()) or [[]]
    nodes = tuple(graph.nodes[position] for position in order)
    return graph if (tensors, nodes) == (graph.tensors, graph.nodes) else replace(graph, tensors=tensors, nodes=nodes)


def _with_valid_axis(tensor: Tensor) -> Tensor:
    """The tensor, with a quantised axis of 0 if it is a vector. Early converters gave a bias its filter's axis."""
    if tensor.quantization and tensor.quantization.axis and len(tensor.shape) == 1:
        return replace(tensor, quantization=replace(tensor.quantization, axis=0))
    return tensor
