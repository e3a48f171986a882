"""Norms whose squares fp16 can hold, whatever the input is.

Layer, RMS, group and L2 norms all take the root of a mean of squares, so that root is what is matched and replaced.
"""

from dataclasses import dataclass
from math import ceil, log2, prod, sqrt

from litesplit.engine.mobile.fix.editing.site import Declined, Site, require
from litesplit.engine.mobile.fix.rewrites.registry import rewrites
from litesplit.engine.mobile.ranges.measuring import FP16_MIN
from litesplit.engine.tflite.graph import Node
from litesplit.engine.tflite.schema import RESHAPING, Activation

ROOTS = ("RSQRT", "SQRT", "POW")
# The largest value of a scaled row, whose square is a quarter of what fp16 holds. No row grows by more than this
# factor either, so that the inverse of its root fits too.
_TOP = 128.0
# The relative error that an epsilon may bring if it is not scaled with its row.
_EPSILON_ERROR = 2e-5


@dataclass(frozen=True, slots=True, kw_only=True)
class Norm:
    """A root of `factor * (mean(d ** 2) + epsilon)`, where `d` is `source`, less its `centre` if it has one."""

    source: int
    # A tensor, or True where the graph takes the mean of the squares less the square of the mean.
    centre: int | bool
    # Of the squares, as they are reduced along the axes.
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    factor: float
    epsilon: float
    # ADD, or MAXIMUM where the epsilon is a floor.
    epsilon_op: str
    is_inverse: bool
    # The tensors from the root's operand back to the squares.
    inner: tuple[int, ...]


def _writer(site: Site, x: int) -> Node:
    """The node that writes `x`. A fused RELU changes no sum of squares."""
    node = site.draft.writers.get(x)
    if not node or node.options.get("fused_activation_function", 0) not in (Activation.NONE, Activation.RELU):
        raise Declined
    return node


def scalar_operand(site: Site, node: Node) -> tuple[int, float] | None:
    """The node's computed operand and its one stored number. That is the second one, unless they commute."""
    pairs = [node.inputs, node.inputs[::-1]] if node.op in ("ADD", "MUL", "MAXIMUM") else [node.inputs]
    return next(((x, value) for x, y in pairs if (value := site.scalar(y)) is not None), None)


def _squared(site: Site, x: int, inner: list[int]) -> tuple[int, int | bool]:
    """The tensor of which `x` holds the squares, and what is subtracted from it first."""
    inner.append(x)
    node = _writer(site, x)
    if node.op in RESHAPING:
        return _squared(site, node.inputs[0], inner)
    if node.op == "SQUARED_DIFFERENCE":
        return node.inputs[0], node.inputs[1]
    is_product = node.op == "MUL" and len({site.unreshaped(each) for each in node.inputs}) == 1
    require(node.op == "SQUARE" or is_product or (node.op == "POW" and site.scalar(node.inputs[1]) == 2))
    require(site.tensor(node.inputs[0]).size == site.tensor(x).size)
    source = site.source(node.inputs[0], "ABS")
    return node.inputs[0] if source is None else source, False


def _axes(site: Site, reduction: Node) -> tuple[int, ...]:
    x = reduction.inputs[0]
    axes = {site.axis(x, axis) for axis in site.ints(reduction.inputs[1])}
    return tuple(sorted(axis for axis in axes if site.shape(x)[axis] > 1))


def _variance_of(site: Site, difference: Node, inner: list[int]) -> Node:
    """The first MEAN of `mean(x ** 2) - mean(x) ** 2`."""
    inner += (difference.inputs[0], of_squares := site.unreshaped(difference.inputs[0]))
    first = _writer(site, of_squares)
    mean, centre = _squared(site, difference.inputs[1], inner)
    second = _writer(site, site.unreshaped(mean))
    require(first.op == second.op == "MEAN" and centre is False)
    require(site.shape(difference.inputs[0]) == site.shape(difference.inputs[1]))
    source, centre = _squared(site, first.inputs[0], [])
    require(centre is False and site.unreshaped(source) == site.unreshaped(second.inputs[0]))
    require(site.shape(first.inputs[0]) == site.shape(second.inputs[0]) and _axes(site, first) == _axes(site, second))
    return first


def norm_at(site: Site) -> Norm:
    """The norm that ends in this root. Raises `Declined`."""
    power = {"RSQRT": -0.5, "SQRT": 0.5}.get(site.node.op) or site.scalar(site[1])
    require(power in (0.5, -0.5) and site.is_float(site[0]))
    factor, epsilon, epsilon_op = 1.0, 0.0, "MAXIMUM"
    inner = [site[0]]
    while (node := _writer(site, inner[-1])).op not in ("MEAN", "SUM", "SUB"):
        if node.op in (*RESHAPING, "RELU"):
            inner.append(node.inputs[0])
            continue
        if node.op not in ("ADD", "MAXIMUM", "MUL", "DIV") or not (operands := scalar_operand(site, node)):
            raise Declined
        x, value = operands
        inner.append(x)
        if node.op in ("MUL", "DIV"):
            require(value > 0)
            factor *= value if node.op == "MUL" else 1 / value
        elif value:
            require(value > 0 and not epsilon)
            epsilon, epsilon_op = value * factor, node.op
    reduction = _variance_of(site, node, inner) if node.op == "SUB" else node
    source, centre = _squared(site, reduction.inputs[0], inner)
    shape, axes = site.shape(reduction.inputs[0]), _axes(site, reduction)
    require(axes)
    factor *= prod(shape[axis] for axis in axes) if reduction.op == "SUM" else 1
    return Norm(
        source=source,
        centre=True if node.op == "SUB" else centre,
        shape=shape,
        axes=axes,
        factor=factor,
        epsilon=epsilon / factor,
        epsilon_op=epsilon_op,
        is_inverse=power == -0.5,
        inner=tuple(inner),
    )


