"""Repairing the node order, quantised axes and types that old or careless converters leave in a sound file."""

from dataclasses import replace

from litesplit.engine.partition.grouping import group, stateful_edges
from litesplit.engine.tflite.custom_operators import DETECTION
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, Tensor, TfliteModel
from litesplit.engine.tflite.origins import numbered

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
    types = _forced_types(graph)
    tensors = tuple(_with_valid_axis(_with_type(tensor, types.get(i))) for i, tensor in enumerate(graph.tensors))
    (order,) = group(graph.nodes, (), stateful_edges(graph)) or group(graph.nodes, ()) or [[]]
    nodes = tuple(graph.nodes[position] for position in order)
    return graph if (tensors, nodes) == (graph.tensors, graph.nodes) else replace(graph, tensors=tensors, nodes=nodes)


def _forced_types(graph: Graph) -> dict[int, DType]:
    """The outputs whose type LiteRT's kernel sets, whatever the file declares."""
    return {
        index: dtype
        for node in graph.nodes
        for index, dtype in zip(node.outputs, _OUTPUT_TYPES.get(node.op, ()), strict=False)
    }


def _with_type(tensor: Tensor, dtype: DType | None) -> Tensor:
    return replace(tensor, dtype=dtype, quantization=None) if dtype and dtype is not tensor.dtype else tensor


def _with_valid_axis(tensor: Tensor) -> Tensor:
    """The tensor, with a quantised axis of 0 if it is a vector. Early converters gave a bias its filter's axis."""
    if tensor.quantization and tensor.quantization.axis and len(tensor.shape) == 1:
        return replace(tensor, quantization=replace(tensor.quantization, axis=0))
    return tensor
