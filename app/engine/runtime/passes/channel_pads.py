"""Channel padding in the form that XNNPACK runs fastest.

Its PAD goes through a general five-axis loop for every pixel, and its CONCATENATION only copies. A residual network
that grows by padding its channels can spend a tenth of its time there.
"""

from math import prod

import numpy as np

from litesplit.engine.tflite.builder import GraphEditor, make_node
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.graph import ABSENT, Graph, Node

# With more, reading the zeros costs what the simpler loop saves.
_MAX_ADDED_CHANNELS = 32
# The zeros are stored, and a file's shapes must not decide how much memory that takes.
_MAX_ZEROS = 1 << 20


def with_concatenated_pads(graph: Graph) -> Graph:
    """The graph with each PAD of a few channels replaced by a CONCATENATION of zeros, or the same graph if none is."""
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
