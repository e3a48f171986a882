"""Faults that come from merging a node with its neighbours.

The accelerator merges two nodes where the tensor between them has one claimed reader, even if it is an output too.
"""

from collections.abc import Iterator
from math import prod

from litesplit.engine.partition.delegates.drift.wrong_answers.fault import RECTIFIERS, DelegatedGraph, fault
from litesplit.engine.tflite.graph import Node
from litesplit.engine.tflite.schema import Padding

_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
_SEPARATE = "Put a MUL by 1 between the two."
# A fill this low is taken to stand for minus infinity.
_LOW_FILL = -1e4


def _has_activation(node: Node) -> bool:
    return bool(node.options.get("fused_activation_function"))


def _merged_reader(graph: DelegatedGraph, node: Node) -> Node | None:
    """The one reader of a node's result. Rounding a quantised result, or an activation, is a node between the two."""
    return None if _has_activation(node) or graph.is_quantized(node.outputs[0]) else graph.only_reader(node.outputs[0])


def _merged_writer(graph: DelegatedGraph, index: int) -> Node | None:
    """The writer of a tensor that has one reader, past any RESHAPE that changes nothing."""
    writer = graph.writer(index)
    if not writer or not _merged_reader(graph, writer):
        return None
    if writer.op == "RESHAPE" and graph.shape(writer.inputs[0]) == graph.shape(index):
        return _merged_writer(graph, writer.inputs[0])
    return writer


def _merged_chain(graph: DelegatedGraph, start: Node, *ops: str) -> list[Node]:
    """The node and its merged readers one after another, if those are these operators. Otherwise none."""
    steps = [start]
    for op in ops:
        if not (step := _merged_reader(graph, steps[-1])) or step.op != op:
            return []
        steps.append(step)
    return steps


def _is_float_layer(graph: DelegatedGraph, node: Node) -> bool:
    if node.op not in _LAYERS or not graph.is_constant(node.inputs[1]) or graph.is_quantized(node.inputs[1]):
        return False
    return not _is_split_into_groups(graph, node)


def _is_split_into_groups(graph: DelegatedGraph, node: Node) -> bool:
    """Whether the accelerator runs a grouped convolution as several, between a split and a concatenation."""
    if node.op != "CONV_2D":
        return False
    channels, weights = graph.shape(node.inputs[0])[-1], graph.shape(node.inputs[1])
    filters, depth = weights[0], weights[-1]
    if channels == depth or (depth == 1 and filters == channels):
        return False
    return bool(depth % 4 or filters * depth % (4 * channels))


def _is_convolution(graph: DelegatedGraph, node: Node) -> bool:
    """Whether a layer runs as a plain convolution, which one with a single pixel does not."""
    if node.op not in ("CONV_2D", "FULLY_CONNECTED") or not _is_float_layer(graph, node):
        return False
    return prod(graph.shape(node.inputs[0])[1:-1]) > 1 or prod(graph.shape(node.inputs[1])[1:-1]) > 1


def _takes_padding(graph: DelegatedGraph, node: Node) -> bool:
    if node.op == "FULLY_CONNECTED":
        return _is_convolution(graph, node)
    return node.op in (*_POOLS, "CONV_2D", "DEPTHWISE_CONV_2D") and not _is_split_into_groups(graph, node)


def _padded_input(graph: DelegatedGraph, node: Node) -> int | None:
    """The tensor that a node pads with one value, be it by joining a constant of zeros."""
    if node.op in ("PAD", "PADV2"):
        return node.inputs[0] if len(graph.shape(node.inputs[0])) == 4 else None
    if node.op == "CONCATENATION" and len(node.inputs) == 2:
        source, zeros = sorted(node.inputs, key=graph.is_constant)
        if graph.is_constant(zeros) and not graph.values(zeros).any():
            return source
    return None


def _fill(graph: DelegatedGraph, pad: Node) -> float:
    return float(graph.values(pad.inputs[2]).flat[0]) if len(pad.inputs) > 2 and graph.is_constant(pad.inputs[2]) else 0


