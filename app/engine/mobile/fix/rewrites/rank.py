"""Computing the same at another rank: at most 4, as a GPU holds tensors, and just 4 where fewer are refused."""

from collections.abc import Hashable, Sequence
from itertools import groupby
from math import prod

from litesplit.engine.mobile.fix.editing.site import Site, require, resized
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.partition.delegates.conditions import COMPARISONS
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.schema import RESHAPING

_UNARY = (
    *("ABS", "CAST", "CEIL", "COS", "DEQUANTIZE", "ELU", "EXP", "FLOOR", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG"),
    *("LOGICAL_NOT", "LOGISTIC", "NEG", "QUANTIZE", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND", "RSQRT"),
    *("SIGN", "SIN", "SQRT", "SQUARE", "TANH"),
)
BROADCASTING = (
    *("ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "ATAN2"),
    *("LOGICAL_AND", "LOGICAL_OR", "RIGHT_SHIFT", "PRELU", "SELECT_V2", *COMPARISONS),
)
_REDUCTIONS = ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")


def at_rank_4(shape: Sequence[int], fill: int = 1) -> Shape:
    require(len(shape) <= MAX_RANK)
    return (*[fill] * (MAX_RANK - len(shape)), *shape)


def _runs(shape: Shape, kinds: Sequence[Hashable]) -> list[list[int]]:
    """The axes that are longer than 1, with neighbours of one kind together."""
    return [list(run) for _, run in groupby((axis for axis, n in enumerate(shape) if n != 1), kinds.__getitem__)]


def _merged(shape: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    return tuple(prod(shape[axis] for axis in group) for group in groups)


def _split_up(groups: list[list[int]]) -> list[list[int]]:
    """The groups, with axes parted again while a batch of 1 still fits. A GPU's textures are short along each axis."""
    while len(groups) < MAX_RANK - 1 and (joined := [i for i, group in enumerate(groups) if len(group) > 1]):
        last = joined[-1]
        groups = [*groups[:last], groups[last][:-1], groups[last][-1:], *groups[last + 1 :]]
    return groups


@rewrites(*RESHAPING, cost=Cost.NOTHING)
def plain_reshape(site: Site) -> int:
    """Any run of nodes that only change a shape is one RESHAPE to a constant shape."""
    is_plain = site.node.op == "RESHAPE" and all(site.tensor(x).is_constant for x in site.node.present_inputs[1:])
    is_idle = site.shape(site[0]) == site.shape(site.result)
    require(not is_plain or is_idle or site.source(site[0], *RESHAPING) is not None)
    return site.reshape(site[0], site.shape(site.result))


@rewrites(*BROADCASTING, cost=Cost.RESHAPES)
def equal_ranks(site: Site) -> int:
    """Operands of a lower rank are given the result's, so that the GPU lines up their axes as the CPU does."""
    rank = site.rank(site.result)
    operands = tuple(site.with_rank(x, rank) for x in site.node.present_inputs)
    require(rank <= MAX_RANK and operands != site.node.inputs)
    return site.again(*operands)


@rewrites(*_UNARY, *BROADCASTING, cost=Cost.RESHAPES)
def elementwise_at_rank_4(site: Site) -> int:
    """Neighbouring axes that every operand treats alike are merged, into a tensor of rank 4."""
    shape, operands = site.shape(site.result), site.node.present_inputs
    shapes = [(1,) * (len(shape) - site.rank(x)) + site.shape(x) for x in operands]
    groups = _split_up(_runs(shape, list(zip(*([n == 1 for n in each] for each in shapes), strict=True))))
    require(len(shape) != MAX_RANK or at_rank_4(_merged(shape, groups)) != shape)
    reshaped = [
        x if site.is_stored_scalar(x) else site.reshape(x, at_rank_4(_merged(own, groups)))
        for x, own in zip(operands, shapes, strict=True)
    ]
    return site.again(*reshaped, shape=at_rank_4(_merged(shape, groups)))


@rewrites(*BROADCASTING, cost=Cost.MANY_NODES)
def expand_operands(site: Site) -> int:
    """Operands are repeated to the result's shape, so that the operator need not broadcast."""
    shape = site.shape(site.result)
    # A condition broadcasts on every delegate.
    kept = site.node.inputs[: site.node.op == "SELECT_V2" and len(shape) <= MAX_RANK]
    operands = tuple(
        site.with_rank(x, len(shape)) if x in kept or site.is_stored_scalar(x) else site.tile(x, shape)
        for x in site.node.present_inputs
    )
    require(operands != site.node.inputs)
    return site.again(*operands)


@rewrites("TRANSPOSE", cost=Cost.RESHAPES)
def transpose_at_rank_4(site: Site) -> int:
    """Axes that move together are merged. More than four groups are moved one at a time."""
    x, shape = site[0], site.shape(site[0])
    require(len(shape) != MAX_RANK)
    present = [axis for axis, n in enumerate(shape) if n != 1]
    wanted = [axis for each in site.ints(site[1]) if (axis := site.axis(x, each)) in present]
    while present != wanted:
        places = [present.index(axis) for axis in wanted]
        shifts = {axis: place - i for i, (axis, place) in enumerate(zip(wanted, places, strict=True))}
        blocks = [list(run) for _, run in groupby(wanted, shifts.__getitem__)]
        if len(blocks) > MAX_RANK:
            # Bring the first block that is out of place forward, past all that lies in its way.
            done = len(blocks[0]) if places[0] == 0 else 0
            block = blocks[bool(done)]
            start = present.index(block[0])
            blocks = [
                each for each in (present[:done], block, present[done:start], present[start + len(block) :]) if each
            ]
        before = sorted(blocks, key=lambda block: present.index(block[0]))
        order = [*range(MAX_RANK - len(blocks)), *(MAX_RANK - len(blocks) + before.index(block) for block in blocks)]
        x = site.transpose(site.reshape(x, at_rank_4(_merged(shape, before))), order)
        present = [axis for block in blocks for axis in block]
    return x


@rewrites(*_REDUCTIONS, cost=Cost.RESHAPES)
def reduce_at_rank_4(site: Site) -> int:
    """Neighbouring axes that are all reduced or all kept are merged, into a tensor of rank 4."""
    shape = site.shape(site[0])
    axes = {site.axis(site[0], axis) for axis in site.ints(site[1])}
    groups = _split_up(_runs(shape, [axis in axes for axis in range(len(shape))]))
    merged = at_rank_4(_merged(shape, groups))
    reduced = [MAX_RANK - len(groups) + i for i, group in enumerate(groups) if group[0] in axes]
    if not reduced and merged[0] == 1:
        reduced = [0]
    require(reduced and (merged != shape or not site.options["keep_dims"] or reduced != site.ints(site[1])))
    result = [1 if axis in reduced else n for axis, n in enumerate(merged)]
    return site.again(site.reshape(site[0], merged), site.integers(reduced), shape=result, keep_dims=True)


@rewrites(*_REDUCTIONS)
def reduce_axis_by_axis(site: Site) -> int:
    """Axes that lie apart are reduced one after another."""
    x, shape = site[0], site.shape(site[0])
    axes = sorted({site.axis(x, axis) for axis in site.ints(site[1])})
    require(len(axes) > 1 and not site.tensor(x).quantization and (site.is_float(x) or site.node.op != "MEAN"))
    for axis in (axis for axis in axes if shape[axis] != 1):
        x = site.reduce(site.node.op, *site.around(site.reshape(x, shape), axis))
        shape = resized(shape, axis, 1)
    return x


@rewrites("CONCATENATION", cost=Cost.RESHAPES)
def concatenate_at_rank_4(site: Site) -> int:
    """The axes before and after the joined one are merged, and empty parts are left out."""
    axis = site.axis(site.result, site.options["axis"])
    parts = [site.around(x, axis) for x in site.node.present_inputs if site.shape(x)[axis]]
    require(parts and tuple(x for x, _ in parts) != site.node.inputs)
    first, place = parts[0]
    shape = resized(site.shape(first), place, site.shape(site.result)[axis])
    return site.again(*(x for x, _ in parts), shape=shape, axis=place)


@rewrites("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", cost=Cost.RESHAPES)
def rows_at_rank_4(site: Site) -> int:
    """The axes before the last are merged."""
    shape = site.shape(site[0])
    require(len(shape) > MAX_RANK or 0 < len(shape) < MAX_RANK)
    rows = (1, prod(shape[:-2]), *at_rank_4(shape[-2:])[2:])
    return site.again(site.reshape(site[0], rows), shape=rows)


@rewrites("CUMSUM", "ARG_MAX", "ARG_MIN", cost=Cost.RESHAPES)
def scan_at_rank_4(site: Site) -> int:
    """The axes before and after the operator's own are merged."""
    require(site.rank(site[0]) != MAX_RANK)
    x, axis = site.around(site[0], site.axis(site[0], site.ints(site[1])[0]))
    shape = site.shape(x)
    return site.again(
        x, site.integers(axis), shape=shape if site.node.op == "CUMSUM" else shape[:axis] + shape[axis + 1 :]
    )


@rewrites("PAD", "PADV2", "MIRROR_PAD", cost=Cost.RESHAPES)
def pad_at_rank_4(site: Site) -> int:
    """The tensor is padded at rank 4 with a batch of 1, one axis at a time if it has too many."""
    x, shape, fill = site[0], site.shape(site[0]), site.node.inputs[2:]
    amounts = site.array(site[1]).reshape(-1, 2).tolist()
    require(len(amounts) == len(shape) and (len(shape) != MAX_RANK or any(amounts[0]) or shape[0] != 1))
    if len(shape) < MAX_RANK:
        padding = site.integers([[0, 0]] * (MAX_RANK - len(shape)) + amounts)
        return site.again(site.reshape(x, at_rank_4(shape)), padding, *fill, shape=at_rank_4(site.shape(site.result)))
    for axis, pair in enumerate(amounts):
        if any(pair):
            x, place = site.around(site.reshape(x, shape), axis)
            shape = resized(shape, axis, shape[axis] + sum(pair))
            padding = site.integers([pair if each == place else [0, 0] for each in range(MAX_RANK)])
            x = site.again(x, padding, *fill, shape=resized(site.shape(x), place, shape[axis]))
    return x


@rewrites("TILE", cost=Cost.RESHAPES)
def tile_at_rank_4(site: Site) -> int:
    """The tensor is repeated along one axis at a time, with the others merged."""
    x, shape = site[0], site.shape(site[0])
    require(len(shape) != MAX_RANK or shape[0] != 1 or site.shape(site.result)[0] != 1)
    for axis, size in enumerate(site.shape(site.result)):
        if size != shape[axis]:
            x, place = site.around(site.reshape(x, shape), axis)
            x, shape = site.tile(x, resized(site.shape(x), place, size)), resized(shape, axis, size)
    return x
