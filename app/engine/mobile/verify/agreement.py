"""Running a model on the accelerator and the CPU: whether their answers agree."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from litesplit.engine.mobile.comparison import Doubt, TopChoice, distance, score_outputs, top_choice
from litesplit.engine.mobile.float_weights import with_float_weights
from litesplit.engine.mobile.samples import SignatureCall, input_tensors, signature_of
from litesplit.engine.mobile.verify.accelerator.jobs import AcceleratorRun, Hardware, Output
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.options import Precision
from litesplit.engine.tensors.quantization import is_quantized
from litesplit.engine.tensors.tolerances import QUANTIZED_TOLERANCE, TOLERANCES
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Node, Tensor, TfliteModel
from litesplit.engine.tflite.writer import model_bytes

# How many times the CPU's own spread is put down to rounding.
_SPREADS = 3
# A near tie flips on only some of the runs with moved inputs.
_MOVED_RUNS = 3
# The most that a tolerance grows to, in float32 and where values are rounded to fewer bits.
_WIDEST_EXACT, _WIDEST_ROUNDED = 0.05, 0.25
# A call's position, and an output's name.
_Key = tuple[int, str]


class OutOfTime(Exception):
    """The deadline has passed."""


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
    # For logits and scores.
    top: TopChoice | None = None

    @property
    def name(self) -> str:
        return self.output[1]

    @property
    def size(self) -> float:
        """What the tolerance bounds. The relative error alone is lax on logits, which share a large offset."""
        return max(self.error, self.top.error if self.top else 0)

    @property
    def is_wrong(self) -> bool:
        return self.size > self.tolerance and not self.doubt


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
    # False for a probe, whose outputs are a model's inner tensors.
    compares_choices: bool = True
    # The dynamic-range layers that the accelerator leaves to the CPU, which round their inputs on both sides.
    cpu_layers: frozenset[Node] = frozenset()

    @property
    def tolerance(self) -> float:
        if self.fixed_tolerance is not None:
            return self.fixed_tolerance
        floats = TOLERANCES[Precision.FP16].litert if self.fp16 else TOLERANCES[Precision.EXACT].reference
        return max(floats, QUANTIZED_TOLERANCE) if self.is_quantized else floats

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def run(self, model: TfliteModel, calls: Sequence[SignatureCall], hardware: Hardware) -> AcceleratorRun:
        content = model_bytes(with_float_weights(model, self.cpu_layers) if hardware.is_interpreter else model)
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
        for seed in range(_MOVED_RUNS):
            if keys := {key for key in _unsettled(errors) if not errors[key].doubt}:
                again = self.run_in_time(model, [self._moved(model, call, seed) for call in calls], Hardware.CPU)
                spreads = self._against(model, again, wanted)
                errors |= {key: self._widened(errors[key], spreads[key]) for key in keys & spreads.keys()}
        keys = _unsettled(errors)
        # The reference kernels are slow, and in floats lie too near XNNPACK to explain a large error.
        if any(self.is_quantized or errors[key].size <= _WIDEST_ROUNDED for key in keys):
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
            scores = score_outputs(model, signature) if self.compares_choices else ()
            for name, index in signature.outputs.items():
                compared = ours[name], theirs[name], model.graphs[signature.subgraph].tensors[index]
                top = top_choice(*compared) if name in scores else None
                # An integer model's own kernel sets part on the top choice, so there it is only reported.
                if top and (self.is_quantized or self.fixed_tolerance is not None):
                    top = top._replace(error=0.0)
                errors[position, name] = OutputError(
                    call=position,
                    output=(signature.key, name),
                    error=distance(*compared),
                    tolerance=self.tolerance,
                    reference=theirs[name],
                    top=top,
                )
        return errors

    def _widened(self, each: OutputError, spread: OutputError) -> OutputError:
        """The error, with the tolerance that this spread of the CPU's own answers explains."""
        if (explained := _SPREADS * spread.size) == np.inf:
            return each
        widest = _WIDEST_ROUNDED if self.fp16 or self.is_quantized else _WIDEST_EXACT
        tolerance = min(max(each.tolerance, explained), widest)
        is_unstable = explained > widest and each.size <= explained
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
    return {key for key, each in errors.items() if each.doubt or each.tolerance < each.size < np.inf}
