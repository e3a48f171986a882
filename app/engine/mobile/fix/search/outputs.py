"""Giving each output a tensor of its own, where a target leaves a shared one unwritten."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle

from litesplit.engine.partition.plan import Target
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Signature, TfliteModel

_MULTIPLIED = (DType.FLOAT32, DType.INT32)


def with_copied_outputs(model: TfliteModel, target: Target) -> TfliteModel | None:
    """The model with a MUL by 1 for each output that the target gets wrong, or None if there is none to copy."""
    result = model
    for subgraph in sorted({each.subgraph for each in model.entry_points}):
        editor, copies = GraphEditor(model.graphs[subgraph]), defaultdict[int, list[int]](list)
        wrong = {each.tensor for each in target.wrong_outputs(editor.original)}
        for position, index in enumerate(editor.original.outputs):
            if index in wrong and (tensor := editor.tensors[index]).dtype in _MULTIPLIED and not tensor.is_constant:
                # Without a signature, LiteRT needs a different name for each output.
                name = tensor.name if model.signatures else list(model.entry_points[0].outputs)[position]
                editor.outputs[position] = editor.op("MUL", index, editor.constant(1, tensor.dtype), name=name)
                copies[index].append(editor.outputs[position])
        if copies:
            graphs = (*result.graphs[:subgraph], editor.graph(), *result.graphs[subgraph + 1 :])
            signatures = (_naming(each, copies) if each.subgraph == subgraph else each for each in result.signatures)
            result = replace(result, graphs=graphs, signatures=tuple(signatures))
    return None if result is model else result


def _naming(signature: Signature, copies: dict[int, list[int]]) -> Signature:
    """The signature, whose names for one tensor go to its copies in turn."""
    turns = {index: cycle(each) for index, each in copies.items()}
    return replace(signature, outputs={n: next(turns[x]) if x in turns else x for n, x in signature.outputs.items()})