def _merged_pads(graph: DelegatedGraph, node: Node) -> Iterator[tuple[Node, int]]:
    """Each padding node that is merged into this one, with the tensor that it pads."""
    if node.op == "ADD" and _adds_two_tensors(graph, node):
        yield from _channel_pads(graph, node)
    index = node.inputs[0]
    while _takes_padding(graph, node) and (pad := _merged_writer(graph, index)):
        if (source := _padded_input(graph, pad)) is None:
            return
        before, after = graph.shape(source), graph.shape(index)
        if before == after or (before[0], before[-1]) != (after[0], after[-1]):
            return
        yield pad, source
        index = source


def _channel_pads(graph: DelegatedGraph, node: Node) -> Iterator[tuple[Node, int]]:
    """Each node that appends channels to an operand of this one alone, with the tensor that it pads."""
    for index in node.inputs:
        pad = _merged_writer(graph, index)
        if pad and (source := _padded_input(graph, pad)) is not None and _appends_channels(graph, pad, source):
            yield pad, source


def _appends_channels(graph: DelegatedGraph, pad: Node, source: int) -> bool:
    before, after = graph.shape(source), graph.shape(pad.outputs[0])
    if len(before) < 2 or before[:-1] != after[:-1] or before == after or before[-1] % 4:
        return False
    if pad.op == "CONCATENATION":
        return pad.inputs[0] == source
    return graph.is_constant(pad.inputs[1]) and not graph.values(pad.inputs[1])[-1, 0]


def _adds_two_tensors(graph: DelegatedGraph, node: Node) -> bool:
    left, right = node.inputs
    return left != right and all(map(graph.is_runtime, node.inputs)) and graph.shape(left) == graph.shape(right)


