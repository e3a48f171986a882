"""Choosing where the rewrites for fp16 go, from the ranges of a run on the CPU."""

from collections.abc import Collection, Container, Sequence, Set
from contextlib import suppress
from dataclasses import replace

import numpy as np

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.mobile.comparison import FP16_MAX
from litesplit.engine.mobile.fix.editing.site import Declined, Draft, Site
from litesplit.engine.mobile.fix.large_channels import ADD_LARGE_CHANNELS_LAST, large_channel_rewrite
from litesplit.engine.mobile.fix.rewrites.bounds import (
    clamp_mask_constant,
    floor_divisor,
    floor_logarithm,
    floor_masked_scores,
)
from litesplit.engine.mobile.fix.rewrites.norms import ROOTS, Norm, centre_before_scaling, norm_at, scale_rows_of_norm
from litesplit.engine.mobile.fix.rewrites.registry import Function, Rewrite, all_rewrites, rewrite_of
from litesplit.engine.mobile.fix.scaling import SCALE_INTO_RANGE, WHY_SCALED, scale_into_range
from litesplit.engine.mobile.fix.search.backtracking import Change, replace_nodes
from litesplit.engine.mobile.ranges.hazards import FP16_LOST, masked, saturated
from litesplit.engine.mobile.ranges.measuring import Ranges, measure
from litesplit.engine.mobile.samples import SignatureCall, fitted
from litesplit.engine.tflite.graph import Graph, Node, Signature, TfliteModel

# Norms that are not at risk are rewritten only while the graph grows by less than this.
_MOST_GROWTH = 0.23


def is_for_fp16(name: str) -> bool:
    """Whether the rewrite of this name is one for fp16."""
    return name in (SCALE_INTO_RANGE, ADD_LARGE_CHANNELS_LAST, *(each.name for each in all_rewrites() if each.for_fp16))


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


def _roots_of_little(ranges: Ranges) -> list[Node]:
    """The inverse roots whose operands came nearer to 0 than fp16 can."""
    return [node for node in ranges.graph.nodes if node.op == "RSQRT" and ranges[node.inputs[0]].least < FP16_LOST]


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
            floored = (node.outputs[0] for node in _roots_of_little(ranges))
            harmless = (x for x in saturated(self.graph, ranges) if x in ranges and ranges[x].nears_fp16_max)
            draft = self._draft()
            if changed := scale_into_range(draft, ranges, {*masks, *harmless, *inner, *floored}):
                self._take(draft, changed, SCALE_INTO_RANGE, WHY_SCALED)
                ranges = measure(self.model, self.signature, calls).ranges
        self._apply(floor_masked_scores, {node for node in self.graph.nodes if not masks.isdisjoint(node.inputs)})
        self._apply(clamp_mask_constant, {node for node in self.graph.nodes if not masks.isdisjoint(node.outputs)})
        for node in ranges.last_layers:
            if rewrite := large_channel_rewrite(ranges.channel_sizes.get(node.inputs[0], np.zeros(0))):
                self._apply(rewrite, [node])
        self._apply(floor_logarithm, set(self.graph.nodes))
        self._rewrite_norms(ranges, most_nodes)
        dividing = (node for node in ranges.graph.nodes if node.op == "DIV" and ranges[node.inputs[1]].lowest >= 0)
        self._apply(floor_divisor, {*dividing, *_roots_of_little(ranges)})

    def _rewrite_norms(self, ranges: Ranges, most_nodes: float) -> None:
        """Rewrite the norms that leave fp16 or come near it and, if there are any, the others that there is room for.

        Where one input takes some norms there, another may take the rest.
        """
        peaks = {node: max(ranges[x].peak for x in norm.inner) for node, norm in self._norms().items()}
        at_risk = [x for x, peak in peaks.items() if peak > FP16_MAX / 4 or ranges[x.inputs[0]].least < FP16_LOST]
        if not at_risk:
            return
        ranked = at_risk + sorted(peaks.keys() - at_risk, key=lambda node: (-peaks[node], node.outputs))
        model, changes, nodes = self.model, list(self.changes), len(self.graph.nodes)
        self._scale_norms(ranked)
        if len(self.graph.nodes) > max(most_nodes, nodes):
            count = int(len(ranked) * (most_nodes - nodes) / (len(self.graph.nodes) - nodes))
            self.model, self.changes = model, changes
            self._scale_norms(ranked[: max(count, len(at_risk))])

    def _scale_norms(self, roots: Collection[Node]) -> None:
        self._apply(scale_rows_of_norm, set(roots))
        self._apply(centre_before_scaling, set(self.graph.nodes))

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

    def _apply(self, rewrite: Rewrite | Function, chosen: Container[Node]) -> None:
        rewrite = rewrite if isinstance(rewrite, Rewrite) else rewrite_of(rewrite)
        draft = self._draft()
        if rewrite.name not in self.left_out and (matched := replace_nodes(draft, rewrite, chosen)):
            self._take(draft, matched, rewrite.name, rewrite.why)

    def _take(self, draft: Draft, changed: Sequence[Node], name: str, why: str) -> None:
        graphs = list(self.model.graphs)
        graphs[self.signature.subgraph] = draft.finished()
        self.model = replace(self.model, graphs=tuple(graphs))
        self.changes += (Change(name, why, subgraph=self.signature.subgraph, origin=node.origin) for node in changed)
