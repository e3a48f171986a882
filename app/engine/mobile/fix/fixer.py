"""The search for the best rewritten model that passes its checks. It runs LiteRT in the process that it is in."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from litesplit.engine.litert.delegate_check import check_delegate
from litesplit.engine.litert.description import describe
from litesplit.engine.litert.shapes import with_input_shapes
from litesplit.engine.mobile.fix.editing.pruning import compacted
from litesplit.engine.mobile.fix.equivalence import Deviation, Original, fitted
from litesplit.engine.mobile.fix.leftovers import leftovers
from litesplit.engine.mobile.fix.options import FixJob, Progress, out_of_time
from litesplit.engine.mobile.fix.rewrites.registry import all_rewrites, rewrites_of
from litesplit.engine.mobile.fix.search.obstacles import FAULTS
from litesplit.engine.mobile.fix.search.pipeline import FIX_SHAPES, RewrittenModel, Strategy, rewrite_model
from litesplit.engine.mobile.verify.accelerator.jobs import SignatureCall
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.mobile.verify.verification import verify
from litesplit.engine.options import Precision
from litesplit.engine.partition.plan import ML_DRIFT, MOBILE_TARGETS, Target, judged_by, make_plan
from litesplit.engine.partition.report import report
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.results.mobile import AcceleratorVerdict, AppliedRewrite, FixReport, LeftOutRewrite, Verification
from litesplit.engine.results.partitions import Report
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from litesplit.errors import NotRunnable, NoVulkan

_MAX_WORKAROUNDS = 8
_REFUSED = "The accelerator refuses the file, so it could not be run there."
_NOT_ASKED = "The file was not run on the accelerator, as asked, so only known faults were looked for."
_CANNOT_RUN = "The file was not run on this target, which only a phone has: it is judged by the target's rules."
_FAULTY = (AcceleratorVerdict.WRONG, AcceleratorVerdict.FAILS)


@dataclass(eq=False, kw_only=True)
class Candidate:
    """A rewritten model as the files that would be handed over."""

    target: Target
    strategy: Strategy
    rewritten: RewrittenModel
    # The rewritten model and its tail, as read from their bytes.
    model: TfliteModel
    tail: TfliteModel | None = None
    # Against the original, once that is known.
    difference: Deviation | None = None

    @property
    def is_changed(self) -> bool:
        return bool(self.rewritten.changes)

    @cached_property
    def _check(self) -> DelegateCheck:
        return check_delegate(self.model)

    @cached_property
    def judged(self) -> TfliteModel:
        return judged_by(self.target, self.model, self._check)

    @cached_property
    def report(self) -> Report:
        plan = make_plan(self.judged, self.target, self.target.defaults)
        return report(self.judged, plan, self.target.adapt_check(self.model, self._check))

    @property
    def wrong_nodes(self) -> int:
        return sum(warning.code in FAULTS for warning in self.report.warnings)

    @property
    def optional_rewrites(self) -> list[str]:
        """The names of the rewrites that could be left out, in the order of their first use."""
        return list(dict.fromkeys(each.name for each in self.rewritten.changes if each.name != FIX_SHAPES))

    def loses_to(self, other: "Candidate") -> bool:
        """Whether it has more wrong nodes than the other or, with as many, leaves more of the work to the CPU."""
        if self.wrong_nodes != other.wrong_nodes:
            return self.wrong_nodes > other.wrong_nodes
        return self.report.summary.work_percent < other.report.summary.work_percent and not self.report.summary.whole

    def gains_on(self, other: "Candidate") -> bool:
        new, old = self.report.summary, other.report.summary
        gains = self.wrong_nodes < other.wrong_nodes, new.work_percent > old.work_percent, new.cpu_nodes < old.cpu_nodes
        return new.delegate_applies and any(gains) and not self.loses_to(other)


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
        self.unchanged = Candidate(target=target, strategy=Strategy(), rewritten=RewrittenModel(model), model=model)
        self.left_out: dict[str, str] = {}
        self.notes = [] if self.accelerator else [_NOT_ASKED if target is ML_DRIFT else _CANNOT_RUN]
        # Why the result cannot be called right, though nothing shows it to be wrong.
        self.problem: str | None = None
        self.timed_out = False
        # The best candidate so far that gives the original's answers in LiteRT, and what the accelerator made of it.
        self.best = self.unchanged
        self.verifications: list[Verification] = []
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
        if self.accelerator:
            try:
                with self.accelerator:
                    self._check_on_accelerator()
            except _Unfinished as stop:
                self.problem = str(stop)
        self._begin("Listing what is left")
        best = self.best
        in_float32 = self.verifications[:1]
        is_right = not (best.wrong_nodes or self.problem) and all(each.agrees for each in in_float32)
        left = tuple(leftovers(best.judged, best.report, self.job.options, in_float32))
        self.send(
            Progress("Reporting", replace(self._report(), right=is_right, timed_out=self.timed_out, left=left), None)
        )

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
        agrees = len(verifications) == 2 and all(each.agrees for each in verifications)
        return FixReport(
            target=self.target.name,
            whole=best.report.summary.whole and all(each.whole for each in verifications if each.compiles),
            problem=self.problem,
            before=self.unchanged.report.summary,
            after=best.report.summary,
            error=self._difference(best).error,
            verified_on_accelerator=agrees if verifications else None,
            rewrites=tuple(_rewrites(best.rewritten)),
            left_out=tuple(LeftOutRewrite(*item) for item in self.left_out.items()),
            verifications=tuple(verifications),
            notes=tuple(self.notes),
        )

    def _check_on_accelerator(self) -> None:
        self._begin("The check on the accelerator")
        self._keep(self.best, self._verify(self.best, Precision.EXACT))
        if self.verifications and self.verifications[0].verdict in _FAULTY:
            self._begin("The search for a way around the accelerator's fault")
            self._keep(*self._best_on_accelerator(self.best, self.verifications[0]))
        if not self.verifications:
            self.problem = self.problem or (_REFUSED if self.accelerator else None)
            return
        if (exact := self.verifications[0]).verdict is AcceleratorVerdict.UNVERIFIED:
            self.problem = exact.problem
        elif exact.agrees:
            self._begin("The check on the accelerator in fp16")
            self._keep(self.best, exact, halved := self._verify(self.best, Precision.FP16))
            if halved and (halved.verdict is AcceleratorVerdict.FAILS or not halved.outputs):
                self.problem = f"The check in fp16 failed. {halved.problem}"

    def _candidate(self, strategy: Strategy, left_out: Sequence[str] = ()) -> Candidate:
        rewritten = rewrite_model(self.model, self.job.options, strategy, {*self.left_out, *left_out})
        if not rewritten.changes:
            return self.unchanged
        model = read_model(write_model(compacted(rewritten.model, self.model)), self.job.limits)
        tail = read_model(write_model(rewritten.tail), self.job.limits) if rewritten.tail else None
        return Candidate(target=self.target, strategy=strategy, rewritten=rewritten, model=model, tail=tail)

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
                if self.original.doubt:
                    self.problem = f"The rewrites are left out, since they could not be checked: {self.original.doubt}."
                    return before
                if not self._difference(candidate).problem:
                    return candidate
                if not self._leave_out_culprit(candidate, lambda each: self._difference(each).problem):
                    return before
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

        def on(calls: Sequence[SignatureCall] | None) -> Verification:
            found = verify(
                candidate.model,
                calls,
                precision,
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

        try:
            if (drawn := on(None)).verdict in _FAULTY or not self.job.calls:
                return drawn
            own = on([fitted(candidate.model, call) for call in self.job.calls])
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
        step: tuple[Candidate, Verification] | None = best, failure
        while step and step[1].verdict in _FAULTY:
            step = self._worked_around(*step)
        if step:
            return step

        def problem_of(candidate: Candidate) -> str | None:
            found = self._verify(candidate, Precision.EXACT)
            if not found or found.verdict not in _FAULTY:
                return None
            return f"the accelerator then fails: {found.problem or 'its numbers are wrong'}".rstrip(".")

        if not best.is_changed or problem_of(self.unchanged):
            return best, failure
        while best.is_changed:
            best = self._best_on_cpu() if self._leave_out_culprit(best, problem_of) else self.unchanged
            if not (found := self._verify(best, Precision.EXACT)) or found.verdict not in _FAULTY:
                break
        return best, found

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


def _origin(candidate: Candidate, verification: Verification) -> int:
    """The place in the original file of the first wrong node, or -1 if none was found."""
    node = verification.first_wrong_node
    # Other subgraphs may have moved, as the file leaves out those that nothing calls.
    return candidate.rewritten.model.graphs[0].nodes[node.index].origin if node and not node.subgraph else -1


def _rewrites(rewritten: RewrittenModel) -> Iterator[AppliedRewrite]:
    origins: defaultdict[tuple[str, str, int], set[int | None]] = defaultdict(set)
    for each in rewritten.changes:
        origins[each.name, each.why, each.subgraph].add(each.origin)
    for (name, why, subgraph), nodes in origins.items():
        listed = tuple(sorted(node for node in nodes if node is not None))
        yield AppliedRewrite(name=name, subgraph=subgraph, nodes=listed, why=why)
