"""Changes to a model's inputs and outputs: int32 in place of int64, and a tensor of its own for each output."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle

from litesplit.engine.partition.plan import Target
from litesplit.engine.tflite.builder import GraphEditor, make_node
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.extract import remapped, remapped_signature
from litesplit.engine.tflite.graph import Graph, Signature, TfliteModel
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
