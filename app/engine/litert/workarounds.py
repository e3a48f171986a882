"""Rewrites of a model that avoid the faults and slow paths of LiteRT's kernels. Only what LiteRT runs needs them."""

from dataclasses import replace
from math import prod

import numpy as np

from litesplit.engine.tflite.builder import GraphEditor, affine, make_node
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.custom_operators import DETECTION, detection_options
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel
from litesplit.engine.tflite.reader import NO_LIMITS, has_dynamic_range_layer, read_model
from litesplit.engine.tflite.writer import write_model

# The axis of each operator's filter that holds the output's channels.
_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0}
_MAX_SLOTS = 1 << 24
# With more padded channels, reading the zeros costs what the simpler loop saves.
_MAX_ADDED_CHANNELS = 32
# The zeros are stored, and a file's shapes must not decide how much memory that takes.
_MAX_ZEROS = 1 << 20


def with_channel_scales(content: bytes) -> bytes:
    """The file with a scale for each channel of its dynamic-range convolutions, or the same object if none needs it.

    The depthwise kernel reads a scale for each channel whatever the file holds, so past the end of a single one, and
    returns garbage. The transposed one does so if the file names another axis than the channels'. The grouped one
    refuses. Tensors keep their indices.
    """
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


def with_cleared_slots(model: TfliteModel) -> TfliteModel:
    """The model with zeros in every slot past a detector's count, or the same object if it has no detector.

    With its fast suppression, LiteRT's kernel writes only as many boxes as it found. The others hold what was in that
    memory before, which may be an earlier request's boxes.
    """
    return model.with_graphs(map(cleared, model.graphs))


def cleared(graph: Graph) -> Graph:
    """`with_cleared_slots` for one graph, whose tensors keep their indices."""
    if all(node.op != DETECTION for node in graph.nodes):
        return graph
    editor = GraphEditor(graph)
    editor.nodes = []
    for node in graph.nodes:
        if (ranks := _detection_of_each_slot(node)) is None:
            editor.nodes.append(node)
            continue
        *results, count = node.outputs
        # Every tensor is made float32 by the kernel, whatever the file declares.
        raw = [editor.tensor(graph.tensors[result].shape) for result in results]
        editor.nodes.append(replace(node, outputs=(*raw, count)))
        for source, result, is_boxes in zip(raw, results, (True, False, False), strict=True):
            shape = (1, len(ranks), 4) if is_boxes else (1, len(ranks))
            # SELECT_V2 of single elements keeps its output's stored shape, which may be stale.
            editor.tensors[result] = replace(graph.tensors[result], shape=shape, shape_signature=None)
            rank = editor.constant(ranks[None, :, None] if is_boxes else ranks[None])
            is_written = editor.op("LESS", rank, count, dtype="bool", origin=node.origin)
            editor.node("SELECT_V2", [is_written, source, editor.constant(0)], [result], origin=node.origin)
    return editor.graph()


def _detection_of_each_slot(node: Node) -> np.ndarray | None:
    """For each slot, the rank of its detection, or infinity. None for any other node, or one that LiteRT rejects."""
    if node.op != DETECTION or len(node.outputs) != 4 or ABSENT in node.outputs:
        return None
    if not (options := detection_options(node)):
        return None
    detections, per_detection = options.max_detections, options.classes_per_detection
    if min(detections, per_detection) < 1 or detections * per_detection > _MAX_SLOTS:
        return None
    slots = np.arange(detections * per_detection)
    if options.is_regular:
        return slots
    return np.where(slots % per_detection < options.classes, slots // per_detection, np.inf)


def with_concatenated_pads(graph: Graph) -> Graph:
    """The graph with each PAD of a few channels replaced by a CONCATENATION of zeros, or the same graph if none is.

    XNNPACK's PAD goes through a general five-axis loop for every pixel, and its CONCATENATION only copies. A residual
    network that grows by padding its channels can spend a tenth of its time there.
    """
    editor = GraphEditor(graph)
    zeros_left = _MAX_ZEROS
    zeros: dict[Shape, int] = {}
    for position, node in enumerate(graph.nodes):
        if not (shape := _appended_shape(node, graph)):
            continue
        if shape not in zeros and prod(shape) <= zeros_left:
            zeros[shape] = editor.constant(np.zeros(shape))
            zeros_left -= prod(shape)
        if shape in zeros:
            inputs, axis = (node.inputs[0], zeros[shape]), len(shape) - 1
            editor.nodes[position] = make_node("CONCATENATION", inputs, node.outputs, axis=axis, origin=node.origin)
    return editor.graph() if zeros else graph


def _appended_shape(node: Node, graph: Graph) -> Shape | None:
    """The shape of the zeros, if the node only appends a few to the last axis of a float tensor of a fixed shape."""
    if node.op != "PAD" or node.is_custom or len(node.inputs) != 2 or ABSENT in node.inputs:
        return None
    data, amounts = (graph.tensors[index] for index in node.inputs)
    shape = data.declared_shape
    if data.dtype is not DType.FLOAT32 or min(shape, default=0) < 1 or amounts.shape != (len(shape), 2):
        return None
    if not amounts.is_constant or amounts.dtype is not DType.INT32 or node.inputs[1] in graph.inputs:
        return None
    *others, added = decode(amounts).ravel().tolist()
    return (*shape[:-1], added) if not any(others) and 0 < added <= _MAX_ADDED_CHANNELS else None
