"""Rewrites of a model's ends: int32 for int64, a tensor of its own for each output, and a tail in a second file."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import cycle

from litesplit.engine.mobile.fix.editing.pruning import without_dead_nodes
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.cost import model_cost
from litesplit.engine.partition.plan import Target
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.tflite.builder import GraphEditor, make_node
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.extract import extract, remapped, remapped_signature
from litesplit.engine.tflite.graph import ABSENT, NO_ORIGIN, Graph, NodeIndex, Signature, TfliteModel
from litesplit.engine.tflite.schema import TENSOR_TYPES

_MULTIPLIED = (DType.FLOAT32, DType.INT32)


def with_copied_outputs(model: TfliteModel, target: Target) -> TfliteModel:
    """The model with a MUL by 1 for each output that the target gets wrong, or the same object if there is none."""
    for subgraph in model.entry_subgraphs:
        editor = GraphEditor(model.graphs[subgraph])
        copies = defaultdict(list)
        wrong = {each.tensor for each in target.wrong_outputs(editor.original)}
        for position, index in enumerate(editor.original.outputs):
            if index in wrong and (tensor := editor.tensors[index]).dtype in _MULTIPLIED and not tensor.is_constant:
                # Without a signature, LiteRT needs a different name for each output.
                name = tensor.name if model.signatures else list(model.entry_points[0].outputs)[position]
                editor.outputs[position] = editor.op("MUL", index, editor.constant(1, tensor.dtype), name=name)
                copies[index].append(editor.outputs[position])
        if copies:
            model = _with_entry(model, subgraph, editor.graph(), partial(_naming, copies=copies))
    return model


def _naming(signature: Signature, copies: dict[int, list[int]]) -> Signature:
    """The signature, whose names for one tensor go to its copies in turn."""
    turns = {index: cycle(each) for index, each in copies.items()}
    return replace(signature, outputs={n: next(turns[x]) if x in turns else x for n, x in signature.outputs.items()})


def int64_ends(model: TfliteModel) -> list[str]:
    """The names of the inputs and outputs that are int64."""
    return [
        name
        for each in model.entry_points
        for name, index in (*each.inputs.items(), *each.outputs.items())
        if model.graphs[each.subgraph].tensors[index].dtype is DType.INT64
    ]


def with_int32_ends(model: TfliteModel) -> TfliteModel:
    """The model with int32 for each int64 input and output, and a CAST between that and the nodes."""
    for subgraph in model.entry_subgraphs:
        editor = GraphEditor(model.graphs[subgraph])
        narrow = {}
        for end in dict.fromkeys((*editor.inputs, *editor.outputs)):
            if (tensor := editor.tensors[end]).dtype is DType.INT64:
                narrow[end] = editor.add(replace(tensor, dtype=DType.INT32))
                editor.tensors[end] = replace(tensor, name="")
                is_input = end in editor.inputs
                source, result = (narrow[end], end) if is_input else (end, narrow[end])
                types = (TENSOR_TYPES.index(editor.tensors[x].dtype) for x in (source, result))
                cast = make_node("CAST", [source], [result], in_data_type=next(types), out_data_type=next(types))
                editor.nodes.insert(0 if is_input else len(editor.nodes), cast)
        editor.inputs, editor.outputs = (list(remapped(side, narrow)) for side in (editor.inputs, editor.outputs))
        model = _with_entry(model, subgraph, editor.graph(), partial(remapped_signature, places=narrow))
    return model


def _with_entry(model: TfliteModel, index: int, graph: Graph, edit: Callable[[Signature], Signature]) -> TfliteModel:
    """The model with `graph` as that subgraph, and with that subgraph's signatures passed through `edit`."""
    signatures = tuple(edit(each) if each.subgraph == index else each for each in model.signatures)
    return replace(model, graphs=(*model.graphs[:index], graph, *model.graphs[index + 1 :]), signatures=signatures)


def cut_tail(model: TfliteModel, obstacles: Collection[NodeIndex]) -> tuple[TfliteModel, TfliteModel, list[int]] | None:
    """The model without its tail, the tail, and the origins of its nodes. None if it has none.

    The tail is those obstacles in the only signature's graph that lead to no convolution or matrix
    product, with all that follows them. Its inputs are the first file's outputs and inputs, under the same names.
    """
    if len(model.entry_points) > 1 or (signature := model.entry_points[0]).subgraph:
        return None
    graph = model.graphs[0]
    in_tail = _tail(graph, obstacles, [bool(macs) for macs in model_cost(model, DelegateCheck())[0].macs])
    constant = constant_nodes(graph)
    if not in_tail or not set(range(len(graph.nodes))) - in_tail - constant:
        return None
    outputs = [*signature.outputs.values()]
    nodes = tuple(node for position, node in enumerate(graph.nodes) if position in in_tail | constant)
    tail = without_dead_nodes(replace(graph, nodes=nodes), outputs)
    written = {ABSENT, *(x for node in tail.nodes for x in node.outputs)}
    read = [*(x for node in tail.nodes for x in node.inputs), *outputs]
    crossing = list(dict.fromkeys(x for x in read if x not in written and not graph.tensors[x].is_constant))
    known = {index: name for name, index in (*signature.outputs.items(), *signature.inputs.items())}
    names = {x: known.get(x, f"to_tail_{position}") for position, x in enumerate(crossing)}
    tensors = tuple(
        replace(t, name=names[i]) if i in names and i not in known else t for i, t in enumerate(graph.tensors)
    )
    given = {name: x for x, name in names.items() if x not in graph.inputs}
    if not given:
        return None
    rest = tuple(node for position, node in enumerate(graph.nodes) if position not in in_tail)
    head = replace(graph, tensors=tensors, nodes=rest, outputs=tuple(given.values()))
    second, place = extract(model, replace(tail, tensors=tensors, inputs=tuple(crossing), outputs=tuple(outputs)))
    ends = {name: place[x] for x, name in names.items()}, {name: place[x] for name, x in signature.outputs.items()}
    first = replace(
        model,
        graphs=(without_dead_nodes(head, head.outputs), *model.graphs[1:]),
        signatures=tuple(replace(each, outputs=given) for each in model.signatures),
    )
    origins = sorted({graph.nodes[position].origin for position in in_tail} - {NO_ORIGIN})
    return first, replace(second, signatures=(Signature(signature.key, 0, *ends),)), origins


def _tail(graph: Graph, obstacles: Collection[NodeIndex], is_heavy: list[bool]) -> set[int]:
    feeds_heavy: set[int] = set()
    leads_to_heavy = set()
    for position, node in reversed(list(enumerate(graph.nodes))):
        if is_heavy[position] or not node.outputs or not feeds_heavy.isdisjoint(node.outputs):
            leads_to_heavy.add(position)
            feeds_heavy.update(node.present_inputs)
    found = set()
    written = set[int]()
    for position, node in enumerate(graph.nodes):
        if ((0, position) in obstacles and position not in leads_to_heavy) or not written.isdisjoint(
            node.present_inputs
        ):
            found.add(position)
            written.update(node.outputs)
    return found
