"""Running one model on the accelerator and on the CPU, and judging whether the answers agree."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from litesplit.engine.accelerator.jobs import Call, Hardware, Outcome
from litesplit.engine.accelerator.process import Accelerator
from litesplit.engine.accelerator.samples import input_tensors, signature_of
from litesplit.engine.dtypes import Array
from litesplit.engine.graph import Model, Tensor
from litesplit.engine.measuring import relative_error
from litesplit.engine.precision import Precision
from litesplit.engine.tasks.values import dequantized, is_quantized
from litesplit.engine.tflite.writer import write_model
from litesplit.engine.tolerances import QUANTIZED_TOLERANCE, TOLERANCES

# How many times the CPU's own spread is put down to rounding.
_SPREADS = 3
# An output that needs a wider tolerance than this shows too little by agreeing.
UNSTABLE = 0.25
_FP16_MAX = float(np.finfo(np.float16).max)


class OutOfTime(Exception):
    """The deadline has passed."""


@dataclass(frozen=True, slots=True)
class OutputError:
    """How far one output of one call lies from the CPU's."""

    call: int
    name: str
    error: float
    tolerance: float

    @property
    def is_wrong(self) -> bool:
        return self.error > self.tolerance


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

    def run(self, model: Model, calls: Sequence[Call], hardware: Hardware) -> Outcome:
        content = model.source or write_model(model)
        return self.accelerator.run(content, calls, hardware, fp16=self.fp16, seconds=self.seconds_left())

    def run_in_time(self, model: Model, calls: Sequence[Call], hardware: Hardware) -> Outcome:
        outcome = self.run(model, calls, hardware)
        if outcome.timed_out:
            raise OutOfTime
        return outcome

    def judge(self, model: Model, calls: Sequence[Call], got: Outcome, wanted: Outcome) -> list[OutputError]:
        """Every output's error. Before one is called wrong, the CPU shows how far rounding alone moves it.

        It runs again for that on inputs moved by one rounding step, and then on LiteRT's reference kernels.
        """
        errors = _errors(model, calls, got, wanted)
        tolerances = dict.fromkeys(errors, self.tolerance)
        for hardware in (Hardware.CPU, Hardware.CPU_REFERENCE) if self.fixed_tolerance is None else ():
            excess = [error for key, error in errors.items() if tolerances[key] < error < np.inf]
            # The reference kernels are slow, and in floats lie too near XNNPACK to explain a large error.
            if not excess or (hardware is Hardware.CPU_REFERENCE and not self.is_quantized and min(excess) > UNSTABLE):
                break
            inputs = [self._moved(model, call) for call in calls] if hardware is Hardware.CPU else calls
            for key, spread in _errors(model, calls, self.run_in_time(model, inputs, hardware), wanted).items():
                if key in errors and errors[key] > tolerances[key] and spread < np.inf:
                    tolerances[key] = max(tolerances[key], _SPREADS * spread)
        return [OutputError(*key, error, tolerances[key]) for key, error in errors.items()]

    def _moved(self, model: Model, call: Call) -> Call:
        rng, tensors = np.random.default_rng(0), input_tensors(model, signature_of(model, call.signature))
        step = np.finfo(np.float16 if self.fp16 else np.float32).eps

        def moved(values: Array, tensor: Tensor) -> Array:
            signs = rng.integers(-1, 1, values.shape, endpoint=True)
            if is_quantized(tensor):
                limits = np.iinfo(values.dtype)
                return np.asarray(np.clip(values + signs, limits.min, limits.max), values.dtype)
            return np.asarray(values * (1 + float(step) * signs), values.dtype) if values.dtype.kind == "f" else values

        return Call(call.signature, {name: moved(values, tensors[name]) for name, values in call.inputs.items()})


def rounds_to_integers(model: Model) -> bool:
    """Whether a node other than DEQUANTIZE has a quantised operand. Weights that are only stored so round nothing."""
    return any(
        is_quantized(tensor) or tensor.blocks
        for graph in model.graphs
        for node in graph.nodes
        if node.op not in ("DEQUANTIZE", "EMBEDDING_LOOKUP")
        for tensor in graph.operands(node)
    )


def _errors(model: Model, calls: Sequence[Call], got: Outcome, wanted: Outcome) -> Mapping[tuple[int, str], float]:
    errors = {}
    for position, (call, ours, theirs) in enumerate(zip(calls, got.outputs, wanted.outputs, strict=False)):
        signature = signature_of(model, call.signature)
        for name, index in signature.outputs.items():
            tensor = model.graphs[signature.subgraph].tensors[index]
            errors[position, name] = distance(ours[name], theirs[name], tensor)
    return errors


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
    unbounded = np.abs(wanted) >= np.finfo(np.float32).max
    counts = ~(np.isnan(wanted) | (unbounded & (np.where(wanted < 0, -got, got) >= _FP16_MAX)))
    return relative_error(got[counts], wanted[counts])
