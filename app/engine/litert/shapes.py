"""Giving every tensor the shape that it has in a run, where that follows from the inputs' shapes alone."""

from collections.abc import Mapping
from dataclasses import replace

from litesplit.engine.litert.interpreter import (
    LITERT_ERRORS,
    as_main_graph,
    explain,
    invoke,
    open_interpreter,
    prepared_shape,
    resize,
)
from litesplit.engine.litert.kernel_sets import needs_xnnpack
from litesplit.engine.partition.constants import RANDOM_OPS
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tensors.samples import fits
from litesplit.engine.tflite.dtypes import OPAQUE, Shape
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Signature, Tensor, TfliteModel
from litesplit.errors import InputMismatch

# The inputs whose values decide the shape of an operator's result.
_SHAPE_OPERANDS = {
    **dict.fromkeys(("FILL", "SPLIT", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "WHERE", "UNIQUE"), (0,)),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"), (0,)),
    **dict.fromkeys(("RESHAPE", "BROADCAST_TO", "TILE", "TRANSPOSE", "EXPAND_DIMS"), (1,)),
    **dict.fromkeys(("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "ARG_MAX", "ARG_MIN", "TOPK_V2", "ONE_HOT"), (1,)),
    **dict.fromkeys(("SEGMENT_SUM", "SPARSE_TO_DENSE", "RFFT2D", "MULTINOMIAL"), (1,)),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "DILATE"), (1,)),
    **dict.fromkeys(("SLICE", "SPLIT_V", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), (1, 2)),
    **dict.fromkeys((f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN")), (2,)),
    **dict.fromkeys(("SCATTER_ND", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), (2,)),
    "EMBEDDING_LOOKUP_SPARSE": (2,),
    "RANGE": (0, 1, 2),
    "REDUCE_WINDOW": (2, 3, 4),
    "STRIDED_SLICE": (1, 2, 3),
}


def with_input_shapes(model: TfliteModel, given: Mapping[str, Shape]) -> tuple[TfliteModel, dict[str, Shape]]:
    """The model with these inputs' shapes fixed, and a batch of 1 where only that is dynamic. Also the shapes set."""
    graphs = list(model.graphs)
    chosen = {}
    names = {name for signature in model.entry_points for name in signature.inputs}
    if unknown := given.keys() - names:
        raise InputMismatch(f"The model has no input {min(unknown)[:80]!r}: give a shape for one of {sorted(names)}.")
    for signature in model.entry_points:
        tensors = list(graphs[signature.subgraph].tensors)
        unranked = model.unranked_inputs(signature)
        for name, index in signature.inputs.items():
            declared = tensors[index].declared_shape
            only_batch_is_dynamic = declared[:1] == (-1,) and -1 not in declared[1:]
            shape = given.get(name, (1, *declared[1:]) if only_batch_is_dynamic else declared)
            if name in given and (min(shape, default=1) < 1 or not (name in unranked or fits(shape, declared))):
                raise InputMismatch(
                    f"Input {name!r} cannot have the shape {list(shape)}: the model takes {list(declared)}, "
                    "so give a length above 0 for each -1, and keep the others."
                )
            if shape != declared:
                chosen[name] = shape
                tensors[index] = _with_shape(tensors[index], shape)
        if tuple(tensors) != graphs[signature.subgraph].tensors:
            graphs[signature.subgraph] = replace(graphs[signature.subgraph], tensors=tuple(tensors))
    return model.with_graphs(graphs), chosen


def dynamic_inputs(model: TfliteModel, signature: Signature) -> list[str]:
    tensors = model.graphs[signature.subgraph].tensors
    unranked = model.unranked_inputs(signature)
    return [name for name, i in signature.inputs.items() if name in unranked or -1 in tensors[i].declared_shape]


def settled(model: TfliteModel, must_fit: bool = False) -> tuple[TfliteModel, list[set[int]]]:
    """The model with the shapes that LiteRT computes, and each subgraph's tensors whose shapes only a run tells.

    Where LiteRT fails on a drawn input no shape is known, which is an error if the inputs' shapes `must_fit`.
    """
    graphs = list(model.graphs)
    unsettled = [_unsettled(graph, open_shapes(graph)) for graph in graphs]
    for signature in model.entry_points:
        graph = graphs[signature.subgraph]
        dynamic = dynamic_inputs(model, signature)
        if dynamic:
            unsettled[signature.subgraph] |= _unsettled(graph, {signature.inputs[name] for name in dynamic})
        elif not needs_xnnpack(model, graph):
            unsettled[signature.subgraph] = _unsettled(graph, set())
            try:
                graphs[signature.subgraph] = _measured(model, signature, unsettled[signature.subgraph])
            except InputMismatch:
                if must_fit:
                    raise
                unsettled[signature.subgraph] = {tensor for node in graph.nodes for tensor in node.outputs}
    return model.with_graphs(graphs), unsettled


def shape_operands(node: Node) -> list[int]:
    """The inputs whose values decide the shape of the node's result."""
    positions = _SHAPE_OPERANDS.get(node.op, ())
    return [node.inputs[i] for i in positions if i < len(node.inputs) and node.inputs[i] != ABSENT]


def open_shapes(graph: Graph) -> set[int]:
    """The tensors whose shapes the file may leave open. Old converters store none for results, as for a scalar."""
    found = {index for index, tensor in enumerate(graph.tensors) if -1 in tensor.declared_shape}
    for node in graph.nodes:
        if any(graph.tensors[index].shape for index in node.present_inputs) and not node.subgraphs:
            found.update(index for index in node.outputs if index != ABSENT and not graph.tensors[index].shape)
    return found


def _unsettled(graph: Graph, start: set[int]) -> set[int]:
    """The tensors whose shapes depend on those of `start`, or on the values of a run."""
    unsettled = set(start)
    computed = {*graph.inputs, *(i for i, t in enumerate(graph.tensors) if t.is_variable)}
    for node in graph.nodes:
        has_state = node.op in ("WHILE", "IF", "READ_VARIABLE", "VAR_HANDLE", "HASHTABLE")
        declares_dynamic = any(-1 in graph.tensors[x].declared_shape for x in node.outputs)
        if (
            not unsettled.isdisjoint(node.inputs)
            or not computed.isdisjoint(shape_operands(node))
            or (has_state and declares_dynamic)
            or any(graph.tensors[x].dtype in OPAQUE for x in node.outputs if not has_state)
        ):
            unsettled.update(node.outputs)
        is_static = node.op in ("SHAPE", "RANK") and unsettled.isdisjoint(node.inputs)
        if has_state or node.op in RANDOM_OPS or not (is_static or computed.isdisjoint(node.inputs)):
            computed.update(node.outputs)
    return unsettled - {ABSENT}


def _measured(model: TfliteModel, signature: Signature, unsettled: set[int]) -> Graph:
    graph = model.graphs[signature.subgraph]
    content, place = as_main_graph(model, signature.subgraph, graph)
    sample = random_sample(model, signature)
    inputs = [place[index] for index in signature.inputs.values()]
    # Preparing stops at the first shape that is computed, and at control flow.
    needs_run = any(
        node.subgraphs
        or node.op == "READ_VARIABLE"
        or not all(graph.tensors[x].is_constant for x in shape_operands(node))
        for node in graph.nodes
    )
    try:
        interpreter = open_interpreter(content, xnnpack=False)
        resize(interpreter, inputs, list(sample.values()))
        if needs_run:
            invoke(interpreter, inputs, list(sample.values()), ())
    except LITERT_ERRORS as error:
        shapes = {name: list(x.shape) for name, x in sample.items()}
        raise InputMismatch(f"The shapes {shapes} do not fit {explain(error, graph.nodes)}.") from error
    tensors = list(graph.tensors)
    for index in {tensor for node in graph.nodes for tensor in node.outputs} - unsettled - {ABSENT}:
        tensors[index] = _with_shape(tensors[index], prepared_shape(interpreter, 0, place[index]))
    return graph if tuple(tensors) == graph.tensors else replace(graph, tensors=tuple(tensors))


def _with_shape(tensor: Tensor, shape: Shape) -> Tensor:
    is_same = tensor.declared_shape == shape
    return tensor if is_same else replace(tensor, shape=shape, shape_signature=None, has_rank=True)
