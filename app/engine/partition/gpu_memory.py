"""The memory that a phone's GPU needs for the nodes that it takes, in fp16."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from litesplit.engine.partition.constants import fp16_weight_nodes, rewired
from litesplit.engine.partition.cost import clamped
from litesplit.engine.partition.delegates.conditions import as_image
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Tensor
from litesplit.engine.tflite.memory_estimate import peak_bytes

# The GPU holds channels in groups of this many.
_SLICE = 4


class GpuMemory(NamedTuple):
    largest_buffer: int
    # The weights, and the most bytes of tensors that are needed at once.
    peak: int


def _buffer_bytes(tensor: Tensor) -> int:
    """Integer weights stay as they are stored, while quantised results are held as floats."""
    is_real = tensor.dtype.numpy.kind == "f" or (tensor.quantization and not tensor.is_constant)
    bits = 16 if is_real else tensor.dtype.bits
    if tensor.is_constant or len(tensor.shape) > _SLICE:
        return clamped(tensor.size * bits // 8)
    *places, channels = as_image(tensor.shape)
    return clamped(prod(places) * (channels + -channels % _SLICE) * bits // 8)


def gpu_memory(graph: Graph, claimed: Sequence[int]) -> GpuMemory:
    """What the claimed nodes need at the least. A layer has its own copy of weights that it shares with another."""
    chosen = set(claimed).difference(fp16_weight_nodes(graph))
    nodes = tuple(node for position, node in enumerate(rewired(graph, chosen)) if position in chosen)
    sizes = {x: _buffer_bytes(graph.tensors[x]) for node in nodes for x in (*node.inputs, *node.outputs) if x != ABSENT}
    weights = sum(sizes[x] for node in nodes for x in set(node.present_inputs) if graph.tensors[x].is_constant)
    written = {x for node in nodes for x in node.outputs}
    read_outside = {x for position, node in enumerate(graph.nodes) if position not in chosen for x in node.inputs}
    computed = {x: size for x, size in sizes.items() if not graph.tensors[x].is_constant}
    as_bytes = replace(
        graph,
        tensors=tuple(Tensor("", DType.UINT8, (computed.get(x, 0),)) for x in range(len(graph.tensors))),
        nodes=nodes,
        inputs=tuple(computed.keys() - written),
        outputs=tuple(computed.keys() & written & {*graph.outputs, *read_outside}),
    )
    return GpuMemory(max(sizes.values(), default=0), clamped(weights + peak_bytes(as_bytes)))
