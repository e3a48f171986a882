"""A dynamic-range model as a GPU computes it: in floats, on its dequantised weights.

LiteRT's CPU also rounds the input of each such layer to 8 bits, so its answer is no fair reference.
"""

from collections.abc import Container
from dataclasses import replace

from litesplit.engine.tensors.quantization import block_tables, is_quantized
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL")


def is_dynamic_range(node: Node, graph: Graph) -> bool:
    """Whether the node is a layer with integer weights and a float result."""
    if node.op not in _LAYERS or len(node.inputs) < 2 or not node.outputs or ABSENT in node.inputs[:2]:
        return False
    weights, result = graph.tensors[node.inputs[1]], graph.tensors[node.outputs[0]]
    is_integer = is_quantized(weights) or bool(weights.blocks and graph.tensors[weights.blocks.scales].is_constant)
    return result.dtype is DType.FLOAT32 and weights.is_constant and is_integer


def rounds_to_integers(model: TfliteModel) -> bool:
    """Whether a node has a quantised operand other than weights, which round nothing once they are dequantised."""
    return any(
        is_quantized(tensor) or tensor.blocks
        for graph in model.graphs
        for node in graph.nodes
        if node.op not in ("DEQUANTIZE", "EMBEDDING_LOOKUP") and not is_dynamic_range(node, graph)
        for tensor in graph.operands(node)
    )


def dynamic_range_layers(model: TfliteModel) -> set[Node]:
    graphs = (model.graphs[index] for index in model.running_subgraphs)
    return {node for graph in graphs for node in graph.nodes if is_dynamic_range(node, graph)}


def with_float_weights(model: TfliteModel, kept: Container[Node] = ()) -> TfliteModel:
    """The model with its dynamic-range layers in floats, but for the `kept` ones. The same object if none changes."""
    return model.with_graphs(_with_float_weights(graph, kept) for graph in model.graphs)


def _with_float_weights(graph: Graph, kept: Container[Node]) -> Graph:
    editor = GraphEditor(graph)
    editor.nodes = []
    widened: dict[int, int] = {}
    for node in graph.nodes:
        if is_dynamic_range(node, graph) and node not in kept:
            if (index := node.inputs[1]) not in widened:
                widened[index] = _widened(editor, index)
            node = replace(node, inputs=(node.inputs[0], widened[index], *node.inputs[2:]))
        editor.nodes.append(node)
    return editor.graph() if widened else graph


def _widened(editor: GraphEditor, index: int) -> int:
    stored = editor.tensors[index]
    if stored.blocks:
        scales, zeros = block_tables(stored, editor.original)
        blocks = decode(stored).reshape(*scales.shape, -1)
        return editor.constant(((blocks - zeros[..., None]) * scales[..., None]).reshape(stored.shape))
    if stored.sparsity:
        index = editor.constant(decode(stored), stored.dtype, quantization=stored.quantization)
    return editor.op("DEQUANTIZE", index, dtype=DType.FLOAT32)
