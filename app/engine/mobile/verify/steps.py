"""The steps of a verification in one precision."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf

from litesplit.engine.mobile.comparison import fixed_outputs
from litesplit.engine.mobile.float_weights import dynamic_range_layers
from litesplit.engine.mobile.ranges.check import RANDOM_INPUTS, RangeCheck, check_file
from litesplit.engine.mobile.samples import SignatureCall, signature_of
from litesplit.engine.mobile.verify.accelerator.jobs import AcceleratorRun, Hardware, Output
from litesplit.engine.mobile.verify.agreement import OutOfTime, OutputError, Trial
from litesplit.engine.mobile.verify.bisection import claimed_nodes, delegated_part, first_wrong_node
from litesplit.engine.mobile.verify.evidence import decisive, first_calls, helpful_calls, with_doubts
from litesplit.engine.options import Precision
from litesplit.engine.results.mobile import AcceleratorVerdict, OutputCheck, Verification
from litesplit.engine.tflite.graph import Node, Signature, TfliteModel
from litesplit.engine.tflite.writer import model_bytes
from litesplit.errors import ExecutionFault
from litesplit.system.processes import Crashed, TimedOut

_TAKES_NOTHING = "No operations will run on the GPU"


class _Stopped(Exception):
    """A step has ended the verification before any output could be judged. The message is the problem."""


class VerificationSteps:
    """A verification under way. `result` holds what is known so far, which is the answer if time runs out."""

    def __init__(self, trial: Trial, model: TfliteModel, *, seed: int, is_drawn: bool, follows_float32: bool) -> None:
        """`follows_float32` says that float32 has been tried, and showed no fault."""
        self.trial = trial
        # A fault that shows in float32 too is searched for there.
        self.search_trial = trial
        self.model = model
        self.seed = seed
        self.is_drawn = is_drawn
        self.follows_float32 = follows_float32
        self.step = "Starting the accelerator"
        precision = Precision.FP16 if trial.fp16 else Precision.EXACT
        self.result = Verification(precision=precision, tolerance=trial.tolerance)

    def report(self, **known: object) -> None:
        self.result = replace(self.result, **known)  # type: ignore[arg-type]

    def run(
        self, calls: Sequence[SignatureCall] | None, signatures: Sequence[Signature], bisect: bool, seconds: float
    ) -> Verification:
        """The result, however far the steps came. `seconds` are those that the user allowed."""
        try:
            self._run(calls, signatures, bisect)
        except OutOfTime:
            problem = f"{self.step} did not end in {seconds:.3g} s: allow more time, unless it hangs."
            self.report(problem=problem, timed_out=True)
        except _Stopped as stop:
            self.report(problem=str(stop))
        if self.is_drawn and self.trial.fp16 and self.result.agrees:
            self._add_note(RANDOM_INPUTS)
        return self.result

    def _run(self, calls: Sequence[SignatureCall] | None, signatures: Sequence[Signature], bisect: bool) -> None:
        if not (driver := self.trial.accelerator.find_driver(self.trial.seconds_left())):
            raise OutOfTime
        self.report(driver=driver, note=_caveat(driver))
        if cpu_layers := self._dynamic_range_layers_on_cpu():
            self.trial = self.search_trial = replace(self.trial, is_quantized=True, cpu_layers=cpu_layers)
            self.report(tolerance=self.trial.tolerance)
        trial, model = self.trial, self.model
        self.step = "Running the model on the CPU"
        if calls is None:
            calls = [call for each in signatures for call in first_calls(trial, model, each, self.seed)]
        got, wanted = self._on_both(calls)
        self._check_that_nodes_are_taken(got)
        errors = self._errors(model, got, wanted)
        cleared: list[OutputError] = []
        if (doubted := _doubted(errors)) and not got.rejected_work and not self.result.whole:
            cleared = list(self._by_handed_over_tensors(calls, doubted))
        if (doubted := _doubted([*errors, *cleared])) and not got.rejected_work:
            calls, errors = self._with_other_inputs(errors, doubted, got, wanted)
            settled = {each.output for each in cleared}
            errors = [each for each in errors if each.output not in settled]
        errors += cleared
        self._report_errors(errors, len(calls), got.rejected_work)
        wrong = [each for each in errors if each.is_wrong]
        if wrong:
            position = max(wrong, key=lambda each: each.size).call
            self._find_cause(calls[position], [each.name for each in wrong if each.call == position], bisect)

    def _dynamic_range_layers_on_cpu(self) -> frozenset[Node]:
        left = dynamic_range_layers(self.model)
        for subgraph in self.model.entry_subgraphs if left else ():
            nodes = self.model.graphs[subgraph].nodes
            claimed = next(iter(claimed_nodes(self.trial, self.model, subgraph)), range(len(nodes)))
            left.difference_update(nodes[position] for position in claimed)
        return frozenset(left)

    def _on_both(self, calls: Sequence[SignatureCall]) -> tuple[AcceleratorRun, AcceleratorRun]:
        """The accelerator's answers to all the calls, and the CPU's."""
        wanted = self.trial.run_in_time(self.model, calls, Hardware.CPU)
        got = self._accelerated(calls[: len(wanted.outputs)])
        if limit := got.passed_limit:
            raise _Stopped(
                f"Nothing was verified, since the model passes a limit of this machine's Vulkan driver: {limit}. "
                "That is no fault of the model, and a phone's limits differ. Verify it with another driver."
            )
        if got.problem:
            failure = "failed while running the model" if got.compiles else "did not compile the model"
            self.report(verdict=AcceleratorVerdict.FAILS)
            raise _Stopped(f"The accelerator {failure}: {got.problem}.")
        if wanted.problem:
            if not self.is_drawn and wanted.compiles and not wanted.crashed:
                raise ExecutionFault(f"LiteRT cannot run these inputs on the CPU: {wanted.problem}.")
            advice = " If it needs real inputs, give some." * (self.is_drawn and wanted.compiles)
            raise _Stopped(f"LiteRT's CPU gives no answer to compare with: {wanted.problem}.{advice}")
        return got, wanted

    def _accelerated(self, calls: Sequence[SignatureCall]) -> AcceleratorRun:
        """The accelerator's answers. Only a compile without the CPU proves a model whole, so that is tried first."""
        self.step = "Running the model on the accelerator"
        got = self.trial.run(self.model, calls, Hardware.GPU_ONLY)
        self.report(whole=got.compiles)
        if not (got.compiles or got.timed_out):
            got = self.trial.run(self.model, calls, Hardware.GPU_AND_CPU)
        self.report(compiles=got.compiles)
        if got.timed_out:
            raise OutOfTime
        return got

    def _check_that_nodes_are_taken(self, got: AcceleratorRun) -> None:
        def takes_any(subgraph: int) -> bool:
            if self.result.whole:
                return bool(self.model.graphs[subgraph].nodes)
            rounds = claimed_nodes(self.trial, self.model, subgraph)
            return any(rounds) if rounds else _TAKES_NOTHING not in got.log

        if not any(map(takes_any, {signature_of(self.model, call.signature).subgraph for call in got.calls})):
            raise _Stopped(
                "Nothing was verified, since the accelerator takes no node and the CPU ran them all. "
                "`litesplit partition` says why."
            )

    def _errors(self, model: TfliteModel, got: AcceleratorRun, wanted: AcceleratorRun) -> list[OutputError]:
        self.step = "Comparing with the CPU"
        errors = self.trial.judge(model, got, wanted)
        if self.trial.fp16 and self.trial.fixed_tolerance is None and not self.follows_float32:
            errors = self._without_rounding(model, got.calls, wanted, errors)
        return with_doubts(self.trial, model, errors, got=got, others={})

    def _without_rounding(
        self, model: TfliteModel, calls: Sequence[SignatureCall], wanted: AcceleratorRun, errors: list[OutputError]
    ) -> list[OutputError]:
        """The errors of fp16, held to float32's tolerance where float32 is as wrong.

        Otherwise the wide tolerance of fp16 would pass a small fault as rounding.
        """
        exact = replace(self.trial, fp16=False)
        if all(each.error <= exact.tolerance for each in errors):
            return errors
        got = exact.run_in_time(model, calls, Hardware.GPU_AND_CPU)
        if got.passed_limit:
            self._add_note("In float32 it passes a limit of the driver, so a small fault could pass as rounding.")
            return errors
        if got.problem and any(each.is_wrong for each in errors):
            return errors
        if got.problem:
            raise _Stopped(f"The run in float32, which tells a small fault from rounding, failed: {got.problem}.")
        faults = {
            (half.call, half.name): replace(half, tolerance=full.tolerance, doubt=None)
            for half, full in zip(errors, exact.judge(model, got, wanted), strict=True)
            if full.is_wrong and half.error > max(full.error / 2, full.tolerance)
        }
        if faults:
            self.search_trial = exact
        return [faults.get((each.call, each.name), each) for each in errors]

    def _with_other_inputs(
        self, errors: list[OutputError], doubted: Sequence[Output], got: AcceleratorRun, wanted: AcceleratorRun
    ) -> tuple[Sequence[SignatureCall], list[OutputError]]:
        """The calls and their errors, once other inputs have been tried for the outputs that are in doubt."""
        self.step = "The search for inputs on which the CPU is a reference"
        more = helpful_calls(self.trial, self.model, doubted, wanted.answers_by_output(), self.seed)
        if not more:
            return got.calls, errors
        if self.is_drawn:
            calls = [*got.calls, *more]
            return calls, self._errors(self.model, *self._on_both(calls))
        # The user's inputs are the ones to verify. The others only show that the answer depends on them.
        others = self.trial.run_in_time(self.model, more, Hardware.CPU).answers_by_output()
        return got.calls, with_doubts(self.trial, self.model, errors, got=got, others=others)

    def _by_handed_over_tensors(
        self, calls: Sequence[SignatureCall], doubted: Sequence[Output]
    ) -> Iterator[OutputError]:
        """Errors for the doubted outputs that can be judged by the tensors that the accelerator computes for them."""
        for key in dict.fromkeys(key for key, _ in doubted):
            self.step = "Checking the tensors that the accelerator hands to the CPU"
            names = [name for other, name in doubted if other == key]
            positions = [position for position, call in enumerate(calls) if call.signature == key]
            if worst := self._worst_handed_over([calls[position] for position in positions], names):
                yield from (replace(worst, call=positions[worst.call], output=(key, name)) for name in names)
                self._add_note(
                    f"The CPU's answer in {names[0]!r} is no reference, so its error is that of the tensors that "
                    "the accelerator computes for it."
                )

    def _worst_handed_over(self, calls: Sequence[SignatureCall], names: Sequence[str]) -> OutputError | None:
        """The decisive error among the tensors that these outputs take from the accelerator, or None if in doubt."""
        trial = self.trial
        signature = signature_of(self.model, calls[0].signature)
        contrast = [] if self.is_drawn else first_calls(trial, self.model, signature, 0)
        if not (found := delegated_part(trial, self.model, [*calls, *contrast], names)):
            return None
        part, every_call, watched = found
        if not watched:
            # The CPU computes these outputs by itself.
            return OutputError(call=0, output=(signature.key, names[0]), error=0.0, tolerance=trial.tolerance)
        wanted = trial.run_in_time(part, every_call, Hardware.CPU)
        got = trial.run_in_time(part, every_call[: len(calls)], Hardware.GPU_AND_CPU)
        if wanted.problem or got.problem or got.rejected_work:
            return None
        errors = with_doubts(trial, part, self._errors(part, got, wanted), got=got, others=wanted.answers_by_output())
        judged = decisive(each for each in errors if each.name in watched).values()
        worst = max(judged, key=lambda each: (each.is_wrong, bool(each.doubt), each.error))
        return None if worst.doubt else worst

    def _add_note(self, text: str) -> None:
        if text not in self.result.note:
            self.report(note=f"{text} {self.result.note}")

    def _find_cause(self, call: SignatureCall, names: Sequence[str], bisect: bool) -> None:
        """Report what leaves fp16 on this call, and the first wrong node behind these outputs."""
        signature = signature_of(self.model, call.signature)
        ranges = self._ranges(signature.subgraph, call) if self.search_trial.fp16 else RangeCheck()
        self.report(warnings=ranges.warnings)
        if self.is_drawn and self.search_trial.fp16:
            self._add_note("The inputs were random, and real ones may stay in other ranges: give one to be sure.")
        if bisect:
            self.step = "The search for the first wrong node"
            found = first_wrong_node(
                self.search_trial,
                self.model,
                signature.subgraph,
                inputs={index: call.inputs[name] for name, index in signature.inputs.items()},
                outputs=[signature.outputs[name] for name in names],
                out_of_range={each.warning.node: each.cause for each in ranges.found if each.warning.node is not None},
            )
            self.report(first_wrong_node=found)

    def _ranges(self, subgraph: int, call: SignatureCall) -> RangeCheck:
        self.step = "Measuring the ranges on the CPU"
        rounds = [] if self.result.whole else claimed_nodes(self.trial, self.model, subgraph)
        claims = {subgraph: rounds[0] if rounds else range(len(self.model.graphs[subgraph].nodes))}
        check = partial(check_file, model_bytes(self.model), claims, [call])
        try:
            return self.trial.accelerator.compute(check, self.trial.seconds_left())
        except TimedOut:
            raise OutOfTime from None
        except (Crashed, ExecutionFault) as failure:
            self._add_note(f"The ranges could not be measured on the CPU ({str(failure).rstrip('.')}).")
            return RangeCheck()

    def _report_errors(self, errors: Sequence[OutputError], samples: int, rejected_work: str | None) -> None:
        judged = decisive(errors)
        outputs = [
            OutputCheck(
                signature=key,
                name=name,
                error=_finite(each.error),
                tolerance=each.tolerance,
                agrees=not (each.is_wrong or each.doubt),
                problem=each.doubt and f"The CPU's answer {each.doubt}.",
                top_choice=each.top.agreement if each.top else None,
            )
            for (key, name), each in judged.items()
        ]
        self.report(outputs=outputs, samples=samples)
        compared = [each for each in judged.values() if not each.doubt]
        if worst := max(compared, key=lambda each: (each.is_wrong, each.error), default=None):
            self.report(error=_finite(worst.error), tolerance=worst.tolerance)
        if rejected_work:
            problem = f"WebGPU rejected some of the work, unknown to the app: {rejected_work}."
            self.report(verdict=AcceleratorVerdict.FAILS, problem=problem)
        if worst and worst.is_wrong:
            self.report(verdict=AcceleratorVerdict.WRONG)
        elif not rejected_work:
            lack = _lack_of_evidence(self.model, judged, self.is_drawn)
            verdict = AcceleratorVerdict.UNVERIFIED if lack else AcceleratorVerdict.AGREES
            self.report(verdict=verdict, agrees=not lack, problem=lack)


def _finite(error: float) -> float | None:
    return error if error < inf else None


def _doubted(errors: Sequence[OutputError]) -> list[Output]:
    """The outputs that no comparison has settled, or none if another output is wrong."""
    if any(each.is_wrong for each in errors):
        return []
    return [output for output, each in decisive(errors).items() if each.doubt]


def _lack_of_evidence(model: TfliteModel, judged: Mapping[Output, OutputError], is_drawn: bool) -> str | None:
    for (_, name), each in judged.items():
        if each.doubt:
            share = "Not all" if any(not other.doubt for other in judged.values()) else "Nothing"
            inputs, remedy = ("every input that was tried", "a typical") if is_drawn else ("this input", "another")
            return (
                f"{share} was verified: on {inputs}, the CPU's answer in {name!r} {each.doubt}, so it is no "
                f"reference. Give {remedy} input."
            )
    if all(name in fixed_outputs(model, signature_of(model, key)) for key, name in judged):
        return "Nothing was verified, since no output depends on an input."
    return None


def _caveat(driver: str) -> str:
    return (
        f"This is the accelerator's WebGPU build on {driver}, and not your phone. "
        "Phones run its OpenCL or Metal build, which may differ."
    )
