"""Which causes in a model's advice `fix` removes, found by rewriting the model without writing or checking it."""

from collections.abc import Set
from dataclasses import replace

from litesplit.engine.litert.description import describe
from litesplit.engine.litert.shapes import dynamic_inputs, with_input_shapes
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.mobile.fix.search.obstacles import find_obstacles
from litesplit.engine.mobile.fix.search.pipeline import Strategy, rewrite_model
from litesplit.engine.partition.plan import MOBILE_TARGETS
from litesplit.engine.results.partitions import Advice, AdviceItem
from litesplit.engine.tflite.graph import NodeIndex, TfliteModel

# Advice must come at once, so a larger model is not tried, and no loop is written out.
_MAX_NODES = 5000
_SLOW_REWRITES = ("unroll_loop",)
# What a static shape can end. Any other refusal of the delegate stays, and `fix` then changes nothing.
_SHAPE_BLOCKERS = ("dynamic_tensor", "prepare_fails")


def unfixed_nodes(model: TfliteModel, target: str) -> set[NodeIndex] | None:
    """The file's nodes that stay in the target's way after `fix` with no flags. None if that is not found out."""
    shaped, _ = with_input_shapes(model, {})
    is_dynamic = any(dynamic_inputs(shaped, signature) for signature in shaped.entry_points)
    if is_dynamic or sum(len(graph.nodes) for graph in model.graphs) > _MAX_NODES:
        return None
    if any(signature.problem for signature in describe(model).signatures):
        return None
    rewritten = rewrite_model(model, FixOptions(target=target), Strategy(), _SLOW_REWRITES)
    left = find_obstacles(rewritten.model, MOBILE_TARGETS[target], rewritten.unsettled)
    return {(graph, rewritten.model.graphs[graph].nodes[node].origin) for graph, node in left}


def with_fixability(advice: Advice, blockers: Set[str], unfixed: Set[NodeIndex]) -> Advice:
    """The advice, with each cause marked as fixable or not. `blockers` are the codes that refuse the delegate."""

    def is_fixed(item: AdviceItem) -> bool:
        return unfixed.isdisjoint((node.subgraph, node.index) for node in item.nodes)

    stay = (item for item in advice.advice if item.cause in blockers)
    applies = all(item.cause in _SHAPE_BLOCKERS and is_fixed(item) for item in stay)
    items = (
        replace(item, fixable=applies and is_fixed(item))
        if item.nodes and all(node.op != "WHILE" for node in item.nodes)
        else item
        for item in advice.advice
    )
    return replace(advice, advice=tuple(items))
