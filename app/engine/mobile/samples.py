"""The calls that a model is verified on: the user's inputs, or drawn ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from litesplit.config import Limits
from litesplit.engine.mobile.input_kinds import float_range, masks, table_rows
from litesplit.engine.tensors.samples import check_input_names, choose_signature, converted, read_samples
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.graph import Graph, Signature, Tensor, TfliteModel
from litesplit.errors import NotRunnable, TooLarge

# The ranges of floats and the highest plain integer for `further_calls`, from the mildest on.
_FURTHER_RANGES = (
    *((0, 1, 9), (-1, 1, 3), (0, 1, 99), (-3, 3, 1), (-1, 0, 9), (1, 2, 1), (0, 0.01, 3)),
    *((-16, 16, 9), (0, 255, 255), (-255, 255, 99), (0, 10_000, 9999)),
)
_WAVES = 3
_MAX_DRAWN_VALUES = 1 << 27


@dataclass(frozen=True, slots=True)
class SignatureCall:
    """One run of a signature, by the key and names of `TfliteModel.entry_points`. Arrays have the inputs' own types."""

    signature: str
    inputs: Mapping[str, Array]


def signature_of(model: TfliteModel, key: str | None) -> Signature:
    signatures = {signature.key: signature for signature in model.entry_points}
    return signatures[choose_signature(signatures, key)]


def input_tensors(model: TfliteModel, signature: Signature) -> dict[str, Tensor]:
    return {name: model.graphs[signature.subgraph].tensors[index] for name, index in signature.inputs.items()}


def output_tensor(model: TfliteModel, key: str, name: str) -> Tensor:
    signature = signature_of(model, key)
    return model.graphs[signature.subgraph].tensors[signature.outputs[name]]


def given_calls(model: TfliteModel, key: str | None, inputs: Mapping[str, Any], limits: Limits) -> list[SignatureCall]:
    """A call for each sample in the inputs, whose names, types and shapes are checked as for any run."""
    signature = signature_of(model, key)
    check_input_names(tensors := input_tensors(model, signature), inputs)
    arrays = {name: converted(name, inputs[name], tensor) for name, tensor in tensors.items()}
    samples = read_samples(arrays, {name: tensor.declared_shape for name, tensor in tensors.items()}, limits)
    return [SignatureCall(signature.key, samples.sample(position)) for position in range(samples.count)]


def fitted(model: TfliteModel, call: SignatureCall) -> SignatureCall:
    """The call with just the signature's inputs, in its types. They are narrower where int64 was given up."""
    tensors = input_tensors(model, signature_of(model, call.signature))
    inputs = {name: np.asarray(call.inputs[name], tensor.dtype.numpy) for name, tensor in tensors.items()}
    return SignatureCall(call.signature, inputs)


def drawn_calls(model: TfliteModel, signature: Signature, seed: int) -> list[SignatureCall]:
    """Random calls in the shapes that the file stores, from the most searching to the most likely to be valid.

    Floats span the range that the file shows them to have, or else [-1, 1) and then [0, 1). An index into a table first
    spans the table. Other plain integers are mostly sizes or divisors, so they are 0 or 1, then all 1, then all 0.
    In the first call a sequence with a mask ends in padding, and in the second it has none.
    """
    graph = model.graphs[signature.subgraph]
    rng = np.random.default_rng(seed)
    for name, tensor in input_tensors(model, signature).items():
        if min(tensor.shape, default=0) < 0:
            raise NotRunnable(f"Input {name!r} is stored with the shape {list(tensor.shape)}: export the model again.")
        if tensor.size > _MAX_DRAWN_VALUES:
            raise TooLarge(
                f"Input {name!r} has {tensor.size:,} values, and at most {_MAX_DRAWN_VALUES:,} are drawn at random: "
                "export the model with a smaller input."
            )

    known = {index: float_range(model, signature, index) for index in signature.inputs.values()}

    def draw(index: int, lowest_float: int, integers: tuple[int, int]) -> Array:
        tensor = graph.tensors[index]
        dtype = tensor.dtype.numpy
        if dtype.kind == "O":
            return np.full(tensor.shape, b"a", object)
        if dtype.kind not in "iub":
            low, high = known[index] or (lowest_float, 1)
            return np.asarray(rng.uniform(low, high, tensor.shape)).astype(dtype)
        if lowest_float or not table_rows(graph, index):
            integers = _integer_range(graph, index) or integers
        return np.asarray(rng.integers(*integers, tensor.shape, endpoint=True)).astype(dtype)

    drawn = [
        {name: draw(index, *ranges) for name, index in signature.inputs.items()}
        for ranges in ((-1, (0, 1)), (0, (0, 1)), (0, (1, 1)), (0, (0, 0)))
    ]
    for name in masks(graph, signature):
        padded, full = drawn[0][name], drawn[1][name]
        padded[:] = full[:] = 1
        start = padded.shape[-1] - padded.shape[-1] // 3
        padded[..., start:] = 0
        for values in drawn[0].values():
            if values.shape[:2] == padded.shape and values.dtype.kind != "O":
                values[:, start:] = 0
        # Such a mask may mark the padding with 1, and no real input is all padding.
        if padded.dtype.kind == "b" or "pad" in name.lower():
            padded[..., 1:2] = full[..., 1:2] = 0
    return [SignatureCall(signature.key, inputs) for inputs in drawn]


def further_calls(model: TfliteModel, signature: Signature, seed: int) -> Iterator[SignatureCall]:
    """Calls for a model that answers noise badly: smooth patterns, as pictures and sounds are, in other ranges."""
    graph = model.graphs[signature.subgraph]
    rng = np.random.default_rng((seed, 1))

    def draw(index: int, low: float, high: float, highest_integer: int) -> Array:
        tensor = graph.tensors[index]
        dtype = tensor.dtype.numpy
        pattern = _smooth_pattern(rng, tensor.shape)
        if dtype.kind == "O":
            return np.full(tensor.shape, str(rng.integers(highest_integer + 1)).encode(), object)
        if dtype.kind == "b":
            return np.asarray(pattern > 0.5)
        if dtype.kind not in "iu":
            return np.asarray(low + (high - low) * pattern).astype(dtype)
        low, high = _integer_range(graph, index) or (0, min(highest_integer, np.iinfo(dtype).max))
        return np.asarray(np.rint(low + (high - low) * pattern)).astype(dtype)

    for ranges in _FURTHER_RANGES:
        yield SignatureCall(signature.key, {name: draw(index, *ranges) for name, index in signature.inputs.items()})


def _smooth_pattern(rng: np.random.Generator, shape: Shape) -> Array:
    """Values from 0 to 1: a few slow waves, with a little noise."""
    axes = np.ix_(*(np.arange(length) / max(length, 1) for length in shape))
    waves = (sum((rng.uniform(-12, 12) * axis for axis in axes), rng.uniform(0, 2 * np.pi)) for _ in range(_WAVES))
    return np.asarray(0.475 * (1 + sum(map(np.sin, waves)) / _WAVES) + rng.uniform(0, 0.05, shape))


def _integer_range(graph: Graph, index: int) -> tuple[int, int] | None:
    """The range of an index into a table, of a quantised value or of a pixel. None for any other integer."""
    tensor = graph.tensors[index]
    if (dtype := tensor.dtype.numpy).kind == "b":
        return None
    if rows := table_rows(graph, index):
        return 0, min(rows - 1, np.iinfo(dtype).max)
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if tensor.quantization or dtype == np.uint8 else None
