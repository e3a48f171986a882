"""Running a model on the accelerator and the CPU: whether their answers agree, and whether the CPU's is a reference."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from litesplit.engine.mobile.verify.accelerator.jobs import AcceleratorRun, Hardware, Output, SignatureCall
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.mobile.verify.samples import input_tensors, signature_of
from litesplit.engine.options import Precision
from litesplit.engine.tensors.measuring import relative_error
from litesplit.engine.tensors.quantization import dequantized, is_quantized
from litesplit.engine.tensors.tolerances import QUANTIZED_TOLERANCE, TOLERANCES
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Signature, Tensor, TfliteModel
from litesplit.engine.tflite.writer import model_bytes

# How many times the CPU's own spread is put down to rounding.
_SPREADS = 3
# A near tie flips on only some of the runs with moved inputs.
_MOVED_RUNS = 3
# The most that a tolerance grows to, in float32 and where values are rounded to fewer bits.
_WIDEST_EXACT, _WIDEST_ROUNDED = 0.05, 0.25
_FP16_MAX = float(np.finfo(np.float16).max)
_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL")
# A causal mask is half infinite, and is still an answer.
_MOST_UNBOUNDED = 0.75
# A call's position, and an output's name.
_Key = tuple[int, str]


class OutOfTime(Exception):
    """The deadline has passed."""


class Doubt(StrEnum):
    """Why an answer is no reference, as the rest of a sentence about the output."""

    UNSTABLE = "is moved far by rounding alone"
    NAN = "holds NaN"
    INFINITE = "is mostly infinite"
    EMPTY = "is empty"
    CONSTANT = "hardly changes with the input"


@dataclass(frozen=True, slots=True)
class OutputError:
    """How far one output of one call lies from the CPU's."""

    call: int
    output: Output
    error: float
    tolerance: float
    # The CPU's answer that it was held against. None where other tensors were compared in its place.
    reference: Array | None = None
    # Why that answer is no reference, if it is none.
    doubt: Doubt | None = None

    @property
    def name(self) -> str:
        return self.output[1]

    @property
    def is_wrong(self) -> bool:
        return self.error > self.tolerance and not self.doubt


