"""Whether an answer of the CPU can show another answer to be right."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from litesplit.engine.tensors.quantization import dequantized, is_quantized
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Signature, Tensor, TfliteModel

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL")
# A causal mask is half infinite, and is still an answer.
_MOST_UNBOUNDED = 0.75


class Doubt(StrEnum):
    """Why an answer is no reference, as the rest of a sentence about the output."""

    UNSTABLE = "is moved far by rounding alone"
    NAN = "holds NaN"
    INFINITE = "is mostly infinite"
    EMPTY = "is empty"
    CONSTANT = "hardly changes with the input"


def is_unbounded(values: Array) -> Array:
    """Where floats are infinite, or so large that they stand for infinity."""
    return np.abs(values) >= np.finfo(np.float32).max


def doubt_about(answer: Array) -> Doubt | None:
    """What makes this answer no reference, as far as it shows by itself."""
    if not answer.size:
        return Doubt.EMPTY
    if answer.dtype.kind in "iubOS":
        return None
    if np.isnan(answer).any():
        return Doubt.NAN
    return Doubt.INFINITE if is_unbounded(np.abs(answer).astype(float)).mean() > _MOST_UNBOUNDED else None


def gap(one: Array, other: Array, tensor: Tensor) -> float:
    """How far two answers lie apart: the norm of the difference of finite values, or how many labels differ."""
    if one.size != other.size:
        return np.inf
    one, other = one.ravel(), other.ravel()
    if one.dtype.kind in "iubOS" and not is_quantized(tensor):
        return int(np.count_nonzero(one != other))
    one, other = (x.astype(complex if x.dtype.kind == "c" else float) for x in (one, other))
    finite = (np.abs(one) < np.finfo(np.float32).max) & (np.abs(other) < np.finfo(np.float32).max)
    return float(np.linalg.norm(one[finite] - other[finite]))


def fixed_outputs(model: TfliteModel, signature: Signature) -> set[str]:
    """The outputs that follow from constants and shapes alone, so that no input could change them."""
    graph = model.graphs[signature.subgraph]
    varying = {*graph.inputs, *(index for index, tensor in enumerate(graph.tensors) if tensor.is_variable)}
    for node in graph.nodes:
        if node.op == "VAR_HANDLE" or (node.op not in ("SHAPE", "RANK") and not varying.isdisjoint(node.inputs)):
            varying.update(node.outputs)
    return {name for name, index in signature.outputs.items() if index not in varying}


def with_float_weights(model: TfliteModel) -> TfliteModel:
    """The model with the weights of its dynamic-range layers widened, or the same object if it has no such layer.

    That is what the accelerator computes, while the CPU rounds the input of each such layer to 8 bits.
    """
    return model.with_graphs(map(_with_float_weights, model.graphs))


def _with_float_weights(graph: Graph) -> Graph:
    editor = GraphEditor(graph)
    widened: dict[int, int] = {}
    for position, node in enumerate(graph.nodes):
        if node.op not in _LAYERS or len(node.inputs) < 2 or not node.outputs or ABSENT in node.inputs[:2]:
            continue
        stored, result = graph.tensors[index := node.inputs[1]], graph.tensors[node.outputs[0]]
        if result.dtype is not DType.FLOAT32 or not (stored.is_constant and is_quantized(stored)):
            continue
        if index not in widened:
            widened[index] = editor.constant(dequantized(decode(stored), stored), name=stored.name)
        editor.nodes[position] = replace(node, inputs=(node.inputs[0], widened[index], *node.inputs[2:]))
    return editor.graph() if widened else graph
