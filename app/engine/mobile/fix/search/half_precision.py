"""Choosing where the rewrites for fp16 go, from the ranges of a run on the CPU."""

from collections.abc import Collection, Container, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.mobile.comparison import FP16_MAX
from litesplit.engine.mobile.fix.editing.site import Declined, Draft, Site
from litesplit.engine.mobile.fix.rewrites.bounds import (
    clamp_mask_constant,
    floor_divisor,
    floor_logarithm,
    floor_masked_scores,
)
from litesplit.engine.mobile.fix.rewrites.norms import ROOTS, Norm, centre_before_scaling, norm_at, scale_rows_of_norm
from litesplit.engine.mobile.fix.rewrites.registry import Function, all_rewrites, rewrite_of
from litesplit.engine.mobile.fix.scaling import SCALE_INTO_RANGE, WHY_SCALED, scale_into_range
from litesplit.engine.mobile.fix.search.backtracking import Change, replace_nodes
from litesplit.engine.mobile.ranges.hazards import masked, near_zero_divisor, saturated
from litesplit.engine.mobile.ranges.measuring import FP16_MIN, Ranges, measure
from litesplit.engine.mobile.samples import SignatureCall, fitted
from litesplit.engine.tflite.graph import Graph, Node, Signature, TfliteModel

# Norms that are not at risk are rewritten only while the graph grows by less than this.
_MOST_GROWTH = 0.23
# At most what one norm gains, once `centre_before_scaling` has dropped what it can.
_NODES_FOR_A_NORM = 6


def is_for_fp16(name: str) -> bool:
    """Whether the rewrite of this name is one for fp16."""
    return name == SCALE_INTO_RANGE or any(each.name == name and each.for_fp16 for each in all_rewrites())


def made_safe(
    model: TfliteModel, unsettled: Sequence[Set[int]], calls: Sequence[SignatureCall], left_out: Collection[str]
) -> tuple[TfliteModel, list[Change]]:
    """The model with its signatures rewritten for fp16, on their calls or else on draws. Raises `ExecutionFault`."""
    changes = []
    for signature in {each.subgraph: each for each in model.entry_points}.values():
        own = [fitted(model, call) for call in calls if call.signature == signature.key]
        rewriter = _Fp16Rewriter(model, signature, set(unsettled[signature.subgraph]), left_out)
        rewriter.run(own)
        model = rewriter.model
        changes += rewriter.changes
    return model, changes


class _Fp16Rewriter:
    def __init__(self, model: TfliteModel, signature: Signature, unsettled: set[int], left_out: Container[str]) -> None:
        self.model = model
        self.signature = signature
        self.unsettled = unsettled
        self.left_out = left_out
        self.evaluator = Evaluator()
        self.changes: list[Change] = []

    @property
    def graph(self) -> Graph:
        return self.model.graphs[self.signature.subgraph]

    def run(self, calls: Sequence[SignatureCall]) -> None:
        most_nodes = (1 + _MOST_GROWTH) * (self.graph.origin_count or len(self.graph.nodes))
        ranges = measure(self.model, self.signature, calls).ranges
        masks = masked(self.graph, ranges)
        if SCALE_INTO_RANGE not in self.left_out:
            norms = self._norms()
            inner = (x for node, norm in norms.items() for x in (*norm.inner, *node.outputs[: norm.is_inverse]))
            draft = self._draft()
            if changed := scale_into_range(draft, ranges, {*masks, *saturated(self.graph), *inner}):
                self._take(draft, changed, SCALE_INTO_RANGE, WHY_SCALED)
                ranges = measure(self.model, self.signature, calls).ranges
        reading_masks = [node for node in self.graph.nodes if not masks.isdisjoint(node.inputs)]
        self._apply(floor_masked_scores, reading_masks)
        self._apply(clamp_mask_constant, reading_masks)
        norms = self._norms()
        room = int(most_nodes - len(self.graph.nodes)) // _NODES_FOR_A_NORM
        if self._apply(scale_rows_of_norm, set(_chosen_norms(norms, ranges, room))):
            self._apply(centre_before_scaling, set(self.graph.nodes))
        self._apply(floor_logarithm, set(self.graph.nodes))
        # Only the nodes that were there for the run have ranges.
        dividing = (node for node in ranges.graph.nodes if near_zero_divisor(node, ranges) is not None)
        self._apply(floor_divisor, {node for node in dividing if ranges[node.inputs[-1]].lowest >= 0})

    def _draft(self) -> Draft:
        subgraph = self.signature.subgraph
        return Draft(self.model, subgraph, unsettled=self.unsettled, masks=set(), evaluator=self.evaluator)

    def _norms(self) -> dict[Node, Norm]:
        """The norms that can be rewritten, by their roots."""
        draft, found = self._draft(), {}
        for node in self.graph.nodes if rewrite_of(scale_rows_of_norm).name not in self.left_out else ():
            if node.op in ROOTS:
                with suppress(Declined):
                    found[node] = norm_at(Site(draft, node))
            draft.append(node)
        return found

    def _apply(self, function: Function, chosen: Container[Node]) -> bool:
        rewrite, draft = rewrite_of(function), self._draft()
        if rewrite.name in self.left_out or not (matched := replace_nodes(draft, rewrite, chosen)):
            return False
        self._take(draft, matched, rewrite.name, rewrite.why)
        return True

    def _take(self, draft: Draft, changed: Sequence[Node], name: str, why: str) -> None:
        graphs = list(self.model.graphs)
        graphs[self.signature.subgraph] = draft.finished()
        self.model = replace(self.model, graphs=tuple(graphs))
        self.changes += (Change(name, why, subgraph=self.signature.subgraph, origin=node.origin) for node in changed)


def _chosen_norms(norms: dict[Node, Norm], ranges: Ranges, room: int) -> Iterator[Node]:
    """The norms that leave fp16 or come near it and, if there are any, as many others as there is room for.

    Where one input takes some norms there, another may take the rest.
    """
    peaks = {node: max(ranges[x].peak for x in norm.inner) for node, norm in norms.items()}
    at_risk = {node for node in norms if peaks[node] > FP16_MAX / 4 or ranges[node.inputs[0]].least < FP16_MIN}
    yield from at_risk
    others = sorted((node for node in norms if node not in at_risk), key=peaks.__getitem__, reverse=True)
    yield from others[: max(room - len(at_risk), 0)] if at_risk else ()