@dataclass(frozen=True, slots=True)
class Trial:
    """The conditions that all runs of one verification share."""

    accelerator: Accelerator
    fp16: bool
    # On the monotonic clock.
    deadline: float
    # Whether the model rounds to integers, which the accelerator imitates in floats.
    is_quantized: bool
    # The user's, which is never widened.
    fixed_tolerance: float | None = None

    @property
    def tolerance(self) -> float:
        if self.fixed_tolerance is not None:
            return self.fixed_tolerance
        floats = TOLERANCES[Precision.FP16].litert if self.fp16 else TOLERANCES[Precision.EXACT].reference
        return max(floats, QUANTIZED_TOLERANCE) if self.is_quantized else floats

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def run(self, model: TfliteModel, calls: Sequence[SignatureCall], hardware: Hardware) -> AcceleratorRun:
        content = model_bytes(model)
        return self.accelerator.run(content, calls, hardware, fp16=self.fp16, seconds=self.seconds_left())

    def run_in_time(self, model: TfliteModel, calls: Sequence[SignatureCall], hardware: Hardware) -> AcceleratorRun:
        outcome = self.run(model, calls, hardware)
        if outcome.timed_out:
            raise OutOfTime
        return outcome

    def judge(self, model: TfliteModel, got: AcceleratorRun, wanted: AcceleratorRun) -> list[OutputError]:
        """Every output's error. Before one is called wrong, the CPU shows how far rounding alone moves it.

        An output that it moves past the widest tolerance is in doubt, unless another of its answers is a reference.
        """
        calls = got.calls
        errors = self._against(model, got, wanted)
        if self.fixed_tolerance is not None:
            return list(errors.values())
        if self.is_quantized and _unsettled(errors) and (widened := with_float_weights(model)) is not model:
            in_floats = self.run_in_time(widened, calls, Hardware.CPU)
            if not in_floats.problem:
                return self.judge(widened, got, in_floats)
        for seed in range(_MOVED_RUNS):
            if keys := {key for key in _unsettled(errors) if not errors[key].doubt}:
                again = self.run_in_time(model, [self._moved(model, call, seed) for call in calls], Hardware.CPU)
                spreads = self._against(model, again, wanted)
                errors |= {key: self._widened(errors[key], spreads[key]) for key in keys & spreads.keys()}
        keys = _unsettled(errors)
        # The reference kernels are slow, and in floats lie too near XNNPACK to explain a large error.
        if any(self.is_quantized or errors[key].error <= _WIDEST_ROUNDED for key in keys):
            again = self.run_in_time(model, calls, Hardware.CPU_REFERENCE)
            spreads = self._against(model, again, wanted)
            direct = self._against(model, got, again)
            for key in keys & spreads.keys():
                errors[key] = self._widened(errors[key], spreads[key]) if direct[key].is_wrong else direct[key]
        return list(errors.values())

    def _against(self, model: TfliteModel, got: AcceleratorRun, wanted: AcceleratorRun) -> dict[_Key, OutputError]:
        errors = {}
        for position, (call, ours, theirs) in enumerate(zip(got.calls, got.outputs, wanted.outputs, strict=False)):
            signature = signature_of(model, call.signature)
            for name, index in signature.outputs.items():
                output = signature.key, name
                error = distance(ours[name], theirs[name], model.graphs[signature.subgraph].tensors[index])
                errors[position, name] = OutputError(
                    call=position, output=output, error=error, tolerance=self.tolerance, reference=theirs[name]
                )
        return errors

    def _widened(self, each: OutputError, spread: OutputError) -> OutputError:
        """The error, with the tolerance that this spread of the CPU's own answers explains."""
        if (explained := _SPREADS * spread.error) == np.inf:
            return each
        widest = _WIDEST_ROUNDED if self.fp16 or self.is_quantized else _WIDEST_EXACT
        tolerance = min(max(each.tolerance, explained), widest)
        is_unstable = explained > widest and each.error <= explained
        return replace(each, tolerance=tolerance, doubt=Doubt.UNSTABLE if is_unstable else each.doubt)

    def _moved(self, model: TfliteModel, call: SignatureCall, seed: int) -> SignatureCall:
        rng = np.random.default_rng(seed)
        tensors = input_tensors(model, signature_of(model, call.signature))
        step = np.finfo(np.float16 if self.fp16 else np.float32).eps

        def moved(values: Array, tensor: Tensor) -> Array:
            signs = rng.integers(-1, 1, values.shape, endpoint=True)
            if is_quantized(tensor):
                limits = np.iinfo(values.dtype)
                return np.asarray(np.clip(values + signs, limits.min, limits.max), values.dtype)
            return np.asarray(values * (1 + float(step) * signs), values.dtype) if values.dtype.kind == "f" else values

        return SignatureCall(
            call.signature, {name: moved(values, tensors[name]) for name, values in call.inputs.items()}
        )


def _unsettled(errors: Mapping[_Key, OutputError]) -> set[_Key]:
    """The outputs that another run of the CPU could still clear."""
    return {key for key, each in errors.items() if each.doubt or each.tolerance < each.error < np.inf}


def rounds_to_integers(model: TfliteModel) -> bool:
    """Whether a node other than DEQUANTIZE has a quantised operand. Weights that are only stored so round nothing."""
    return any(
        is_quantized(tensor) or tensor.blocks
        for graph in model.graphs
        for node in graph.nodes
        if node.op not in ("DEQUANTIZE", "EMBEDDING_LOOKUP")
        for tensor in graph.operands(node)
    )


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
    counts = ~(np.isnan(wanted) | (is_unbounded(wanted) & (np.where(wanted < 0, -got, got) >= _FP16_MAX)))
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
