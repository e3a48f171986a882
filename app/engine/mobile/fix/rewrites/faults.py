"""Nodes that the accelerator claims and computes wrongly, in forms that it gets right."""

from dataclasses import replace
from functools import partial, reduce
from math import prod

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Site, require, resized
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.partition.delegates.conditions import CHANNEL_GROUP
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.schema import Activation, Padding

_INTEGER_RANGES = {Activation.RELU: (0, None), Activation.RELU_N1_TO_1: (-1, 1), Activation.RELU6: (0, 6)}
_MAX_POWER = 16
_MAX_GROUPS = 32


@rewrites("TRANSPOSE_CONV", only_if_wrong=True)
def crop_transposed_convolution(site: Site) -> int:
    """The convolution is computed with no padding, and its result is sliced."""
    require(site.options["padding"] == Padding.SAME)
    wanted, source, window = site.shape(site.result), site.shape(site[2]), site.shape(site[1])
    full = list(wanted)
    starts = {}
    for axis, stride in (1, site.options["stride_h"]), (2, site.options["stride_w"]):
        starts[axis] = max(window[axis] - 1 - (wanted[axis] - 1) % stride, 0) // 2
        full[axis] = max((source[axis] - 1) * stride + window[axis], starts[axis] + wanted[axis])
    x = site.again(site.integers(full), *site.node.inputs[1:], shape=full, padding=Padding.VALID)
    return site.emit("SLICE", x, site.integers([0, starts[1], starts[2], 0]), site.integers(wanted), shape=wanted)


@rewrites("CONV_2D", only_if_wrong=True)
def stride_in_a_pool(site: Site) -> int:
    """A 1x1 pool takes the stride of a 1x1 convolution."""
    strides = {name: site.options[name] for name in ("stride_h", "stride_w")}
    require(site.shape(site[1])[1:3] == (1, 1) and max(strides.values()) > 1)
    # LiteRT quantises a float input by its range, which leaving pixels out would change.
    require(not site.is_float(site[0]))
    shape = (*site.shape(site.result)[:3], site.shape(site[0])[3])
    x = site.emit("MAX_POOL_2D", site[0], shape=shape, filter_height=1, filter_width=1, **strides)
    return site.again(x, *site.node.inputs[1:], stride_h=1, stride_w=1)


@rewrites("CONV_2D", cost=Cost.MANY_NODES, only_if_wrong=True)
def widen_window(site: Site) -> int:
    """A 1x1 window of int8 gains a column of zeros, so that it is not taken for a fully connected layer."""
    weights = site.tensor(site[1])
    require(weights.is_constant and weights.dtype is DType.INT8 and weights.shape[1:3] == (1, 1))
    require(weights.quantization and not weights.quantization.zero_point.any())
    wider = np.pad(site.array(site[1]), [(0, 0), (0, 0), (0, 1), (0, 0)])
    stored = site.constant(wider, DType.INT8, quantization=weights.quantization)
    return site.again(site[0], stored, *site.node.inputs[2:], padding=Padding.SAME, dilation_w_factor=1)


@rewrites("CONV_2D", only_if_wrong=True)
def convolution_for_each_group(site: Site) -> int:
    """Each group of computed weights is a convolution of its own."""
    require(site.is_float(site[0], site[1], site[2]) and site.stored(site[1]) is None)
    filters, *_, depth = site.shape(site[1])
    groups = site.shape(site[0])[3] // depth
    require(1 < groups <= _MAX_GROUPS)
    width = filters // groups
    parts = []
    for group in range(groups):
        x = site.slice(site[0], 3, group * depth, (group + 1) * depth)
        weights, bias = (site.slice(each, 0, group * width, (group + 1) * width) for each in (site[1], site[2]))
        parts.append(site.again(x, weights, bias, shape=resized(site.shape(site.result), 3, width)))
    return site.concatenate(parts, 3)


@rewrites("DEPTHWISE_CONV_2D", only_if_wrong=True)
def repeat_channels(site: Site) -> int:
    """Each channel is repeated beforehand, in place of a depth multiplier."""
    *positions, channels = site.shape(site[0])
    multiplier = site.shape(site[1])[3] // channels
    require(multiplier > 1)
    column = site.reshape(site[0], (1, prod(positions), channels, 1))
    repeated = site.tile(column, resized(site.shape(column), 3, multiplier))
    x = site.reshape(repeated, (*positions, channels * multiplier))
    return site.again(x, *site.node.inputs[1:], depth_multiplier=1)


@rewrites("POW", only_if_wrong=True)
def power_as_products(site: Site) -> int:
    """A whole power is repeated multiplication, which a negative base allows."""
    require(site.is_float(site[0]) and (exponent := site.array(site[1])).size == 1)
    power = float(exponent.item())
    require(power.is_integer() and 0 < abs(power) <= _MAX_POWER)
    product = reduce(partial(site.apply, "MUL"), [site[0]] * int(abs(power)))
    return product if power > 0 else site.apply("DIV", 1.0, product)


@rewrites("ADD", "SUB", "MUL", "DIV", only_if_wrong=True)
def clamp_integers_apart(site: Site) -> int:
    """A fused activation on int32 is a MAXIMUM and a MINIMUM."""
    require(site.dtype(site.result) is DType.INT32 and site.options["fused_activation_function"] in _INTEGER_RANGES)
    lowest, highest = _INTEGER_RANGES[site.options["fused_activation_function"]]
    x = site.apply("MAXIMUM", site.again(*site.node.inputs, fused_activation_function=0), site.integers(lowest))
    return x if highest is None else site.apply("MINIMUM", x, site.integers(highest))


@rewrites("SUB", "DIV", "FLOOR_DIV", "FLOOR_MOD", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", only_if_wrong=True)
def compute_first_operand(site: Site) -> int:
    """A constant first operand of int32 is added to the other times 0, so that it is a tensor like any other."""
    require(site.dtype(site[0]) is DType.INT32 and site.stored(site[0]) is not None and site.stored(site[1]) is None)
    return site.again(site.apply("ADD", site.apply("MUL", site[1], site.integers(0)), site[0]), site[1])


@rewrites("ARG_MAX", only_if_wrong=True)
def arg_max_of_inner_axis(site: Site) -> int:
    """An axis of 1 is added last, so that the axis that is searched is not filled up."""
    *others, classes = site.shape(site[0])
    require(site.axis(site[0], site.ints(site[1])[0]) == len(others) and classes > 1)
    x = site.reshape(site[0], (1, prod(others), classes, 1))
    return site.again(x, site.integers(2), shape=(1, prod(others), 1))


@rewrites("TOPK_V2", only_if_wrong=True)
def top_k_of_whole_slices(site: Site) -> list[int]:
    """Each row is filled up to a multiple of 4 with its least value, which wins no tie at the end of the row."""
    shape, last = site.shape(site[0]), site.axis(site[0], -1)
    require(shape[last] % CHANNEL_GROUP)
    filling = site.tile(site.reduce("REDUCE_MIN", site[0], last), resized(shape, last, -shape[last] % CHANNEL_GROUP))
    x = site.concatenate([site[0], filling], last)
    outputs = [site.draft.add(site.tensor(output)) for output in site.node.outputs]
    site.draft.append(replace(site.node, inputs=(x, site[1]), outputs=tuple(outputs)))
    return outputs
