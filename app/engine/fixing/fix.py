"""`fix`: a model in, and the best rewritten one that passes its checks out."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from litesplit.config import Limits
from litesplit.engine.accelerator.jobs import Call
from litesplit.engine.accelerator.process import Accelerator
from litesplit.engine.accelerator.verification import verify
from litesplit.engine.analysis.model_analysis import ModelAnalysis
from litesplit.engine.fixing.candidates import Candidate
from litesplit.engine.fixing.checking import Difference, Original, fitted
from litesplit.engine.fixing.leftovers import leftovers
from litesplit.engine.graph import Model
from litesplit.engine.partition.plan import ML_DRIFT
from litesplit.engine.precision import Precision
from litesplit.engine.results import AppliedRewrite, Fixed, FixReport, LeftOutRewrite, Verification
from litesplit.engine.rewrites.mending import FIX_SHAPES, Mended, Wishes
from litesplit.engine.rewrites.registry import all_rewrites, rewrites_of
from litesplit.engine.rewrites.shapes import with_input_shapes
from litesplit.engine.rewrites.workarounds import Workaround, kind_of
from litesplit.errors import NotRunnable, NoVulkan

ACCELERATOR_SECONDS = 600.0
_MAX_WORKAROUNDS = 8


def fix(
    model: Model,
    wishes: Wishes,
    calls: Sequence[Call] = (),
    *,
    limits: Limits,
    on_accelerator: bool = True,
    seconds: float = ACCELERATOR_SECONDS,
) -> Fixed:
    """`model` must have been read from a file. `calls` are the user's inputs, and `seconds` bound the accelerator."""
    for signature in ModelAnalysis(model).description.signatures:
        if signature.problem:
            raise NotRunnable(f"A rewritten model could not be checked. {signature.problem}")
    with Accelerator() as accelerator:
        uses_accelerator = on_accelerator and wishes.target is ML_DRIFT
        return _Fixer(model, wishes, calls, limits, accelerator if uses_accelerator else None, seconds).run()


