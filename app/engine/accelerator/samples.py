"""The calls that a model is verified on: the user's inputs, or drawn ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from litesplit.config import Limits
from litesplit.engine.accelerator.jobs import Call
from litesplit.engine.dtypes import Array
from litesplit.engine.graph import Graph, Model, Signature, Tensor
from litesplit.engine.samples import converted, read_samples
from litesplit.engine.signatures import check_input_names, choose_signature

_KEEP_VALUES = {"CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE"}


def signature_of(model: Model, key: str | None) -> Signature:
    signatures = {signature.key: signature for signature in model.entry_points}
    return signatures[choose_signature(signatures, key)]


def input_tensors(model: Model, signature: Signature) -> dict[str, Tensor]:
    return {name: model.graphs[signature.subgraph].tensors[index] for name, index in signature.inputs.items()}


def given_calls(model: Model, key: str | None, inputs: Mapping[str, Any], limits: Limits) -> list[Call]:
    """A call for each sample in the inputs, whose names, types and shapes are checked as for any run."""
    signature = signature_of(model, key)
    check_input_names(tensors := input_tensors(model, signature), inputs)
    arrays = {name: converted(name, inputs[name], tensor) for name, tensor in tensors.items()}
    samples = read_samples(arrays, {name: tensor.declared_shape for name, tensor in tensors.items()}, limits)
    return [Call(signature.key, samples.sample(position)) for position in range(samples.count)]


def drawn_calls(model: Model, signature: Signature, seed: int) -> list[Call]:
    """Random calls in the shapes that the file stores, from the most searching to the most likely to be valid.

    Floats lie in [-1, 1) and then in [0, 1). An index into a table first spans the table. Other plain integers are
    mostly masks, sizes or divisors, so they are 0 or 1, then all 1, then all 0.
    """
    graph, rng = model.graphs[signature.subgraph], np.random.default_rng(seed)

    def draw(index: int, lowest_float: int, integers: tuple[int, int]) -> Array:
        tensor = graph.tensors[index]
        dtype, rows = tensor.dtype.numpy, _table_rows(graph, index)
        if dtype.kind == "O":
            return np.full(tensor.shape, b"a", object)
        if dtype.kind not in "iub":
            return np.asarray(rng.uniform(lowest_float, 1, tensor.shape)).astype(dtype)
        if dtype.kind != "b" and rows and lowest_float:
            integers = 0, min(rows - 1, np.iinfo(dtype).max)
        elif dtype.kind != "b" and not rows and (tensor.quantization or dtype == np.uint8):
            integers = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.asarray(rng.integers(*integers, tensor.shape, endpoint=True)).astype(dtype)

    return [
        Call(signature.key, {name: draw(index, *ranges) for name, index in signature.inputs.items()})
        for ranges in ((-1, (0, 1)), (0, (0, 1)), (0, (1, 1)), (0, (0, 0)))
    ]


def _table_rows(graph: Graph, index: int) -> int:
    """The length of the shortest table that the tensor's values index, or 0 if they index none."""
    copies = {index}
    lengths: list[int] = []
    for node in graph.nodes:
        operands = node.present_inputs
        if node.op in _KEEP_VALUES and copies.intersection(operands[:1]):
            copies.update(node.outputs)
        elif node.op == "EMBEDDING_LOOKUP" and len(operands) == 2 and operands[0] in copies:
            lengths += graph.tensors[operands[1]].shape[:1]
        elif node.op in ("GATHER", "GATHER_ND") and len(operands) == 2 and operands[1] in copies:
            lengths += graph.tensors[operands[0]].shape[node.options.get("axis", 0) :][:1]
    return min(lengths, default=0)
