"""Running a graph in LiteRT a few nodes at a time, so that every tensor can be seen in little memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from litesplit.engine.litert.interpreter import LITERT_ERRORS, explain, invoke, open_interpreter, resize
from litesplit.engine.litert.kernel_sets import lacks_depthwise_bias, needs_xnnpack
from litesplit.engine.mobile.float_weights import is_dynamic_range, with_float_weights
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.tflite.builder import GraphEditor, affine
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import OPAQUE, PACKED, Array, DType
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Signature, TfliteModel
from litesplit.engine.tflite.writer import write_model
from litesplit.errors import ExecutionFault

# A piece ends once its weights and results, as floats, have this many values.
_PIECE_VALUES = 2 << 20


def can_be_cut(graph: Graph) -> bool:
    """Whether the graph keeps no state, and every tensor between its nodes can leave an interpreter."""
    return not any(node.op == "CALL_ONCE" for node in graph.nodes) and not any(
        tensor.is_variable or (not tensor.is_constant and (tensor.dtype in OPAQUE or tensor.dtype in PACKED))
        for tensor in graph.tensors
    )


def _with_sliced_layers(graph: Graph) -> Graph:
    """The graph with each large dense layer on int8 weights in slices, so that no more than a piece is widened."""
    editor = GraphEditor(graph)
    editor.nodes = []
    for node in graph.nodes:
        if node.op == "FULLY_CONNECTED" and is_dynamic_range(node, graph) and (parts := _slices(editor, node)):
            editor.node("CONCATENATION", parts, node.outputs, axis=-1, origin=node.origin)
        else:
            editor.nodes.append(node)
    return editor.graph()


def _slices(editor: GraphEditor, node: Node) -> list[int]:
    """Add a layer for each slice of the node's rows of weights, and give their results. Small weights have none."""
    weights, *biases = (editor.tensors[index] for index in node.present_inputs[1:])
    if weights.size <= _PIECE_VALUES or weights.dtype is not DType.INT8 or not (scaling := weights.quantization):
        return []
    if scaling.axis or scaling.zero_point.any() or not all(bias.is_constant for bias in biases):
        return []
    rows, depth = weights.shape
    codes, scales, step = decode(weights), np.broadcast_to(scaling.scale, rows), max(_PIECE_VALUES // depth, 1)
    results = []
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        stored = [editor.constant(codes[part], DType.INT8, quantization=affine(scales[part]))]
        stored += (editor.constant(decode(bias)[part], bias.dtype) for bias in biases)
        results.append(editor.tensor((*editor.tensors[node.outputs[0]].shape[:-1], len(scales[part]))))
        editor.nodes.append(replace(node, inputs=(node.inputs[0], *stored), outputs=(results[-1],)))
    return results


def _cuts(graph: Graph) -> Iterator[int]:
    yield 0
    values = 0
    for position, node in enumerate(graph.nodes if can_be_cut(graph) else ()):
        own = sum(tensor.size for tensor in graph.operands(node))
        if values and values + own > _PIECE_VALUES:
            yield position
            values = 0
        values += own
    yield len(graph.nodes)


def run_in_pieces(
    model: TfliteModel,
    signature: Signature,
    calls: Sequence[SignatureCall],
    *,
    observe: Callable[[int, Array], None] | None = None,
    edit: Callable[[Graph], Graph] = lambda piece: piece,
) -> list[dict[str, Array]]:
    """The outputs of each call, with dynamic-range layers in floats. The nodes must be in running order.

    `observe` is shown every float32 tensor that a node writes. `edit` changes a piece before it runs, and keeps the
    order of its inputs and outputs. Raises `ExecutionFault`.
    """
    original = model.graphs[signature.subgraph]
    graph = _with_sliced_layers(original)
    floats = {index for index, tensor in enumerate(original.tensors) if tensor.dtype is DType.FLOAT32}
    last_use = {index: position for position, node in enumerate(graph.nodes) for index in node.inputs}
    last_use |= dict.fromkeys(signature.outputs.values(), len(graph.nodes))
    runs = [{index: call.inputs[name] for name, index in signature.inputs.items()} for call in calls]
    for start, stop in pairwise(_cuts(graph)):
        nodes = graph.nodes[start:stop]
        written = [index for node in nodes for index in node.outputs if index != ABSENT]
        watched = floats.intersection(written if observe else ())
        inputs = tuple(dict.fromkeys(index for node in nodes for index in node.inputs if index in runs[0]))
        outputs = tuple(index for index in written if index in watched or last_use.get(index, 0) >= stop)
        if is_last := stop == len(graph.nodes):
            outputs += tuple(index for index in signature.outputs.values() if graph.tensors[index].is_constant)
        piece = edit(replace(graph, nodes=nodes, inputs=inputs, outputs=outputs))
        for values, results in zip(runs, _run(model, piece, [[run[x] for x in inputs] for run in runs]), strict=True):
            values.update(zip(outputs, results, strict=True))
            if observe:
                for index in watched:
                    observe(index, values[index])
            for index in [] if is_last else [index for index in values if last_use.get(index, 0) < stop]:
                del values[index]
    return [{name: values[index] for name, index in signature.outputs.items()} for values in runs]


def _run(model: TfliteModel, piece: Graph, feeds: Sequence[Sequence[Array]]) -> Iterator[list[Array]]:
    small = with_float_weights(extract(model, piece)[0])
    main = small.graphs[0]
    try:
        reference, xnnpack = lacks_depthwise_bias(model, piece), needs_xnnpack(model, piece)
        interpreter = open_interpreter(write_model(small), reference, xnnpack=xnnpack)
        for arrays in feeds:
            resize(interpreter, main.inputs, arrays)
            yield invoke(interpreter, main.inputs, arrays, main.outputs)
    except LITERT_ERRORS as error:
        raise ExecutionFault(f"The inputs do not fit {explain(error, main.nodes)}.") from error
