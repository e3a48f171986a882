"""The memory that one sample takes on each backend, from its tensors' shapes. The factors fit measured peaks."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from litesplit.engine.litert.kernel_sets import is_integer_op
from litesplit.engine.litert.shapes import shape_operands
from litesplit.engine.tflite.graph import ABSENT, Graph, Node
from litesplit.engine.tflite.memory_estimate import peak_bytes, tensor_bytes

_CONVOLUTIONS = {"CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D"}
# LiteRT sizes these only as they run if their shapes are computed, and reuses no memory from there on.
_SIZED_LATE = {"CONV_3D_TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE_CONV"}
_LITERT_LIVE_FACTOR, _LITERT_SCRATCH_FACTOR = 1.5, 1.2
# torch computes a quantised node in wide types. These are its bytes for each byte that it reads and writes.
_EXACT_INTEGER_FACTOR, _FAST_INTEGER_FACTOR = 40, 20
# The allocator keeps some freed blocks, and tracing keeps the operands of attention in case it can fuse them.
_KEPT_SHARE = 0.5
_MOST_KEPT_BYTES = 350 << 20
_MOST_KEPT_TIMES_LIVE = 3


class Footprint(NamedTuple):
    """The bytes that one sample takes, at their peak unless a field says otherwise."""

    litert: int
    torch_exact: int
    torch_fast: int
    # The tensors alone, which bounds what crosses from one partition to the next.
    live: int
    # The sums of all tensors, of the inputs, and of the outputs.
    tensors: int
    inputs: int
    outputs: int

    def times(self, factor: float) -> "Footprint":
        return Footprint._make(int(factor * size) for size in self)


def footprint(graphs: Sequence[Graph]) -> Footprint:
    """The footprint of the first graph, which calls the others."""
    main, *callees = map(_of_graph, graphs)

    def in_callees(peak: Callable[[Footprint], int]) -> int:
        """The largest peak of a callee, less its inputs and outputs, which are tensors of its caller."""
        return max([0, *(peak(each) - each.inputs - each.outputs for each in callees)])

    return main._replace(
        litert=main.litert + in_callees(lambda each: each.litert - 2 * each.outputs),
        torch_exact=main.torch_exact + in_callees(lambda each: each.torch_exact),
        torch_fast=main.torch_fast + in_callees(lambda each: each.torch_fast),
    )


def _of_graph(graph: Graph) -> Footprint:
    sizes = [0 if tensor.is_constant else tensor_bytes(tensor) for tensor in graph.tensors]
    live = peak_bytes(graph)
    outputs = sum(tensor_bytes(graph.tensors[index]) for index in graph.outputs)
    arena = max(_LITERT_LIVE_FACTOR * (live - outputs), _unshared_bytes(graph, sizes))
    scratch = _LITERT_SCRATCH_FACTOR * _litert_scratch(graph)
    kept = int(min(_KEPT_SHARE * (sum(sizes) - outputs), _MOST_KEPT_TIMES_LIVE * live))
    if not any(node.op == "BATCH_MATMUL" for node in graph.nodes):
        kept = min(kept, _MOST_KEPT_BYTES)
    return Footprint(
        # An output lies in the interpreter, is copied out of it, and once more if that copy is not aligned.
        litert=int(arena + scratch) + 3 * outputs,
        torch_exact=kept + peak_bytes(graph, [_torch_scratch(node, graph, is_exact=True) for node in graph.nodes]),
        torch_fast=kept + peak_bytes(graph, [_torch_scratch(node, graph, is_exact=False) for node in graph.nodes]),
        live=live,
        tensors=sum(sizes),
        inputs=sum(sizes[index] for index in graph.inputs),
        outputs=outputs,
    )


def _unshared_bytes(graph: Graph, sizes: Sequence[int]) -> int:
    """The bytes of all tensors that are written from the first node on that LiteRT sizes only as it runs."""
    written = {tensor for node in graph.nodes for tensor in node.outputs}
    for position, node in enumerate(graph.nodes):
        if node.op in _SIZED_LATE and not written.isdisjoint(shape_operands(node)):
            return sum(sizes[tensor] for each in graph.nodes[position:] for tensor in each.outputs if tensor != ABSENT)
    return 0


class _Windows(NamedTuple):
    """The places at which a convolution's filter is applied, its taps, and the channels that it reads at each."""

    places: int = 0
    taps: int = 0
    channels: int = 0


def _windows(node: Node, graph: Graph) -> _Windows:
    if node.op not in _CONVOLUTIONS or len(node.present_inputs) < 2 or not node.outputs:
        return _Windows()
    weights, output = graph.tensors[node.inputs[1]].shape, graph.tensors[node.outputs[0]].shape
    taps, channels = (weights[:3], weights[3:4]) if node.op == "CONV_3D" else (weights[1:3], weights[3:])
    return _Windows(prod(output[:-1]), prod(taps), 1 if node.op == "DEPTHWISE_CONV_2D" else prod(channels))


def _litert_scratch(graph: Graph) -> int:
    """LiteRT's working bytes: transforms in doubles, a 3-D convolution's windows, and XNNPACK's lists of taps."""
    own = listed = 0
    for node in graph.nodes:
        places, taps, channels = _windows(node, graph)
        if node.op == "RFFT2D":
            own += 2 * sum(map(tensor_bytes, graph.operands(node)))
        elif node.op == "CONV_3D":
            own += 4 * places * taps * channels
        elif node.op == "CONV_2D" and taps > 9:
            listed = max(listed, 4 * places * taps)
    return own + listed


def _torch_scratch(node: Node, graph: Graph, is_exact: bool) -> int:
    """What torch holds for a node beside its operands: copies in other layouts or types."""
    sizes = [tensor_bytes(tensor) for tensor in graph.operands(node) if not tensor.is_constant]
    if is_integer_op(node, graph):
        if not is_exact:
            return _FAST_INTEGER_FACTOR * sum(sizes)
        # In float64, torch copies each window.
        return _EXACT_INTEGER_FACTOR * sum(sizes) + 8 * prod(_windows(node, graph))
    return sum(sizes) if node.op in _CONVOLUTIONS else max(sizes, default=0) // 2
