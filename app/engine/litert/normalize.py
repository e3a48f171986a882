"""Repairing the node order, quantised axes and types that old or careless converters leave in a sound file."""

from dataclasses import replace

from litesplit.engine.partition.grouping import group, stateful_edges
from litesplit.engine.tflite.custom_operators import DETECTION
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, Tensor, TfliteModel
from litesplit.engine.tflite.origins import numbered

# The types that LiteRT's kernel gives these outputs, whatever the file declares.
_OUTPUT_TYPES = {
    DETECTION: (DType.FLOAT32,) * 4,
    "NON_MAX_SUPPRESSION_V4": (DType.INT32, DType.INT32),
    "NON_MAX_SUPPRESSION_V5": (DType.INT32, DType.FLOAT32, DType.INT32),
}


def normalize(model: TfliteModel) -> TfliteModel:
    """The model with its nodes in running order, valid quantised axes and true types, or the same object if it has all.

    Each node's origin is its position in the given model.
    """
    model = numbered(model)
    return model.with_graphs(map(_normalized, model.graphs))


def _normalized(graph: Graph) -> Graph:
    types = {i: t for node in graph.nodes for i, t in zip(node.outputs, _OUTPUT_TYPES.get(node.op, ()), strict=False)}
    tensors = tuple(_repaired(tensor, types.get(index, tensor.dtype)) for index, tensor in enumerate(graph.tensors))
    (order,) = group(graph.nodes, (), stateful_edges(graph)) or group(graph.nodes, ()) or [[]]
    nodes = tuple(graph.nodes[position] for position in order)
    return graph if (tensors, nodes) == (graph.tensors, graph.nodes) else replace(graph, tensors=tensors, nodes=nodes)


def _repaired(tensor: Tensor, dtype: DType) -> Tensor:
    """The tensor with that type, and with a quantised axis of 0 if it is a vector."""
    if dtype is not tensor.dtype:
        return replace(tensor, dtype=dtype, quantization=None)
    # Early converters gave a bias its filter's axis.
    if tensor.quantization and tensor.quantization.axis and len(tensor.shape) == 1:
        return replace(tensor, quantization=replace(tensor.quantization, axis=0))
    return tensor
