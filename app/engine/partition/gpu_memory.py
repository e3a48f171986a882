"""The memory that a phone's GPU needs for the nodes that it takes, in fp16."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from litesplit.engine.partition.constants import fp16_weight_nodes, rewired
from litesplit.engine.partition.cost import clamped
from litesplit.engine.partition.delegates.conditions import CHANNEL_GROUP, as_image
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor
from litesplit.engine.tflite.memory_estimate import peak_bytes

_MOST_PACKED_ROWS = 16


class GpuMemory(NamedTuple):
    largest_buffer: int
    # The weights, and the most bytes of tensors that are needed at once.
    peak: int


def _buffer_bytes(tensor: Tensor, float_bits: int) -> int:
    """Integer weights stay as they are stored, while quantised results are held as floats."""
    is_real = tensor.dtype.numpy.kind == "f" or (tensor.quantization and not tensor.is_constant)
    bits = float_bits if is_real else tensor.dtype.bits
    if tensor.is_constant or len(tensor.shape) > MAX_RANK:
        return clamped(tensor.size * bits // 8)
    *places, channels = as_image(tensor.shape)
    return clamped(prod(places) * (channels + -channels % CHANNEL_GROUP) * bits // 8)


def _widened_bytes(node: Node, graph: Graph) -> int:
    """The fp16 copy of its integer weights that a dense layer makes as it runs, if it has many rows."""
    if node.op != "FULLY_CONNECTED" or len(node.present_inputs) < 2:
        return 0
    rows, weights = (graph.tensors[index] for index in node.present_inputs[:2])
    is_widened = weights.is_constant and weights.dtype.numpy.kind in "iu" and prod(rows.shape[:-1]) > _MOST_PACKED_ROWS
    return clamped(2 * weights.size) if is_widened else 0


def gpu_memory(graph: Graph, claimed: Sequence[int]) -> GpuMemory:
    """What the claimed nodes need. A layer has its own copy of weights that it shares with another."""
    chosen = set(claimed).difference(fp16_weight_nodes(graph))
    nodes = tuple(node for position, node in enumerate(rewired(graph, chosen)) if position in chosen)
    read, written = {x for node in nodes for x in node.present_inputs}, {x for node in nodes for x in node.outputs}
    constants = {x for x in read if graph.tensors[x].is_constant}
    read_outside = {x for position, node in enumerate(graph.nodes) if position not in chosen for x in node.inputs}
    inputs, outputs = read - written - constants, written & {*graph.outputs, *read_outside} - {ABSENT}
    # What crosses to or from the app stays float32.
    sizes = {
        x: _buffer_bytes(graph.tensors[x], 32 if x in inputs or x in outputs else 16) for x in read | written - {ABSENT}
    }
    weights = sum(sizes[x] for node in nodes for x in constants.intersection(node.inputs))
    widened = [_widened_bytes(node, graph) for node in nodes]
    lengths = (0 if x in constants else sizes.get(x, 0) for x in range(len(graph.tensors)))
    tensors = tuple(Tensor("", DType.UINT8, (length,)) for length in lengths)
    as_bytes = Graph(tensors=tensors, nodes=nodes, inputs=tuple(inputs), outputs=tuple(outputs))
    return GpuMemory(max([0, *sizes.values(), *widened]), clamped(weights + peak_bytes(as_bytes, widened)))
