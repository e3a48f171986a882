"""Whether a model compiles on LiteRT's real GPU accelerator, is whole there, and agrees with the CPU."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import inf

import numpy as np

from litesplit.engine.accelerator.agreement import UNSTABLE, OutOfTime, OutputError, Trial, rounds_to_integers
from litesplit.engine.accelerator.bisection import first_wrong_node
from litesplit.engine.accelerator.jobs import Call, Hardware, Outcome
from litesplit.engine.accelerator.process import Accelerator
from litesplit.engine.accelerator.samples import drawn_calls, signature_of
from litesplit.engine.graph import Model, Signature
from litesplit.engine.precision import Precision
from litesplit.engine.results import OutputCheck, Verification, WrongNode
from litesplit.errors import ExecutionFault, MalformedRequest

DEFAULT_SECONDS = 300.0
_DRAWN_CALLS = 2
_LONGEST_SECONDS = 10**6


def verify(
    model: Model,
    calls: Sequence[Call] | None = None,
    precision: Precision = Precision.EXACT,
    *,
    signature: str | None = None,
    gpu_only: bool = False,
    bisect: bool = True,
    tolerance: float | None = None,
    seed: int = 0,
    seconds: float = DEFAULT_SECONDS,
    accelerator: Accelerator | None = None,
) -> Verification:
    """Make the calls in order on the accelerator and on the CPU, within `seconds` in all. Raises `NoVulkan`.

    Without `calls`, inputs are drawn for `signature`, or for every one. With `gpu_only`, a model that is not whole
    does not compile. No native code runs in this process.
    """
    if precision is Precision.FAST:
        raise MalformedRequest("The accelerator computes in float32 or float16: set precision to exact or fp16.")
    if seed < 0 or not (tolerance is None or tolerance >= 0) or not seconds > 0:
        raise MalformedRequest("The seed and the tolerance must be 0 or more, and the timeout more than 0.")
    signatures = model.entry_points if signature is None else [signature_of(model, signature)]
    deadline = time.monotonic() + min(seconds, _LONGEST_SECONDS)
    with ExitStack() as stack:
        accelerator = accelerator or stack.enter_context(Accelerator())
        trial = Trial(accelerator, precision is Precision.FP16, deadline, rounds_to_integers(model), tolerance)
        steps = _Steps(trial, model, precision)
        try:
            steps.run(calls, signatures, seed, gpu_only, bisect)
        except OutOfTime:
            problem = f"{steps.step} did not end in {seconds:.3g} s: allow more time, unless it hangs."
            steps.report(problem=problem, timed_out=True)
        return steps.result


class _Steps:
    """A verification under way. `result` holds what is known so far, which is the answer if time runs out."""

    def __init__(self, trial: Trial, model: Model, precision: Precision) -> None:
        self.trial, self.model, self.step = trial, model, "Starting the accelerator"
        self.result = Verification(precision=precision, tolerance=trial.tolerance)

    def report(self, **known: object) -> None:
        self.result = replace(self.result, **known)  # type: ignore[arg-type]

    def run(
        self, given: Sequence[Call] | None, signatures: Sequence[Signature], seed: int, gpu_only: bool, bisect: bool
    ) -> None:
        trial, model = self.trial, self.model
        if not (driver := trial.accelerator.find_driver(trial.seconds_left())):
            raise OutOfTime
        self.report(driver=driver, note=_caveat(driver))
        self.step = "Running the model on the CPU"
        calls = [call for each in signatures for call in self._draw(each, seed)] if given is None else given
        wanted = trial.run_in_time(model, calls, Hardware.CPU)
        got = self._accelerated(calls[: len(wanted.outputs)], gpu_only)
        if got.problem:
            failure = "failed while running the model" if got.compiles else "did not compile the model"
            return self.report(problem=f"The accelerator {failure}: {got.problem}.")
        if wanted.problem:
            if given is not None and wanted.compiles:
                raise ExecutionFault(f"LiteRT cannot run these inputs on the CPU: {wanted.problem}.")
            advice = "" if given is not None or not wanted.compiles else " If it needs real inputs, give some."
            return self.report(problem=f"LiteRT's CPU gives no answer to compare with: {wanted.problem}.{advice}")
        self.step = "Comparing with the CPU"
        errors = trial.judge(model, calls, got, wanted)
        if trial.fp16 and trial.fixed_tolerance is None:
            trial, errors = self._without_rounding(calls, wanted, errors)
        wrong = [each for each in errors if each.is_wrong]
        if not wrong and (unstable := [each for each in errors if each.tolerance > max(UNSTABLE, trial.tolerance)]):
            self.step = "Checking the tensors that the accelerator hands to the CPU"
            if node := self._search(trial, calls, unstable):
                errors = [replace(each, tolerance=trial.tolerance) if each in unstable else each for each in errors]
                self.report(first_wrong_node=node)
            else:
                self._add_note(f"Rounding alone moves {unstable[0].name!r} far on this input, so try a typical one.")
        self._report_errors(calls, errors)
        if got.rejected_work:
            self.report(
                agrees=False, problem=f"WebGPU rejected some of the work, unknown to the app: {got.rejected_work}."
            )
        if wrong and (passed := _passed_through(model, calls[wrong[0].call].signature)):
            self._add_note(f"The output {passed[0]!r} is also an input, which CompiledModel is known to get wrong.")
        if wrong and bisect:
            self.step = "The search for the first wrong node"
            self.report(first_wrong_node=self._search(trial, calls, wrong))
        return None

    def _add_note(self, text: str) -> None:
        self.report(note=f"{text} {self.result.note}")

    def _search(self, trial: Trial, calls: Sequence[Call], errors: Sequence[OutputError]) -> WrongNode | None:
        """The first wrong node behind these outputs, on the call that has the largest error."""
        position = max(errors, key=lambda each: each.error).call
        signature = signature_of(self.model, calls[position].signature)
        inputs = {index: calls[position].inputs[name] for name, index in signature.inputs.items()}
        outputs = [signature.outputs[each.name] for each in errors if each.call == position]
        return first_wrong_node(trial, self.model, signature.subgraph, inputs, outputs)

    def _draw(self, signature: Signature, seed: int) -> list[Call]:
        """The first drawn calls that the CPU answers, if possible with no NaN, since that would check nothing."""
        drawn = drawn_calls(self.model, signature, seed)
        valid: list[Call] = []
        with_nan: list[Call] = []
        for call in drawn:
            outcome = self.trial.run_in_time(self.model, [call], Hardware.CPU)
            for outputs in outcome.outputs:
                has_nan = any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values())
                (with_nan if has_nan else valid).append(call)
            if len(valid) == _DRAWN_CALLS or not outcome.compiles:
                break
        return valid or with_nan[:_DRAWN_CALLS] or drawn[1:2]

    def _accelerated(self, calls: Sequence[Call], gpu_only: bool) -> Outcome:
        """The real run. Only a compile without the CPU proves a model whole, so that is tried first."""
        self.step = "Running the model on the accelerator"
        got = self.trial.run(self.model, calls, Hardware.GPU_ONLY)
        self.report(whole=got.compiles)
        if not (got.compiles or got.timed_out or gpu_only):
            got = self.trial.run(self.model, calls, Hardware.GPU_AND_CPU)
        self.report(compiles=got.compiles)
        if got.timed_out:
            raise OutOfTime
        return got

    def _without_rounding(
        self, calls: Sequence[Call], wanted: Outcome, errors: list[OutputError]
    ) -> tuple[Trial, list[OutputError]]:
        """The trial to search under, and the errors of fp16, held to float32's tolerance where float32 is as wrong.

        Otherwise the wide tolerance of fp16 would pass a small fault as rounding.
        """
        exact = replace(self.trial, fp16=False)
        if all(each.error <= exact.tolerance for each in errors):
            return self.trial, errors
        got = exact.run_in_time(self.model, calls, Hardware.GPU_AND_CPU)
        faults = {
            (half.call, half.name): full.tolerance
            for half, full in zip(errors, exact.judge(self.model, calls, got, wanted), strict=False)
            if full.is_wrong and half.error > max(full.error / 2, full.tolerance)
        }
        held = [replace(each, tolerance=faults.get((each.call, each.name), each.tolerance)) for each in errors]
        return exact if faults else self.trial, held

    def _report_errors(self, calls: Sequence[Call], errors: Sequence[OutputError]) -> None:
        ranked = sorted(errors, key=lambda each: (each.is_wrong, each.error))
        worst = {(calls[each.call].signature, each.name): each for each in ranked}
        outputs = [
            OutputCheck(*key, each.error if each.error < inf else None, each.tolerance, not each.is_wrong)
            for key, each in sorted(worst.items())
        ]
        self.report(agrees=all(output.agrees for output in outputs), outputs=outputs, samples=len(calls), error=0.0)
        for each in ranked[-1:]:
            self.report(error=each.error if each.error < inf else None, tolerance=each.tolerance)


def _passed_through(model: Model, key: str) -> list[str]:
    signature = signature_of(model, key)
    return [name for name, index in signature.outputs.items() if index in signature.inputs.values()]


def _caveat(driver: str) -> str:
    return (
        f"This is the accelerator's WebGPU build on {driver}, and not your phone. "
        "Phones run its OpenCL or Metal build, which may differ."
    )
