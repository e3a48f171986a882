"""Giving dynamic-range convolutions a scale for each channel, where LiteRT's kernels cannot do with one for all.

The depthwise kernel reads a scale for each channel whatever the file holds, so past the end of a single one, and
returns garbage. The transposed one does so if the file names another axis than the channels'. The grouped one refuses.
"""

from dataclasses import replace

import numpy as np

from litesplit.engine.tflite.builder import GraphEditor, affine
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node
from litesplit.engine.tflite.reader import NO_LIMITS, has_dynamic_range_layer, read_model
from litesplit.engine.tflite.writer import write_model

# The axis of each operator's filter that holds the output's channels.
_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0}


def with_channel_scales(content: bytes) -> bytes:
    """The file with such a single scale repeated, or the same object if it has none. Tensors keep their indices."""
    if not has_dynamic_range_layer(content, _CHANNEL_AXES):
        return content
    model = read_model(content, NO_LIMITS)
    graphs = tuple(map(_with_channel_scales, model.graphs))
    return content if graphs == model.graphs else write_model(replace(model, graphs=graphs, appended_zip=None))


def _with_channel_scales(graph: Graph) -> Graph:
    editor = GraphEditor(graph)
    editor.nodes.clear()
    for node in graph.nodes:
        if _lacks_scales(node, graph):
            node = replace(node, inputs=(node.inputs[0], _scaled_weights(editor, node), *node.inputs[2:]))
        editor.nodes.append(node)
    return graph if tuple(editor.nodes) == graph.nodes else editor.graph()


def _lacks_scales(node: Node, graph: Graph) -> bool:
    operands = (*node.inputs[:2], *node.outputs)
    if node.op not in _CHANNEL_AXES or len(node.inputs) < 2 or len(operands) != 3 or ABSENT in operands:
        return False
    first, weights, output = (graph.tensors[index] for index in operands)
    is_dynamic_range = output.dtype is DType.FLOAT32 and weights.dtype in (DType.INT8, DType.INT4)
    if not is_dynamic_range or not weights.quantization or len(weights.quantization.scale) != 1:
        return False
    if len(weights.shape) != 4 or weights.shape[_CHANNEL_AXES[node.op]] < 2 or weights.size < 1:
        return False
    if node.op == "CONV_2D":
        return first.shape[3:] != weights.shape[3:]
    return node.op == "DEPTHWISE_CONV_2D" or weights.quantization.axis != 0


def _scaled_weights(editor: GraphEditor, node: Node) -> int:
    """Add weights that LiteRT reads rightly. They are a new tensor, since other nodes may use the node's own."""
    weights, axis = editor.tensors[node.inputs[1]], _CHANNEL_AXES[node.op]
    if not weights.is_constant:
        return editor.op("DEQUANTIZE", node.inputs[1], dtype="float32")
    assert weights.quantization
    scales = np.repeat(weights.quantization.scale, weights.shape[axis])
    return editor.add(replace(weights, quantization=affine(scales, axis=axis)))
