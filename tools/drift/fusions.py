"""Random chains of the nodes that the accelerator merges, with inner tensors that are outputs or are read twice."""

from collections.abc import Callable
from itertools import count

import numpy as np

from tools.drift.draft import Draft, Unfit, require
from tools.drift.graphs import Case, finish
from tools.drift.recipes import RECIPES

_FUSIBLE = [
    "ADD",
    "ADD",
    "MUL",
    "MUL",
    "SUB",
    "RELU",
    "TANH",
    "LOGISTIC",
    "CONV_2D",
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "TRANSPOSE_CONV",
    "FULLY_CONNECTED",
    "AVERAGE_POOL_2D",
    "MAX_POOL_2D",
    "MEAN",
    "SUM",
    "RESHAPE",
    "RESHAPE",
    "TRANSPOSE",
    "CONCATENATION",
    "SLICE",
    "SOFTMAX",
    "RESIZE_BILINEAR",
]


def _pad(net: Draft, x: int) -> int:
    """Padding of the height and width, or after the channels, which are the two kinds that are merged."""
    require(len(shape := net.shape(x)) == 4)
    sides = [[net.between(0, 1), net.between(0, 2)] for _ in "hw"]
    amounts = [[0, 0], *sides, [0, 0]] if net.chance(0.7) else [[0, 0], [0, 0], [0, 0], [0, net.pick(1, 4)]]
    fill = [net.constant(net.pick(0, 1.5, -0.5, -100))] if net.chance(0.3) else []
    padded = [length + sum(pair) for length, pair in zip(shape, amounts, strict=True)]
    return net.op("PADV2" if fill else "PAD", x, net.integers(amounts), *fill, shape=padded)


def _join_zeros(net: Draft, x: int) -> int:
    axis, shape = net.axis(len(net.shape(x))), list(net.shape(x))
    shape[axis] = net.pick(1, 4)
    parts = net.random.sample([x, net.constant(np.zeros(shape))], 2)
    shape[axis] += net.shape(x)[axis]
    return net.emit("CONCATENATION", parts, x, shape, axis=axis)


def _with_channel_constant(net: Draft, x: int) -> int:
    constant = net.like(x, net.pick((), net.shape(x)[-1:]), constant=1)
    return net.emit(net.pick("ADD", "MUL"), net.random.sample([x, constant], 2), x, net.shape(x))


def _with_earlier_tensor(net: Draft, x: int) -> int:
    """An elementwise node of two runtime tensors of one shape, as in a residual connection."""
    earlier = [*net.inputs, *(node.outputs[0] for node in net.nodes)]
    others = [index for index in earlier if index != x and net.shape(index) == net.shape(x)]
    other = net.pick(*others) if others and net.chance(0.8) else net.like(x, constant=0)
    return net.op(net.pick("ADD", "ADD", "MUL", "SUB"), *net.random.sample([x, other], 2))


_STEPS: tuple[Callable[[Draft, int], int], ...] = (
    _pad,
    _pad,
    _join_zeros,
    *[_with_channel_constant, _with_earlier_tensor] * 2,
)


def generate_fusible(seed: int) -> Case:
    """The model of this seed: two to five steps."""
    for attempt in count():
        net = Draft(f"fusible/{seed}/{attempt}", plain=True)
        try:
            return finish(net, seed, _chain(net))
        except Unfit:
            continue
    raise AssertionError


def _chain(net: Draft) -> list[int]:
    results = [net.operand(net.lengths(net.pick(2, 3, 4, 4, 4, 4)), constant=0)]
    for _ in range(net.between(2, 5)):
        x, op = results[-1] if net.chance(0.9) else net.pick(*results), net.pick(*_FUSIBLE)
        require(0 < net.tensors[x].size < 20_000 and 0 < len(net.shape(x)) <= 4)
        results.append(net.pick(*_STEPS)(net, x) if net.chance(0.4) else RECIPES[op].apply(net, op, x))
    read = {index for node in net.nodes for index in node.inputs}
    return [index for index in results[1:] if index not in read or net.chance(0.2)]
