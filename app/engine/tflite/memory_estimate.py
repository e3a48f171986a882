"""A model's memory use and call depth, estimated from its stored shapes before anything is allocated."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from litesplit.config import Limits
from litesplit.engine.tflite.graph import ABSENT, Graph, Tensor, TfliteModel
from litesplit.errors import TooLarge


def check_limits(model: TfliteModel, limits: Limits) -> None:
    if (needed := estimated_bytes(model)) > limits.max_model_memory_bytes:
        largest = max((tensor for graph in model.graphs for tensor in graph.tensors), key=tensor_bytes)
        raise TooLarge(
            f"The model's shapes need {needed:,} bytes, past {limits.named('max_model_memory_bytes')}, and its largest "
            f"tensor, {largest.name[:80]!r}, is {largest.dtype}{list(largest.shape)}: shrink it, or raise the limit."
        )
    if (depth := call_depth(model)) > limits.max_call_depth:
        raise TooLarge(
            f"The model's subgraphs call one another {depth} deep, past {limits.named('max_call_depth')}: "
            "flatten it, or raise the limit."
        )


def tensor_bytes(tensor: Tensor) -> int:
    """The tensor's size in memory. A string or other opaque element counts as one pointer."""
    return max(tensor.nbytes if tensor.dtype.bits else 8 * tensor.size, 0)


def estimated_bytes(model: TfliteModel) -> int:
    constants = {id(t.data): tensor_bytes(t) for graph in model.graphs for t in graph.tensors if t.is_constant}
    return sum(constants.values()) + max(map(peak_bytes, model.graphs))


def peak_bytes(graph: Graph, scratch: Sequence[int] = ()) -> int:
    """The most that the graph's tensors take at once, with each node's `scratch` bytes while it runs."""
    sizes = [0 if tensor.is_constant else tensor_bytes(tensor) for tensor in graph.tensors]
    operands = [node.inputs + node.outputs for node in graph.nodes]
    last_use = {tensor: position for position, tensors in enumerate(operands) for tensor in tensors}
    always_live = {*graph.inputs, *graph.outputs, *(i for i, tensor in enumerate(graph.tensors) if tensor.is_variable)}
    live_bytes = peak = sum(sizes[tensor] for tensor in always_live)
    live: set[int] = set()
    always_live.add(ABSENT)
    for position, tensors in enumerate(operands):
        for tensor in tensors:
            if tensor not in live and tensor not in always_live:
                live.add(tensor)
                live_bytes += sizes[tensor]
        peak = max(peak, live_bytes + (scratch[position] if scratch else 0))
        for tensor in tensors:
            if tensor in live and last_use[tensor] == position:
                live.remove(tensor)
                live_bytes -= sizes[tensor]
    return max(peak, max(sizes, default=0))


def call_depth(model: TfliteModel) -> int:
    """The length of the longest chain of subgraph calls.

    It is 0 if a subgraph calls itself, since such a model is described but never run.
    """
    if len(model.graphs) == 1:
        return 0
    callees = {i: {callee for node in g.nodes for callee in node.subgraphs} for i, g in enumerate(model.graphs)}
    depths: dict[int, int] = {}
    try:
        for index in TopologicalSorter(callees).static_order():
            depths[index] = max((1 + depths[callee] for callee in callees[index]), default=0)
    except CycleError:
        return 0
    return max(depths.values())