@fault(" ".join(_POOLS), _SEPARATE)
def pad_before_pool(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    for pad, source in _merged_pads(graph, node):
        if node.op == "AVERAGE_POOL_2D":
            yield f"{pad} is merged into it, so the padding is left out of each mean"
            continue
        fill = _fill(graph, pad)
        if fill > 0 or (fill > _LOW_FILL and source not in graph.non_negative and not _rectifies(graph, node)):
            yield f"{pad} is merged into it, so its fill of {fill:g} is left out of each maximum"


def _rectifies(graph: DelegatedGraph, node: Node) -> bool:
    """Whether negative results of the node become zero before anything else reads them."""
    reader = None if node.outputs[0] in graph.outputs else graph.only_reader(node.outputs[0])
    return node.options["fused_activation_function"] in RECTIFIERS or bool(reader and reader.op in ("RELU", "RELU6"))


@fault("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED ADD", _SEPARATE)
def pad_fill_dropped(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    for pad, _ in _merged_pads(graph, node):
        if fill := _fill(graph, pad):
            yield f"{pad} is merged into it, so its fill of {fill:g} becomes 0"


@fault("ADD", _SEPARATE)
def pad_before_broadcast(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    rank = len(graph.shape(node.outputs[0]))
    left, right = ([1] * (rank - len(shape)) + shape for shape in map(graph.shape, node.inputs))
    if left[1:] != right[1:] and all(map(graph.is_runtime, node.inputs)):
        for pad, _ in _channel_pads(graph, node):
            yield f"{pad} is merged into it, so it does not broadcast {left} against {right}"


def _lost(reader: Node) -> str:
    return f"it is merged with {reader}, so its result, which leaves the GPU, is never written"


@fault("ADD", "Let the reduction read a MUL by 1 of the result.")
def output_added_then_reduced(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    reader = _merged_reader(graph, node)
    if node.outputs[0] in graph.outputs and reader and reader.op in _REDUCTIONS and _adds_two_tensors(graph, node):
        yield _lost(reader)


def _channelwise_input(graph: DelegatedGraph, node: Node) -> int | None:
    """The tensor that an ADD or MUL combines with one constant, or with one for each channel."""
    if node.op not in ("ADD", "MUL"):
        return None
    source, constant = sorted(node.inputs, key=graph.is_constant)
    if node.op == "ADD" and source == constant:
        return source
    is_channelwise = graph.is_constant(constant) and prod(graph.shape(constant)[:-1]) == 1
    return source if is_channelwise and graph.is_runtime(source) else None


def _ends_layer(graph: DelegatedGraph, node: Node | None) -> bool:
    """Whether a node is a layer, or a scale or an offset that is folded into the layer before it."""
    while node and (source := _channelwise_input(graph, node)) is not None:
        node = _merged_writer(graph, source)
    return bool(node and _is_float_layer(graph, node))


def _starts_layer(graph: DelegatedGraph, node: Node) -> bool:
    """Whether a node is a scale or an offset that is folded into the layer after it."""
    adds = False
    current = node
    while _channelwise_input(graph, current) is not None and (reader := _merged_reader(graph, current)):
        adds |= current.op == "ADD" and len(set(current.inputs)) == 2
        if _is_float_layer(graph, reader):
            is_pointwise = prod(graph.shape(reader.inputs[1])[1:-1]) == 1
            return not adds or (
                _is_convolution(graph, reader) and (is_pointwise or reader.options["padding"] == Padding.VALID)
            )
        current = reader
    return False


def _normalization_steps(graph: DelegatedGraph, mean: Node) -> list[Node]:
    """The nodes of `(x - mean) * rsqrt(variance + epsilon)` from this mean on, but for the last, or none."""
    centred = _merged_reader(graph, mean) if _averages_channels(graph, mean) else None
    if not centred or centred.op != "SUB" or centred.inputs != (mean.inputs[0], mean.outputs[0]):
        return []
    readers = graph.readers(centred.outputs[0])
    if len(readers) != 2 or readers[0].op not in ("SQUARE", "MUL") or len(set(readers[0].inputs)) != 1:
        return []
    rest = _merged_chain(graph, readers[0], "MEAN", "ADD", "RSQRT", "MUL")
    return [mean, centred, *rest[:-1]] if rest and rest[-1] is readers[1] and _averages_channels(graph, rest[1]) else []


def _averages_channels(graph: DelegatedGraph, node: Node) -> bool:
    source = graph.shape(node.inputs[0])
    return len(source) > 1 and graph.shape(node.outputs[0]) == [*source[:-1], 1]


def _mish_steps(graph: DelegatedGraph, start: Node) -> list[Node]:
    """The nodes of `x * tanh(log(exp(x) + 1))` from this EXP on, but for the last, or none."""
    steps = _merged_chain(graph, start, "ADD", "LOG", "TANH", "MUL")
    if not steps or start.inputs[0] not in steps[-1].inputs:
        return []
    addends = [graph.values(index).ravel().tolist() for index in steps[1].inputs if graph.is_constant(index)]
    return steps[:-1] if [1] in addends else []


def _is_inside_mish(graph: DelegatedGraph, node: Node) -> bool:
    start: Node | None = node
    for op in ("TANH", "LOG", "ADD"):
        if start and start.op == op:
            start = next(filter(None, map(graph.writer, start.inputs)), None)
    return start is not None and start.op == "EXP" and node in _mish_steps(graph, start)


def _is_dropped(graph: DelegatedGraph, node: Node) -> bool:
    """Whether a node changes nothing, and is dropped by letting the node before it write its result."""
    if graph.shape(node.inputs[0]) != graph.shape(node.outputs[0]):
        return False
    if node.op in ("SLICE", "STRIDED_SLICE"):
        return node.outputs[0] in graph.outputs
    return node.op in ("CONCATENATION", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


@fault("", "Give out a MUL by 1 of the result, in place of the result itself.")
def output_merged_away(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    if node.op == "MEAN":
        lost = (step for step in _normalization_steps(graph, node) if step.outputs[0] in graph.outputs)
        for step in lost:
            yield f"it starts a fused normalisation, so the result of {step}, which leaves the GPU, is never written"
    if not node.outputs or node.outputs[0] not in graph.outputs or not (reader := _merged_reader(graph, node)):
        return
    if (
        _is_dropped(graph, reader)
        or _is_inside_mish(graph, node)
        or any(pad is node for pad, _ in _merged_pads(graph, reader))
        or (_channelwise_input(graph, reader) is not None and _ends_layer(graph, node))
        or (_starts_layer(graph, node) and not _ends_layer(graph, node))
    ):
        yield _lost(reader)
