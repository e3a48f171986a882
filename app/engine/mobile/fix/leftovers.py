"""What `fix` leaves in a target's way: in a fixed model, with remedies, and ahead of time for a model's advice."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from litesplit.engine.litert.description import describe
from litesplit.engine.litert.shapes import dynamic_inputs, with_input_shapes
from litesplit.engine.mobile.fix.model_rewrites import cut_tail, int64_ends
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.mobile.fix.search.obstacles import FAULTS, find_obstacles
from litesplit.engine.mobile.fix.search.pipeline import Strategy, rewrite_model
from litesplit.engine.options import Precision
from litesplit.engine.partition.causes import model_refusals
from litesplit.engine.partition.delegates.remedies import remedy_for
from litesplit.engine.partition.plan import MOBILE_TARGETS
from litesplit.engine.results.mobile import FAULTY, Leftover, Verification
from litesplit.engine.results.partitions import Advice, AdviceItem, PlanWarning, Report
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import NodeIndex, TfliteModel
from litesplit.engine.tflite.origins import numbered

_IN_FLOAT32 = "If the app asks the GPU for float32, pass --precision exact."
_ABOUT_RANKING = ("platform_tie", "largest_is_not_heaviest")
# Advice must come at once, so a larger model is not tried, and no loop is written out.
_MAX_NODES = 5000
_SLOW_REWRITES = ("unroll_loop",)
# What a static shape can end. Any other refusal of the delegate stays, and `fix` then changes nothing.
_SHAPE_BLOCKERS = ("dynamic_tensor", "prepare_fails")


def leftovers(
    model: TfliteModel,
    report: Report,
    options: FixOptions,
    verifications: Sequence[Verification],
    out_of_range: Sequence[PlanWarning],
) -> Iterator[Leftover]:
    """The report's warnings, the accelerator's faults and the refused nodes, by their places in the fixed `model`."""

    def leftover(subgraph: int, index: int | None, reason: str, remedy: str | None = None) -> Leftover:
        op = None if index is None else model.graphs[subgraph].nodes[index].op
        return Leftover(subgraph=subgraph, index=index, op=op, reason=reason, remedy=remedy)

    dynamic = [name for signature in model.entry_points for name in dynamic_inputs(model, signature)]
    shapes = f"Give a shape for {', '.join(map(repr, dynamic))}, with --shape." if dynamic else None
    for warning in report.warnings:
        if warning.code not in _ABOUT_RANKING:
            yield leftover(warning.subgraph, warning.node, warning.message, None if warning.code in FAULTS else shapes)
    if report.summary.whole and any(each.compiles and not each.whole for each in verifications):
        yield leftover(0, None, "The real accelerator leaves some node to the CPU, where litesplit predicts none.")
    for warning in *out_of_range, *(warning for each in verifications for warning in each.warnings):
        yield leftover(warning.subgraph, warning.node, warning.message, shapes or _IN_FLOAT32)
    for verification in (each for each in verifications if each.verdict in FAULTY and not each.warnings):
        if verification.precision is Precision.FP16 and not verification.problem:
            yield leftover(0, None, "It is wrong in fp16, though no overflow explains that.", _IN_FLOAT32)
            continue
        node = verification.first_wrong_node
        reason = "The accelerator gives wrong numbers, for no cause that is known."
        yield leftover(node.subgraph if node else 0, node.index if node else None, verification.problem or reason)
    target = MOBILE_TARGETS[options.target]
    obstacles = model_refusals(target.judge(numbered(model), target.defaults))
    cut = None if options.allow_io_changes else cut_tail(model, obstacles)
    in_tail = set(cut[2] if cut else ())
    can_narrow = not options.allow_io_changes and int64_ends(model)
    for (subgraph, index), refusal in sorted(obstacles.items()):
        if not report.subgraphs[subgraph].cpu_nodes:
            continue
        graph = model.graphs[subgraph]
        remedy = shapes or remedy_for(refusal, model)
        if can_narrow and any(tensor.dtype is DType.INT64 for tensor in graph.operands(graph.nodes[index])):
            remedy = "Pass --allow-io-changes, which makes int64 inputs and outputs int32."
        elif not subgraph and index in in_tail and not shapes:
            remedy = "Pass --allow-io-changes, which moves this tail into a second file."
        yield leftover(subgraph, index, refusal.reason, remedy)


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
