"""Convolutions and matrix products, in the forms that a delegate has kernels for."""

from functools import partial, reduce
from math import prod

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Site, require
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.mobile.fix.rewrites.slicing import take
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.graph import ABSENT
from litesplit.engine.tflite.schema import Activation, Padding

_ACTIVATIONS = {Activation.RELU: "RELU", Activation.RELU6: "RELU6", Activation.RELU_N1_TO_1: "RELU_N1_TO_1"}


def _activated(site: Site, x: int) -> int:
    op = _ACTIVATIONS.get(site.options["fused_activation_function"])
    return site.apply(op, x) if op else x


@rewrites("TRANSPOSE_CONV", "CONCATENATION")
def split_activation(site: Site) -> int:
    """The fused activation becomes a node of its own."""
    require(site.options["fused_activation_function"] in _ACTIVATIONS)
    return _activated(site, site.again(*site.node.inputs, fused_activation_function=0))


@rewrites("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
def split_bias(site: Site) -> int:
    """A bias that is computed is added by a node of its own."""
    require(site.is_float(site[0], site[2]) and site.stored(site[2]) is None)
    x = site.again(site[0], site[1], site.constant(np.zeros(site.shape(site[2]))), fused_activation_function=0)
    return _activated(site, site.apply("ADD", x, site[2]))


@rewrites("FULLY_CONNECTED", cost=Cost.RESHAPES)
def dense_layer_on_rows(site: Site) -> int:
    """The layer's input is a matrix of rows, whatever its rank was."""
    units, depth = site.shape(site[1])
    rows = prod(site.shape(site[0])) // max(depth, 1)
    require(site.shape(site[0]) != (rows, depth))
    x = site.reshape(site[0], (rows, depth))
    return site.again(x, *site.node.inputs[1:], shape=(rows, units), keep_num_dims=False)


@rewrites("BATCH_MATMUL", cost=Cost.RESHAPES)
def product_at_rank_4(site: Site) -> int:
    """The batch axes are merged into one, and an operand that lacks some of them is repeated."""
    *batches, rows, columns = site.shape(site.result)
    ranks = {site.rank(x) for x in (site[0], site[1])}
    require(ranks != {MAX_RANK} or site.shape(site[0])[:-2] != site.shape(site[1])[:-2])

    def flattened(x: int) -> int:
        matrix = site.shape(x)[-2:]
        return site.reshape(site.tile(x, (*batches, *matrix)), (1, prod(batches), *matrix))

    require(site.stored(site[1]) is None or prod(site.shape(site[1])[:-2]) == prod(batches))
    return site.again(flattened(site[0]), flattened(site[1]), shape=(1, prod(batches), rows, columns))


def _swapped(site: Site, x: int) -> int:
    rank = site.rank(x)
    return site.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


@rewrites("BATCH_MATMUL")
def product_without_adjoints(site: Site) -> int:
    """An operand that the product reads transposed is transposed beforehand."""
    flags = site.options["adj_x"], site.options["adj_y"]
    require(any(flags))
    operands = (_swapped(site, site[position]) if flag else site[position] for position, flag in enumerate(flags))
    return site.again(*operands, adj_x=False, adj_y=False)


@rewrites("BATCH_MATMUL")
def product_as_dense_layer(site: Site) -> int:
    """A product with one stored matrix is a FULLY_CONNECTED."""
    require(site.is_float(site[0], site[1]) and site.stored(site[1]) is not None and not site.options["adj_x"])
    weights = site.reshape(site[1], site.shape(site[1])[-2:])
    weights = weights if site.options["adj_y"] else _swapped(site, weights)
    units, depth = site.shape(weights)
    rows = site.reshape(site[0], (prod(site.shape(site[0])[:-1]), depth))
    return site.emit("FULLY_CONNECTED", rows, weights, ABSENT, shape=(site.shape(rows)[0], units))


@rewrites("BATCH_MATMUL")
def constant_on_the_right(site: Site) -> int:
    """A product whose left operand is stored is computed transposed, with that operand on the right."""
    require(site.stored(site[0]) is not None and site.is_float(site[0], site[1]))
    left, right = (
        site[i] if site.options[flag] else _swapped(site, site[i]) for i, flag in ((1, "adj_y"), (0, "adj_x"))
    )
    *batches, rows, columns = site.shape(site.result)
    return _swapped(site, site.again(left, right, shape=(*batches, columns, rows), adj_x=False, adj_y=False))


@rewrites("FULLY_CONNECTED")
def dense_layer_as_product(site: Site) -> int:
    """A layer whose weights are computed is a BATCH_MATMUL."""
    require(site.is_float(site[0], site[1]) and site.stored(site[1]) is None)
    units, depth = site.shape(site[1])
    rows = site.reshape(site[0], (1, 1, prod(site.shape(site[0])) // max(depth, 1), depth))
    weights = _swapped(site, site.reshape(site[1], (1, 1, units, depth)))
    x = site.emit("BATCH_MATMUL", rows, weights, shape=(*site.shape(rows)[:-1], units))
    return _activated(site, site.apply("ADD", x, site[2]) if len(site.node.present_inputs) > 2 else x)


@rewrites("CONV_3D", cost=Cost.MANY_NODES)
def conv_3d_as_conv_2d(site: Site) -> int:
    """Each step of the filter's depth is a CONV_2D over the frames that it meets, and their results are added."""
    require(site.is_float(site[0]) and site.tensor(site[1]).is_constant)
    (batch, frames, *image), (_, depth, *result) = site.shape(site[0]), site.shape(site.result)
    filters = site.array(site[1])
    stride = site.options["stride_d"]
    dilation = site.options["dilation_d_factor"]
    x = site.reshape(site[0], (1, batch, frames, prod(image)))
    reach = (depth - 1) * stride + 1
    missing = max(reach + (len(filters) - 1) * dilation - frames, 0) if site.options["padding"] == Padding.SAME else 0
    if missing:
        amounts = site.integers([[0, 0], [0, 0], [missing // 2, missing - missing // 2], [0, 0]])
        x = site.emit("PAD", x, amounts, shape=(1, batch, frames + missing, prod(image)))
    names = ("padding", "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")
    bias = site.array(site[2]) if len(site.node.present_inputs) > 2 else np.zeros(result[-1])

    def convolved(tap: int) -> int:
        met = [range(1), range(batch), range(tap * dilation, tap * dilation + reach, stride), range(prod(image))]
        images = site.reshape(take(site, x, met), (batch * depth, *image))
        weights = site.constant(filters[tap].transpose(3, 0, 1, 2)), site.constant(bias * (tap == 0))
        options = {name: site.options[name] for name in names}
        return site.emit("CONV_2D", images, *weights, shape=(batch * depth, *result), **options)

    return _activated(site, reduce(partial(site.apply, "ADD"), map(convolved, range(len(filters)))))
