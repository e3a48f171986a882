"""How far an answer lies from the CPU's, and whether the CPU's is a reference at all."""

import re
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from litesplit.engine.tasks.structure import Structure
from litesplit.engine.tensors.measuring import relative_error
from litesplit.engine.tensors.quantization import dequantized, is_quantized
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature, Tensor, TfliteModel

FP16_MAX = float(np.finfo(np.float16).max)
# A causal mask is half infinite, and is still an answer.
_MOST_UNBOUNDED = 0.75
_SCORE_NAME = re.compile("logit|score|prob", re.IGNORECASE)
_SCORING = ("SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "FULLY_CONNECTED")
# Logits or scores that lie nearer than this are a tie.
_TIE = 0.02
# The share of rows that must keep their top choice.
_KEPT_CHOICES = 0.9


class Doubt(StrEnum):
    """Why an answer is no reference, as the rest of a sentence about the output."""

    UNSTABLE = "is moved far by rounding alone"
    NAN = "holds NaN"
    INFINITE = "is mostly infinite"
    EMPTY = "is empty"
    CONSTANT = "hardly changes with the input"


class TopChoice(NamedTuple):
    """How the best entry of each row of scores compares with the CPU's."""

    # The share of rows in which it is the same.
    agreement: float
    # How far the chosen entry lies under the CPU's best, over that one's lead on the row's mean, in nine rows of ten.
    error: float


def distance(got: Array, wanted: Array, tensor: Tensor) -> float:
    """The relative error of real values, and for plain integers and booleans the share that differ.

    A quantised value may be one step off. GPUs promise neither NaN nor infinity, so where the CPU has NaN anything
    counts as equal, and where it has an infinity or the largest float, any huge value of that sign does.
    """
    if got.size != wanted.size:
        return np.inf
    got = got.reshape(wanted.shape)
    if is_quantized(tensor):
        got = np.where(np.abs(got.astype(np.int64) - wanted) <= 1, wanted, got)
        return relative_error(dequantized(got, tensor), dequantized(wanted, tensor))
    if wanted.dtype.kind in "iubOS":
        return int(np.count_nonzero(got != wanted)) / max(wanted.size, 1)
    if wanted.dtype.kind == "c":
        return relative_error(got, wanted)
    got, wanted = got.astype(float), wanted.astype(float)
    counts = ~(np.isnan(wanted) | (is_unbounded(wanted) & (np.where(wanted < 0, -got, got) >= FP16_MAX)))
    return relative_error(got[counts], wanted[counts])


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


def score_outputs(model: TfliteModel, signature: Signature) -> set[str]:
    """The outputs that hold logits or scores along their last axis, by their names or by the nodes that write them."""
    graph = model.graphs[signature.subgraph]
    structure = Structure(graph)

    def holds_scores(name: str, index: int) -> bool:
        writer, _ = structure.source(index)
        is_picture = writer and writer.op == "LOGISTIC" and len(graph.tensors[index].shape) == 4
        return bool(_SCORE_NAME.search(name) or (writer and writer.op in _SCORING and not is_picture))

    return {name for name, index in signature.outputs.items() if holds_scores(name, index)}


def top_choice(got: Array, wanted: Array, tensor: Tensor) -> TopChoice | None:
    """The comparison of two answers as rows of scores, or None where they offer no choice."""
    is_real = wanted.dtype.kind == "f" or is_quantized(tensor)
    if not is_real or got.size != wanted.size or not wanted.size or wanted.shape[-1:] < (2,):
        return None
    got, wanted = (dequantized(x, tensor).reshape(-1, wanted.shape[-1]) for x in (got.reshape(wanted.shape), wanted))
    counts = np.abs(wanted) < FP16_MAX
    if not (rows := counts.any(1) & ~np.isnan(wanted).any(1)).any():
        return None
    got, wanted, counts = got[rows], wanted[rows].astype(float).clip(-FP16_MAX, FP16_MAX), counts[rows]
    best, chosen = wanted.max(1), np.take_along_axis(wanted, got.argmax(1)[:, None], 1)[:, 0]
    lead = np.maximum(best - wanted.mean(1, where=counts), _TIE)
    errors = np.maximum(best - chosen - _TIE, 0) / lead
    return TopChoice(
        agreement=float(np.mean((chosen == best) & ~np.isnan(got).any(1))),
        error=float(np.quantile(errors, _KEPT_CHOICES, method="inverted_cdf")),
    )
