"""The range of each float tensor in a run on the CPU, and the same run with each tensor rounded to fp16."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from litesplit.engine.mobile.comparison import FP16_MAX, doubt_about
from litesplit.engine.mobile.ranges.pieces import run_in_pieces
from litesplit.engine.mobile.samples import SignatureCall, drawn_calls
from litesplit.engine.partition.delegates.conditions import CHANNEL_GROUP
from litesplit.engine.tasks.structure import Structure
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.extract import remapped
from litesplit.engine.tflite.graph import ABSENT, Graph, Signature, TfliteModel
from litesplit.errors import ExecutionFault

# Under this, fp16 loses bits, and some GPUs give 0.
FP16_MIN = float(np.finfo(np.float16).smallest_normal)
# Two such values overflow together.
NEAR_FP16_MAX = FP16_MAX / 2
# From here on a value stands for infinity, which fp16 holds as well.
_AS_INFINITY = 1e30
# Rounding weights that fp16 can hold changes next to nothing, so larger ones are not copied for it.
_MOST_ROUNDED_VALUES = 1 << 16
_DRAWN_CALLS = 2


class Range(NamedTuple):
    lowest: float = inf
    highest: float = -inf
    # The greatest magnitude of the values that do not stand for infinity.
    peak: float = 0.0
    # The least magnitude above 0. Weights have none.
    least: float = inf

    @property
    def extreme(self) -> float:
        return self.lowest if -self.lowest > self.highest else self.highest

    @property
    def passes_fp16(self) -> bool:
        return self.lowest < -FP16_MAX or self.highest > FP16_MAX

    @property
    def nears_fp16_max(self) -> bool:
        return self.lowest < -NEAR_FP16_MAX or self.highest > NEAR_FP16_MAX

    def including(self, values: Array, is_weight: bool = False) -> "Range":
        lowest = float(np.fmin.reduce(values, None, initial=self.lowest))
        highest = float(np.fmax.reduce(values, None, initial=self.highest))
        peak, least = max(-lowest, highest, 0), self.least
        if peak >= _AS_INFINITY or not is_weight:
            sizes = np.abs(values)
            if peak >= _AS_INFINITY:
                peak = float(sizes.max(where=sizes < _AS_INFINITY, initial=self.peak))
            if not (smallest := float(sizes.min(initial=inf))) > 0:
                smallest = float(sizes.min(where=sizes > 0, initial=inf))
            least = min(least, smallest)
        return Range(lowest=lowest, highest=highest, peak=peak, least=least)


class Ranges(dict[int, Range]):
    """By tensor. A constant's is read when it is first asked for, and that of any other type than float is empty."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        structure = Structure(graph)
        writers = (structure.source(index)[0] for index in graph.outputs)
        self.last_layers = [node for node in writers if node and node.op == "FULLY_CONNECTED"]
        # For the input of each of those, the summed magnitudes of each channel.
        self.channel_sizes: dict[int, Array] = {}
        self._scores = {node.inputs[0] for node in graph.nodes if node.op == "SOFTMAX"}
        # The scores of which a row starts with four masked values and goes on with others.
        self.starting_masked: set[int] = set()

    def __missing__(self, index: int) -> Range:
        tensor = self.graph.tensors[index]
        self[index] = Range()
        if tensor.is_constant and tensor.dtype is DType.FLOAT32:
            self[index] = Range().including(decode(tensor), is_weight=tensor.size > _MOST_ROUNDED_VALUES)
        return self[index]

    def add(self, index: int, values: Array) -> None:
        self[index] = self[index].including(values)
        if index in self._scores and self[index].lowest < -FP16_MAX and values.ndim and values.size:
            hidden = values < -FP16_MAX
            if (hidden[..., :CHANNEL_GROUP].all(-1) & ~hidden.all(-1)).any():
                self.starting_masked.add(index)
        if values.ndim and values.size and any(index == node.inputs[0] for node in self.last_layers):
            sizes = np.abs(values).reshape(-1, values.shape[-1]).sum(0)
            self.channel_sizes[index] = self.channel_sizes.get(index, 0) + sizes


class Measurement(NamedTuple):
    ranges: Ranges
    calls: Sequence[SignatureCall]
    answers: Sequence[dict[str, Array]]


def measure(model: TfliteModel, signature: Signature, calls: Sequence[SignatureCall]) -> Measurement:
    """The ranges on these calls or, with none, on the first draws that the CPU answers. Raises `ExecutionFault`."""
    if calls:
        return _measured(model, signature, calls)
    drawn = drawn_calls(model, signature, 0)
    for chosen in drawn[:_DRAWN_CALLS], *([call] for call in drawn[:-1]):
        try:
            found = _measured(model, signature, chosen)
        except ExecutionFault:
            continue
        if all(not all(map(doubt_about, outputs.values())) for outputs in found.answers):
            return found
    return _measured(model, signature, drawn[-1:])


def _measured(model: TfliteModel, signature: Signature, calls: Sequence[SignatureCall]) -> Measurement:
    ranges = Ranges(model.graphs[signature.subgraph])
    for call in calls:
        for name, index in signature.inputs.items():
            if call.inputs[name].dtype == np.float32:
                ranges.add(index, call.inputs[name])
    return Measurement(ranges, calls, run_in_pieces(model, signature, calls, observe=ranges.add))


def answers_in_fp16(
    model: TfliteModel, signature: Signature, measured: Measurement, claimed: Container[int]
) -> list[dict[str, Array]]:
    """The outputs where every operand and result of the nodes with these origins is stored in fp16."""
    edit = partial(_with_rounding, ranges=measured.ranges, claimed=claimed)
    return run_in_pieces(model, signature, measured.calls, edit=edit)


def _with_rounding(piece: Graph, ranges: Ranges, claimed: Container[int]) -> Graph:
    editor = GraphEditor(piece)
    editor.nodes = []
    rounded: dict[int, int] = {}

    def round_tensor(index: int) -> None:
        if index == ABSENT or index in rounded or (tensor := piece.tensors[index]).dtype is not DType.FLOAT32:
            return
        if not tensor.is_constant:
            rounded[index] = editor.op("CAST", editor.op("CAST", index, dtype=DType.FLOAT16), dtype=DType.FLOAT32)
        elif tensor.size <= _MOST_ROUNDED_VALUES or not FP16_MIN <= ranges[index].peak <= FP16_MAX:
            with np.errstate(over="ignore"):
                rounded[index] = editor.constant(decode(tensor).astype(np.float16))

    for node in piece.nodes:
        is_claimed = node.origin in claimed
        for index in node.inputs if is_claimed else ():
            if index != ABSENT and not piece.tensors[index].is_variable:
                round_tensor(index)
        editor.nodes.append(replace(node, inputs=remapped(node.inputs, rounded)) if is_claimed else node)
        for index in node.outputs if is_claimed else ():
            round_tensor(index)
    editor.outputs = list(remapped(piece.outputs, rounded))
    return editor.graph()
