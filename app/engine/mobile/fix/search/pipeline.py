"""The order in which a model is rewritten: its shapes and interface, then its nodes, then its tail."""

from collections.abc import Callable, Collection, Hashable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.litert.normalize import normalize
from litesplit.engine.litert.shapes import settled, with_input_shapes
from litesplit.engine.mobile.fix.editing.site import Draft
from litesplit.engine.mobile.fix.model_rewrites import cut_tail, int64_ends, with_copied_outputs, with_int32_ends
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.mobile.fix.rewrites.registry import Rewrite
from litesplit.engine.mobile.fix.search.backtracking import Change, replace_nodes, rewrite_obstacles
from litesplit.engine.mobile.fix.search.half_precision import made_safe
from litesplit.engine.mobile.fix.search.obstacles import Obstacles, find_obstacles
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.partition.plan import MOBILE_TARGETS
from litesplit.engine.tflite.graph import NO_ORIGIN, Graph, Node, TfliteModel

FIX_SHAPES = "fix_shapes"
_NARROW_ENDS = "narrow_inputs_and_outputs"
_COPY_OUTPUTS = "copy_outputs"
_CUT_TAIL = "cut_tail"
_BRING_NEW_SHAPES = ("inline_composite", "inline_branch", "unroll_loop")
# A search starts with a clean slate, and so may find more in the last one's result.
_MAX_SEARCHES = 4
# Rewrites a model, whose tensors of unknown shape it is given.
_Step = Callable[[TfliteModel, Sequence[Set[int]]], tuple[TfliteModel, list[Change]]]


@dataclass(frozen=True, slots=True)
class _Workaround:
    """A rewrite for the nodes of a kind that the real accelerator got wrong, though no known fault explains it."""

    kind: Hashable
    rewrite: Rewrite


def _kind_of(node: Node, graph: Graph) -> Hashable:
    """What a node shares with its repeats in a network's other blocks."""
    return node.op, repr(node.options), *((tensor.dtype, tensor.shape) for tensor in graph.operands(node))


@dataclass(frozen=True, slots=True)
class Strategy:
    """What differs between the attempts of one `fix`."""

    # Whether to leave alone the nodes that the target refuses.
    only_wrong: bool = False
    workarounds: Sequence[_Workaround] = ()
    # Whether to rewrite for fp16 too, and the user's inputs, on which the ranges are then measured.
    for_fp16: bool = False
    calls: Sequence[SignatureCall] = ()

    def with_workaround(self, node: Node, graph: Graph, rewrite: Rewrite) -> "Strategy":
        return replace(self, workarounds=(*self.workarounds, _Workaround(_kind_of(node, graph), rewrite)))


@dataclass(frozen=True, slots=True)
class RewrittenModel:
    """A model as the rewrites leave it, neither written nor checked."""

    # Each node's origin is the node of the file that it stands for.
    model: TfliteModel
    changes: Sequence[Change] = ()
    tail: TfliteModel | None = None
    # The tensors of each subgraph whose shapes were not known to the search.
    unsettled: Sequence[Set[int]] = ()


def rewrite_model(
    model: TfliteModel, options: FixOptions, strategy: Strategy, left_out: Collection[str]
) -> RewrittenModel:
    """The model that the target takes most of. `left_out` names rewrites that must not be used."""
    target = MOBILE_TARGETS[options.target]

    def obstacles(model: TfliteModel, unsettled: Sequence[Set[int]]) -> Obstacles:
        found = find_obstacles(model, target, unsettled).items()
        return {index: refusal for index, refusal in found if not (strategy.only_wrong and refusal)}

    model, shapes = with_input_shapes(normalize(model), options.shapes)
    changes = []
    if shapes:
        fixed = ", ".join(f"{name} at {list(shape)}" for name, shape in shapes.items())
        batch = " A dynamic batch becomes 1." * bool(shapes.keys() - options.shapes.keys())
        changes.append(Change(FIX_SHAPES, f"A GPU needs static shapes, so this fixes {fixed}.{batch}"))
    model, unsettled = settled(model, must_fit=bool(options.shapes))
    if options.allow_io_changes and _NARROW_ENDS not in left_out and (names := int64_ends(model)):
        model, unsettled = settled(with_int32_ends(model))
        changes.append(Change(_NARROW_ENDS, f"A GPU holds no int64, so these are int32 now: {', '.join(names)}."))
    if _COPY_OUTPUTS not in left_out and (copied := with_copied_outputs(model, target)) is not model:
        model, unsettled = settled(copied)
        why = "An output that is an input too, or is listed twice, is given out as a MUL by 1, so that it is written."
        changes.append(Change(_COPY_OUTPUTS, why))
    steps: list[_Step | None] = [None]
    if strategy.for_fp16:
        steps.append(partial(made_safe, calls=strategy.calls, left_out=left_out))
    steps += (partial(_worked_around, workaround=x) for x in strategy.workarounds if x.rewrite.name not in left_out)
    for step in steps:
        if step:
            model, found = step(model, unsettled)
            changes += (each for each in found if each.origin != NO_ORIGIN)
        for _ in range(_MAX_SEARCHES):
            model, found = rewrite_obstacles(model, obstacles, unsettled, left_out)
            changes += (each for each in found if each.origin != NO_ORIGIN)
            if not found:
                break
            if any(each.name in _BRING_NEW_SHAPES for each in found):
                model, unsettled = settled(model)
    if options.allow_io_changes and _CUT_TAIL not in left_out and (cut := cut_tail(model, obstacles(model, unsettled))):
        head, tail, origins = cut
        why = "These nodes can never be delegated, or follow such a node, so they are a second file for the CPU."
        return RewrittenModel(head, [*changes, *(Change(_CUT_TAIL, why, origin=origin) for origin in origins)], tail)
    return RewrittenModel(model, changes, unsettled=unsettled)


def _worked_around(
    model: TfliteModel, unsettled: Sequence[Set[int]], workaround: _Workaround
) -> tuple[TfliteModel, list[Change]]:
    graphs = list(model.graphs)
    changes: list[Change] = []
    rewrite = workaround.rewrite
    why = f"The accelerator was seen to get such a node wrong. {rewrite.why}"
    for index, graph in enumerate(model.graphs):
        chosen = {node for node in graph.nodes if _kind_of(node, graph) == workaround.kind}
        draft = Draft(model, index, unsettled=set(unsettled[index]), masks=set(), evaluator=Evaluator())
        if matched := replace_nodes(draft, rewrite, chosen):
            graphs[index] = draft.finished()
            changes += (Change(rewrite.name, why, subgraph=index, origin=node.origin) for node in matched)
    return replace(model, graphs=tuple(graphs)), changes
