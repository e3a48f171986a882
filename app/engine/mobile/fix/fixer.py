"""The search for the best rewritten model that passes its checks. It runs LiteRT in the process that it is in."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from math import inf

from litesplit.engine.litert.description import describe
from litesplit.engine.litert.shapes import with_input_shapes
from litesplit.engine.mobile.fix.candidate import Candidate
from litesplit.engine.mobile.fix.equivalence import Deviation, Original
from litesplit.engine.mobile.fix.leftovers import leftovers
from litesplit.engine.mobile.fix.options import FixJob, Progress, out_of_time
from litesplit.engine.mobile.fix.rewrites.registry import all_rewrites, rewrites_of
from litesplit.engine.mobile.fix.search.half_precision import is_for_fp16
from litesplit.engine.mobile.fix.search.pipeline import FIX_SHAPES, RewrittenModel, Strategy, rewrite_model
from litesplit.engine.mobile.ranges.check import RANDOM_INPUTS, RangeCheck, check_ranges, claims_of
from litesplit.engine.mobile.samples import SignatureCall, fitted
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.mobile.verify.verification import verify
from litesplit.engine.options import Precision
from litesplit.engine.partition.plan import ML_DRIFT, MOBILE_TARGETS
from litesplit.engine.results.mobile import FAULTY, AcceleratorVerdict, FixReport, LeftOutRewrite, Verification
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import ExecutionFault, NotRunnable, NoVulkan

_MAX_WORKAROUNDS = 8
_REFUSED = "The accelerator refuses the file, so it could not be run there."
_NOT_ASKED = "The file was not run on the accelerator, as asked, so only known faults were looked for."
_CANNOT_RUN = "The file was not run on this target, which only a phone has: it is judged by the target's rules."


class _Unfinished(Exception):
    """A check on the accelerator did not end. The message is the problem."""


class Fixer:
    def __init__(self, job: FixJob, send: Callable[[Progress], None]) -> None:
        self.job = job
        self.send = send
        self.model = model = read_model(job.content, job.limits)
        self.target = target = MOBILE_TARGETS[job.options.target]
        self.accelerator = Accelerator() if job.options.on_accelerator and target is ML_DRIFT else None
        self.shaped, self.shapes = with_input_shapes(model, job.options.shapes)
        self.unchanged = self._as_candidate(Strategy(), RewrittenModel(model))
        self.left_out: dict[str, str] = {}
        self.notes = [] if self.accelerator else [_NOT_ASKED if target is ML_DRIFT else _CANNOT_RUN]
        # Why the result cannot be called right, though nothing shows it to be wrong.
        self.problem: str | None = None
        self.timed_out = False
        # The best candidate so far that gives the original's answers in LiteRT, and what the accelerator made of it.
        self.best = self.unchanged
        self.verifications: list[Verification] = []
        self.range_checks: dict[Candidate, RangeCheck] = {}
        self._sent = self.unchanged

    @cached_property
    def original(self) -> Original:
        return Original(self.model, self.shaped, self.job.calls)

    def run(self) -> None:
        """Send the progress before each step, and then the result."""
        for signature in describe(self.model).signatures:
            if signature.problem:
                raise NotRunnable(f"A rewritten model could not be checked. {signature.problem}")
        self._begin("Rewriting the model and running it in LiteRT")
        self._keep(self._best_on_cpu())
        try:
            with self.accelerator or nullcontext():
                self._check_in_float32()
                if self.job.options.fp16 and not any(each.verdict in FAULTY for each in self.verifications):
                    self._check_in_fp16()
        except _Unfinished as stop:
            self.problem = str(stop)
        self._begin("Listing what is left")
        best, verifications = self.best, self.verifications
        self.problem = self.problem or self._lack_of_evidence()
        # The ranges speak only where the accelerator has not.
        is_settled = any(map(_settles_fp16, verifications))
        ranges = RangeCheck() if is_settled else self.range_checks.get(best, RangeCheck())
        self.notes += [RANDOM_INPUTS] if is_settled and not self.job.calls else ranges.notes
        is_wrong = best.wrong_nodes or ranges.found or not all(each.agrees for each in verifications)
        left = tuple(leftovers(best.judged, best.report, self.job.options, verifications, ranges.warnings))
        report = replace(self._report(), right=not (is_wrong or self.problem), timed_out=self.timed_out, left=left)
        self.send(Progress("Reporting", report, None))

    def _keep(self, best: Candidate, *verifications: Verification | None) -> None:
        self.best = best
        self.verifications = [each for each in verifications if each]

    def _begin(self, step: str) -> None:
        best = self.best
        files = None
        if best is not self._sent:
            assert best.model.source
            files = best.model.source, best.tail.source if best.tail else None
        self._sent = best
        self.send(Progress(step, self._report(), files))

    def _report(self) -> FixReport:
        """The report on the best candidate so far, which is not called right."""
        best, verifications = self.best, self.verifications
        agrees = len(verifications) == 1 + self.job.options.fp16 and all(each.agrees for each in verifications)
        return FixReport(
            target=self.target.name,
            whole=best.report.summary.whole and all(each.whole for each in verifications if each.compiles),
            problem=self.problem,
            before=self.unchanged.report.summary,
            after=best.report.summary,
            error=self._difference(best).error,
            verified_on_accelerator=agrees if verifications else None,
            rewrites=tuple(best.applied_rewrites()),
            left_out=tuple(LeftOutRewrite(*item) for item in self.left_out.items()),
            verifications=tuple(verifications),
            notes=tuple(self.notes),
        )

    def _lack_of_evidence(self) -> str | None:
        if not self.verifications:
            return _REFUSED if self.accelerator else None
        for each in self.verifications:
            if each.precision is Precision.FP16 and not each.agrees and each.problem:
                return f"The check in fp16 failed. {each.problem}"
            if each.verdict is AcceleratorVerdict.UNVERIFIED:
                return each.problem
        return None

    def _check_in_float32(self) -> None:
        if not self.accelerator:
            return
        self._begin("The check on the accelerator")
        self._keep(self.best, self._verify(self.best, Precision.EXACT))
        if self.verifications and self.verifications[0].verdict in FAULTY:
            self._begin("The search for a way around the accelerator's fault")
            self._keep(*self._best_on_accelerator(self.best, self.verifications[0]))

    def _check_in_fp16(self) -> None:
        """Check the best candidate in fp16 and, if it is wrong, rewrite it for that. Only a gain is kept."""
        plain = self.best
        self._begin("The check in fp16")
        self._keep(plain, *self.verifications, self._verify(plain, Precision.FP16))
        checked, fault = self.verifications, self._fault_in_fp16()
        if not fault:
            return
        self._begin("Rewriting the model for fp16")
        plain.release_file()
        if not (safe := self._safe_in_fp16(plain)):
            return
        self._keep(safe)
        self._begin("The check of the rewrites for fp16")
        if (exact := self._verify(safe, Precision.EXACT)) and exact.verdict in FAULTY:
            if not (mended := self._with_workarounds(safe, exact)):
                self.notes.append("The rewrites for fp16 are left out, since the accelerator gets them wrong.")
                self._keep(plain, *checked)
                return
            safe, exact = mended
        self._keep(safe, exact, self._verify(safe, Precision.FP16))
        if not self._fault_in_fp16() < fault:
            self._keep(plain, *checked)

    def _fault_in_fp16(self) -> tuple[float, ...]:
        """How wrong the best candidate is in fp16, as its nodes out of range and its error. Empty if it is right."""
        if half := next(filter(_settles_fp16, self.verifications), None):
            return () if half.agrees else (len(half.warnings), inf if half.error is None else round(half.error, 2))
        if self.best not in self.range_checks and self.best.report.summary.delegate_applies:
            calls = [fitted(self.best.model, call) for call in self.job.calls]
            self.range_checks[self.best] = check_ranges(self.best.judged, claims_of(self.best.report), calls)
        found = self.range_checks.get(self.best, RangeCheck()).found
        return (len(found), inf) if found else ()

    def _safe_in_fp16(self, plain: Candidate) -> Candidate | None:
        """The candidate with the rewrites for fp16 too, if any apply, keep its answers and cost it no work."""
        wanted = replace(plain.strategy, for_fp16=True, calls=self.job.calls)
        try:
            for strategy in wanted, replace(wanted, only_wrong=True):
                while any(map(is_for_fp16, (candidate := self._candidate(strategy)).optional_rewrites)):
                    if candidate.loses_to(plain):
                        break
                    if (passes := self._keeps_answers(candidate)) is not None:
                        return candidate if passes else None
                else:
                    return None
        except ExecutionFault as fault:
            self.notes.append(f"Nothing is rewritten for fp16, since the ranges could not be measured. {fault}")
        return None

    def _keeps_answers(self, candidate: Candidate) -> bool | None:
        """Whether it gives the original's answers. None if it does not for a rewrite that is left out from now on."""
        if self.original.doubt:
            self.problem = f"The rewrites are left out, since they could not be checked: {self.original.doubt}."
            return False
        if not self._difference(candidate).problem:
            return True
        return None if self._leave_out_culprit(candidate, lambda each: self._difference(each).problem) else False

    def _candidate(self, strategy: Strategy, left_out: Sequence[str] = ()) -> Candidate:
        rewritten = rewrite_model(self.model, self.job.options, strategy, {*self.left_out, *left_out})
        return self._as_candidate(strategy, rewritten) if rewritten.changes else self.unchanged

    def _as_candidate(self, strategy: Strategy, rewritten: RewrittenModel) -> Candidate:
        return Candidate(
            target=self.target, strategy=strategy, rewritten=rewritten, original=self.model, limits=self.job.limits
        )

    def _difference(self, candidate: Candidate) -> Deviation:
        if candidate.is_changed and candidate.difference is None:
            candidate.difference = self.original.difference(candidate.model, candidate.tail)
        return candidate.difference or Deviation(0.0, None)

    def _best_on_cpu(self) -> Candidate:
        """The candidate that gains on the original and gives its answers, or else the original."""
        before = self.unchanged
        has_shapes = bool(self.shapes.keys() & self.job.options.shapes.keys())
        if before.report.summary.whole and not before.wrong_nodes and not has_shapes:
            return before
        # The delegate keeps the partition with most nodes, so more nodes for it can mean less work. Then only the
        # wrong ones are rewritten.
        for strategy in Strategy(), Strategy(only_wrong=True):
            while (candidate := self._candidate(strategy)).is_changed:
                if not (candidate.gains_on(before) or (has_shapes and not candidate.loses_to(before))):
                    break
                if (passes := self._keeps_answers(candidate)) is not None:
                    return candidate if passes else before
        return before

    def _leave_out_culprit(self, failing: Candidate, problem_of: Callable[[Candidate], str | None]) -> bool:
        """Find the first rewrite with which, after those before it, the check fails. False if it fails with none."""
        names = failing.optional_rewrites
        others = [rewrite.name for rewrite in all_rewrites() if rewrite.name not in names]
        for count, culprit in enumerate([None, *names]):
            if problem := problem_of(self._candidate(failing.strategy, [*names[count:], *others])):
                self.left_out[culprit or FIX_SHAPES] = f"It is left out, because {problem}."
                return culprit is not None
        return False

    def _verify(self, candidate: Candidate, precision: Precision) -> Verification | None:
        """What the accelerator does with the candidate, on drawn inputs and the user's. None if it cannot be asked."""
        if not self.accelerator or not candidate.report.summary.delegate_applies:
            return None

        accelerator = self.accelerator

        def on(calls: Sequence[SignatureCall] | None, signature: str | None = None) -> Verification:
            found = verify(
                candidate.model,
                calls,
                precision,
                signature=signature,
                follows_float32=True,
                bisect=precision is Precision.EXACT,
                seconds=max(self.job.deadline - time.monotonic(), 1e-3),
                accelerator=accelerator,
            )
            if found.timed_out:
                if candidate is self.best and precision is Precision.EXACT and found.outputs:
                    self._keep(candidate, found)
                self.timed_out = True
                raise _Unfinished(out_of_time("The check on the accelerator"))
            return found

        given = [fitted(candidate.model, call) for call in self.job.calls]
        try:
            if given and precision is Precision.FP16:
                # What overflows depends on the input, so random ones do not overrule a real one.
                own = on(given)
                others = (each.key for each in candidate.model.entry_points if each.key != given[0].signature)
                drawn_others = (on(None, key) for key in others if own.agrees)
                return next((each for each in drawn_others if not each.agrees), own)
            if (drawn := on(None)).verdict in FAULTY or not given:
                return drawn
            own = on(given)
            # The user's inputs are of one signature, so they make up for no other's.
            unverified = {each.key for each in candidate.model.entry_points}
            if drawn.outputs:
                unverified = {each.signature for each in drawn.outputs if not each.agrees}
            return drawn if own.agrees and unverified - {self.job.calls[0].signature} else own
        except NoVulkan as missing:
            if accelerator.driver or accelerator.has_crashed:
                raise _Unfinished(f"The check on the accelerator did not end. {missing}") from None
            self.accelerator = None
            self.notes.append(f"The file was not run on the accelerator. {missing}")
            return None

    def _best_on_accelerator(self, best: Candidate, failure: Verification) -> tuple[Candidate, Verification | None]:
        """Work around each wrong node. Failing that, leave out the rewrites that bring the fault, if any do."""
        if mended := self._with_workarounds(best, failure):
            return mended

        def problem_of(candidate: Candidate) -> str | None:
            found = self._verify(candidate, Precision.EXACT)
            if not found or found.verdict not in FAULTY:
                return None
            return f"the accelerator then fails: {found.problem or 'its numbers are wrong'}".rstrip(".")

        if not best.is_changed or problem_of(self.unchanged):
            return best, failure
        while best.is_changed:
            best = self._best_on_cpu() if self._leave_out_culprit(best, problem_of) else self.unchanged
            if not (found := self._verify(best, Precision.EXACT)) or found.verdict not in FAULTY:
                break
        return best, found

    def _with_workarounds(self, wrong: Candidate, failure: Verification) -> tuple[Candidate, Verification] | None:
        step: tuple[Candidate, Verification] | None = wrong, failure
        while step and step[1].verdict in FAULTY:
            step = self._worked_around(*step)
        return step

    def _worked_around(self, wrong: Candidate, failure: Verification) -> tuple[Candidate, Verification] | None:
        """The first rewrite of the first wrong node after which the model is right, or is wrong only later on."""
        if not (place := failure.first_wrong_node) or len(wrong.strategy.workarounds) == _MAX_WORKAROUNDS:
            return None
        graph = wrong.model.graphs[place.subgraph]
        for rewrite in rewrites_of(place.op):
            candidate = self._candidate(wrong.strategy.with_workaround(graph.nodes[place.index], graph, rewrite))
            is_new = len(candidate.rewritten.changes) > len(wrong.rewritten.changes)
            if (
                not is_new
                or self.original.doubt
                or candidate.loses_to(wrong)
                or wrong.gains_on(candidate)
                or self._difference(candidate).problem
            ):
                continue
            found = self._verify(candidate, Precision.EXACT)
            if found and (found.agrees or _origin(candidate, found) > _origin(wrong, failure)):
                return candidate, found
        return None


def _settles_fp16(verification: Verification) -> bool:
    judged = AcceleratorVerdict.AGREES, AcceleratorVerdict.WRONG
    return verification.precision is Precision.FP16 and verification.verdict in judged


def _origin(candidate: Candidate, verification: Verification) -> int:
    """The place in the original file of the first wrong node, or -1 if none was found."""
    node = verification.first_wrong_node
    # Other subgraphs may have moved, as the file leaves out those that nothing calls.
    return candidate.rewritten.model.graphs[0].nodes[node.index].origin if node and not node.subgraph else -1