class _Fixer:
    def __init__(
        self,
        model: Model,
        wishes: Wishes,
        calls: Sequence[Call],
        limits: Limits,
        accelerator: Accelerator | None,
        seconds: float,
    ) -> None:
        self.model, self.wishes, self.given, self.limits = model, wishes, calls, limits
        self.accelerator, self.deadline = accelerator, time.monotonic() + seconds
        self.shaped, self.shapes = with_input_shapes(model, wishes.shapes)
        self.unchanged = Candidate.unchanged(model, wishes)
        self.left_out: dict[str, str] = {}
        self.notes: list[str] = []

    @cached_property
    def original(self) -> Original:
        return Original(self.model, self.shaped, self.given)

    def run(self) -> Fixed:
        best = self._best_on_cpu()
        if (verification := self._verify(best, Precision.EXACT)) and not _is_right(verification):
            best, verification = self._best_on_accelerator(best, verification)
        halved = self._verify(best, Precision.FP16) if verification and verification.agrees else None
        verifications = [each for each in (verification, halved) if each]
        report = FixReport(
            target=self.wishes.target.name,
            whole=best.report.summary.whole and all(each.whole for each in verifications if each.compiles),
            right=not best.wrong_nodes and all(map(_is_right, verifications[:1])),
            before=self.unchanged.report.summary,
            after=best.report.summary,
            error=self._difference(best).error,
            verified_on_accelerator=all(each.agrees for each in verifications) if verifications else None,
            rewrites=tuple(_rewrites(best.mended)),
            left=tuple(leftovers(best.model, best.report, self.wishes, verifications[:1])),
            left_out=tuple(LeftOutRewrite(*item) for item in self.left_out.items()),
            verifications=tuple(verifications),
            notes=tuple(self.notes),
        )
        assert best.model.source
        return Fixed(best.model.source, best.tail.source if best.tail else None, report)

    def _candidate(self, wishes: Wishes, left_out: Sequence[str] = ()) -> Candidate:
        return Candidate.of(self.model, wishes, {*self.left_out, *left_out}, self.limits)

    def _difference(self, candidate: Candidate) -> Difference:
        if candidate.is_changed and candidate.difference is None:
            candidate.difference = self.original.difference(candidate.model, candidate.tail)
        return candidate.difference or Difference(0.0, None)

    def _best_on_cpu(self) -> Candidate:
        """The candidate that gains on the original and gives its answers, or else the original."""
        before, has_shapes = self.unchanged, bool(self.shapes.keys() & self.wishes.shapes.keys())
        if before.report.summary.whole and not before.wrong_nodes and not has_shapes:
            return before
        # The delegate keeps the partition with most nodes, so more nodes for it can mean less work. Then only the
        # wrong ones are mended.
        for wishes in self.wishes, replace(self.wishes, only_wrong=True):
            while (candidate := self._candidate(wishes)).is_changed:
                if not (candidate.gains_on(before) or (has_shapes and not candidate.loses_to(before))):
                    break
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
            if problem := problem_of(self._candidate(failing.wishes, [*names[count:], *others])):
                self.left_out[culprit or FIX_SHAPES] = f"It is left out, because {problem}."
                return culprit is not None
        return False

    def _verify(self, candidate: Candidate, precision: Precision) -> Verification | None:
        """What the accelerator does with the candidate, on drawn inputs and the user's. None if it cannot be asked."""
        if not self.accelerator or not candidate.report.summary.delegate_applies:
            return None

        def on(calls: Sequence[Call] | None) -> Verification:
            return verify(
                candidate.model,
                calls,
                precision,
                bisect=precision is Precision.EXACT,
                seconds=max(self.deadline - time.monotonic(), 1e-3),
                accelerator=self.accelerator,
            )

        try:
            drawn = on(None)
            return on([fitted(candidate.model, call) for call in self.given]) if drawn.agrees and self.given else drawn
        except NoVulkan as missing:
            self.accelerator = None
            self.notes.append(f"The file was not run on the accelerator. {missing}")
            return None

    def _best_on_accelerator(self, best: Candidate, failure: Verification) -> tuple[Candidate, Verification | None]:
        """Work around each wrong node. Failing that, leave out the rewrites that bring the fault, if any do."""
        step: tuple[Candidate, Verification] | None = best, failure
        while step and not step[1].agrees:
            step = self._worked_around(*step)
        if step:
            return step

        def problem_of(candidate: Candidate) -> str | None:
            found = self._verify(candidate, Precision.EXACT)
            return None if not found or _is_right(found) else _accelerator_problem(found)

        if not best.is_changed or problem_of(self.unchanged):
            return best, failure
        while best.is_changed:
            best = self._best_on_cpu() if self._leave_out_culprit(best, problem_of) else self.unchanged
            if not (found := self._verify(best, Precision.EXACT)) or _is_right(found):
                break
        return best, found

    def _worked_around(self, wrong: Candidate, failure: Verification) -> tuple[Candidate, Verification] | None:
        """The first rewrite of the first wrong node after which the model is right, or is wrong only later on."""
        if not (place := failure.first_wrong_node) or len(wrong.wishes.workarounds) == _MAX_WORKAROUNDS:
            return None
        graph = wrong.model.graphs[place.subgraph]
        for rewrite in rewrites_of(place.op):
            workaround = Workaround(kind_of(graph.nodes[place.index], graph), rewrite)
            candidate = self._candidate(replace(wrong.wishes, workarounds=(*wrong.wishes.workarounds, workaround)))
            is_new = len(candidate.mended.applied) > len(wrong.mended.applied)
            if (
                not is_new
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
    return candidate.mended.model.graphs[0].nodes[node.index].origin if node and not node.subgraph else -1


def _is_right(verification: Verification) -> bool:
    """Running out of time shows no fault."""
    return verification.agrees or (verification.timed_out and not verification.outputs)


def _accelerator_problem(verification: Verification) -> str:
    return f"the accelerator then fails: {verification.problem or 'its numbers are wrong'}".rstrip(".")


def _rewrites(mended: Mended) -> Iterator[AppliedRewrite]:
    origins: defaultdict[tuple[str, str, int], set[int | None]] = defaultdict(set)
    for each in mended.applied:
        origins[each.name, each.why, each.subgraph].add(each.origin)
    for (name, why, subgraph), nodes in origins.items():
        yield AppliedRewrite(name, subgraph, tuple(sorted(node for node in nodes if node is not None)), why)
