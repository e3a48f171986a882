"""From a model to the one that a target takes most of: shapes first, then the search, then the interface."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field

from litesplit.engine.litert.normalize import normalize
from litesplit.engine.litert.shapes import settled, with_input_shapes
from litesplit.engine.mobile.fix.search.interface import cut_tail, int64_ends, with_int32_ends
from litesplit.engine.mobile.fix.search.obstacles import Obstacle, find_obstacles
from litesplit.engine.mobile.fix.search.outputs import with_copied_outputs
from litesplit.engine.mobile.fix.search.search import Applied, rewrite_obstacles
from litesplit.engine.mobile.fix.search.workarounds import Workaround, worked_around
from litesplit.engine.partition.plan import Target
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import NO_ORIGIN, NodeIndex, TfliteModel

FIX_SHAPES, NARROW_ENDS, CUT_TAIL = "fix_shapes", "narrow_inputs_and_outputs", "cut_tail"
COPY_OUTPUTS = "copy_outputs"
_BRING_NEW_SHAPES = ("inline_composite", "inline_branch", "unroll_loop")
# A search starts with a clean slate, and so may find more in the last one's result.
_MAX_SEARCHES = 4


@dataclass(frozen=True, slots=True)
class Wishes:
    target: Target
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    allow_io_changes: bool = False
    # Whether to leave alone the nodes that the target refuses.
    only_wrong: bool = False
    workarounds: Sequence[Workaround] = ()


@dataclass(frozen=True, slots=True)
class FixResult:
    # Each node's origin is the node of the file that it stands for.
    model: TfliteModel
    tail: TfliteModel | None
    applied: Sequence[Applied]
    # The tensors of each subgraph whose shapes were not known to the search.
    unsettled: Sequence[Set[int]] = ()


def mend(model: TfliteModel, wishes: Wishes, left_out: Collection[str] = ()) -> FixResult:
    """The rewritten model, unchecked. `left_out` names rewrites that must not be used."""

    def obstacles(model: TfliteModel, unsettled: Sequence[Set[int]]) -> dict[NodeIndex, Obstacle]:
        found = find_obstacles(model, wishes.target, unsettled).items()
        return {index: obstacle for index, obstacle in found if not (wishes.only_wrong and obstacle.refusal)}

    model, shapes = with_input_shapes(normalize(model), wishes.shapes)
    applied = []
    if shapes:
        fixed = ", ".join(f"{name} at {list(shape)}" for name, shape in shapes.items())
        batch = " A dynamic batch becomes 1." * bool(shapes.keys() - wishes.shapes.keys())
        applied.append(Applied(FIX_SHAPES, f"A GPU needs static shapes, so this fixes {fixed}.{batch}", 0, None))
    model, unsettled = settled(model, must_fit=bool(wishes.shapes))
    if wishes.allow_io_changes and NARROW_ENDS not in left_out and (names := int64_ends(model)):
        model, unsettled = settled(with_int32_ends(model))
        applied.append(
            Applied(NARROW_ENDS, f"A GPU holds no int64, so these are int32 now: {', '.join(names)}.", 0, None)
        )
    if COPY_OUTPUTS not in left_out and (copied := with_copied_outputs(model, wishes.target)):
        model, unsettled = settled(copied)
        why = "An output that is an input too, or is listed twice, is given out as a MUL by 1, so that it is written."
        applied.append(Applied(COPY_OUTPUTS, why, 0, None))
    for workaround in None, *wishes.workarounds:
        if workaround and workaround.rewrite.name not in left_out:
            model, found = worked_around(model, unsettled, workaround)
            applied += found
        for _ in range(_MAX_SEARCHES):
            model, found = rewrite_obstacles(model, obstacles, unsettled, left_out)
            applied += (each for each in found if each.origin != NO_ORIGIN)
            if not found:
                break
            if any(each.name in _BRING_NEW_SHAPES for each in found):
                model, unsettled = settled(model)
    if wishes.allow_io_changes and CUT_TAIL not in left_out:
        left = {position for subgraph, position in obstacles(model, unsettled) if not subgraph}
        if cut := cut_tail(model, left):
            head, tail, origins = cut
            why = "These nodes can never be delegated, or follow such a node, so they are a second file for the CPU."
            return FixResult(head, tail, [*applied, *(Applied(CUT_TAIL, why, 0, origin) for origin in origins)])
    return FixResult(model, None, applied, unsettled)