@rewrites(*ROOTS, for_fp16=True)
def scale_rows_of_norm(site: Site) -> int:
    """Each row of a norm is scaled by its own largest value before it is squared, which holds for every input."""
    norm = norm_at(site)
    if isinstance(norm.centre, bool):
        rows = site.reshape(norm.source, norm.shape)
        rows = site.apply("SUB", rows, site.reduce("MEAN", rows, *norm.axes)) if norm.centre else rows
    else:
        rows = site.reshape(site.apply("SUB", norm.source, norm.centre), norm.shape)
    # Small rows all grow by one factor, which makes the epsilon a normal number of fp16.
    growth = min(2.0 ** max(ceil(log2(FP16_MIN / norm.epsilon) / 2), 0), _TOP) if norm.epsilon else _TOP
    largest = site.reduce("REDUCE_MAX", site.apply("ABS", rows), *norm.axes)
    scale = site.apply("DIV", _TOP, site.apply("MAXIMUM", largest, _TOP / growth))
    scaled = site.apply("MUL", rows, scale)
    mean = site.reduce("MEAN", site.apply("MUL", scaled, scaled), *norm.axes)
    epsilon = norm.epsilon * growth**2
    # In a row that grew by less, one value is `_TOP`, so the mean is at least this.
    least_mean = _TOP**2 / prod(norm.shape[axis] for axis in norm.axes)
    if epsilon / least_mean / 2 > _EPSILON_ERROR:
        root = site.apply("MUL", scale, sqrt(norm.epsilon))
        mean = site.apply(norm.epsilon_op, mean, site.apply("MUL", root, root))
    elif epsilon >= FP16_MIN:
        mean = site.apply(norm.epsilon_op, mean, epsilon)
    elif norm.epsilon or norm.is_inverse:
        mean = site.apply("MAXIMUM", mean, FP16_MIN)
    if norm.is_inverse:
        root = site.apply("MUL", site.apply("RSQRT", mean), scale)
    else:
        root = site.apply("DIV", site.apply("SQRT", mean), scale)
    rest = norm.factor ** (-0.5 if norm.is_inverse else 0.5)
    return root if abs(rest - 1) < 1e-6 else site.apply("MUL", root, rest)


@rewrites("ADD", for_fp16=True)
def centre_before_scaling(site: Site) -> int:
    """A layer norm subtracts its mean first, in place of adding two large products that cancel."""
    for scaled, shift in site.node.inputs, site.node.inputs[::-1]:
        product, offset = site.draft.writers.get(scaled), site.draft.writers.get(site.unreshaped(shift))
        if product and offset and (product.op, offset.op) == ("MUL", "SUB"):
            return _centred(site, product, offset, shift)
    raise Declined


def _centred(site: Site, product: Node, offset: Node, shift: int) -> int:
    """`(x - mean) * gain + bias`, from the nodes of `x * gain` and of `bias - mean * gain`, which is `shift`."""
    bias, moved = offset.inputs[0], _writer(site, offset.inputs[1])
    require(moved.op == "MUL" and site.is_float(site.result))
    require(not any(node.options["fused_activation_function"] for node in (site.node, product, offset, moved)))
    pairs = ((a, b) for a in (product.inputs, product.inputs[::-1]) for b in (moved.inputs, moved.inputs[::-1]))
    for (x, gain), (mean, same_gain) in pairs:
        if site.unreshaped(gain) != site.unreshaped(same_gain) or site.source(site.unreshaped(mean), "MEAN") is None:
            continue
        shape = site.shape(mean)
        if shift == offset.outputs[0]:
            require(site.shape(gain) == site.shape(same_gain))
        else:
            require(shape == site.shape(same_gain) and site.scalar(bias) is not None)
            require((shape := site.shape(shift)) == site.shape(gain))
        result = site.apply("MUL", _difference(site, x, mean, shape), gain)
        return result if site.scalar(bias) == 0 else site.apply("ADD", result, bias)
    raise Declined


def _difference(site: Site, x: int, mean: int, shape: tuple[int, ...]) -> int:
    """`x` less the mean in that shape. The norm's own SUB is used if it has one."""
    for node in (site.draft.original.nodes[position] for position in site.draft.readers[x]):
        if node.op == "SUB" and node.outputs[0] in site.draft.writers and not node.options["fused_activation_function"]:
            first, second = node.inputs
            if first == x and site.unreshaped(second) == site.unreshaped(mean) and site.shape(second) == shape:
                return node.outputs[0]
    return site.apply("SUB", x, site.reshape(mean, shape))
