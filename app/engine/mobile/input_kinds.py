"""What a file shows of the values that its inputs take, so that drawn ones can suit the model."""

from collections.abc import Iterator

import numpy as np

from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Graph, Node, Signature, Tensor, TfliteModel
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.schema import RESHAPING

PIXELS = 0.0, 255.0
_KEEP_VALUES = {*RESHAPING, "CAST", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "BROADCAST_TO", "TILE"}
# No factor but a mask's is as large.
LEAST_MASK = 1e8
_MASK_TYPES = (DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL)
_LEAST_SIDE = 8
# A model that takes raw pixels starts by dividing them by their range or their spread, or by subtracting their mean.
_LEAST_PIXEL_CONSTANT, _MOST_PIXEL_CONSTANT = 50, 256


def _uses(graph: Graph, index: int) -> Iterator[tuple[Node, int]]:
    """Each node that computes with the tensor's values, and their place among its operands."""
    copies = {index}
    for node in graph.nodes:
        operands = node.present_inputs
        if node.op in _KEEP_VALUES and copies.intersection(operands[:1]):
            copies.update(node.outputs)
        elif len(operands) == 2:
            yield from ((node, place) for place, operand in enumerate(operands) if operand in copies)


def _other_constant(graph: Graph, node: Node, place: int) -> Array | None:
    """The floats of the node's other operand, if they are stored."""
    other = node.present_inputs[1 - place]
    widening = next((each for each in graph.nodes if each.op == "DEQUANTIZE" and other in each.outputs), None)
    tensor = graph.tensors[widening.inputs[0] if widening and widening.inputs else other]
    return decode(tensor) if tensor.is_constant and tensor.size and tensor.dtype.numpy.kind == "f" else None


def table_rows(graph: Graph, index: int) -> int:
    """The length of the shortest table that the tensor's values index, or 0 if they index none."""
    lengths: list[int] = []
    for node, place in _uses(graph, index):
        if node.op == "EMBEDDING_LOOKUP" and place == 0:
            lengths += graph.tensors[node.present_inputs[1]].shape[:1]
        elif node.op in ("GATHER", "GATHER_ND") and place == 1:
            lengths += graph.tensors[node.present_inputs[0]].shape[node.options.get("axis", 0) :][:1]
    return min(lengths, default=0)


def masks(graph: Graph, signature: Signature) -> list[str]:
    """The inputs that mark padding with 0 and 1: by their names, or since they are multiplied by a huge constant."""

    def hides(index: int, steps: int) -> bool:
        """Whether the tensor, or 1 less it, is multiplied so."""
        for node, place in _uses(graph, index):
            if node.op in ("MUL", "SUB", "ADD") and (constant := _other_constant(graph, node, place)) is not None:
                size = float(np.abs(constant).max())
                if (node.op == "MUL" and size >= LEAST_MASK) or (
                    size == 1 and steps and hides(node.outputs[0], steps - 1)
                ):
                    return True
        return False

    def is_mask(name: str, index: int) -> bool:
        tensor = graph.tensors[index]
        is_named = "mask" in name.lower() and len(tensor.shape) == 2 and len(signature.inputs) > 1
        return bool(tensor.shape) and tensor.dtype in _MASK_TYPES and (is_named or hides(index, 2))

    return [name for name, index in signature.inputs.items() if is_mask(name, index)]


def is_float_picture(tensor: Tensor) -> bool:
    sides = sorted(tensor.shape[1:])
    return tensor.dtype is DType.FLOAT32 and len(sides) == 3 and sides[0] in (1, 3) and sides[1] >= _LEAST_SIDE


def float_range(model: TfliteModel, signature: Signature, index: int) -> tuple[float, float] | None:
    """The least and the greatest value of a picture, where its metadata or the model's first node tells them."""
    graph = model.graphs[signature.subgraph]
    if not is_float_picture(graph.tensors[index]):
        return None
    stated = read_metadata(model).of(signature.subgraph, index)
    if stated.mean and stated.std and np.isfinite([*stated.mean, *stated.std]).all() and min(stated.std) > 0:
        mean, std = float(np.mean(stated.mean)), float(np.mean(stated.std))
        return (PIXELS[0] - mean) / std, (PIXELS[1] - mean) / std
    for node, place in _uses(graph, index):
        if node.op in ("ADD", "SUB", "MUL", "DIV") and (constant := _other_constant(graph, node, place)) is not None:
            size = float(np.abs(constant).max())
            if size and _LEAST_PIXEL_CONSTANT <= (1 / size if node.op == "MUL" else size) <= _MOST_PIXEL_CONSTANT:
                return PIXELS
    return None
