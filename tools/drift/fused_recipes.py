"""Recipes for what converters write as one node for a whole layer: composites, custom operators and recurrent cells."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.graph import ABSENT, Blocks, SparseLevel, Sparsity
from tools.drift.draft import Draft, pack_custom_options, require
from tools.drift.recipes import recipe as any_recipe

recipe = partial(any_recipe, plain=False)


def _composite(
    net: Draft, name: str, inputs: Sequence[int], shapes: Sequence[Sequence[int]], attributes: Mapping[str, Any]
) -> int:
    """Add a composite whose decomposition only has the right shapes, so that its numbers mean nothing."""
    body = GraphBuilder()
    for index in inputs:
        body.input(net.shape(index), net.dtype(index), quantization=net.tensors[index].quantization)
    zeros = [body.constant(np.zeros(shape), net.dtype(inputs[0])) for shape in shapes]
    net.called.append(body.graph(*(body.op("ZEROS_LIKE", zero) for zero in zeros)))
    stored = flexbuffers.Dumps({key: value for key, value in attributes.items() if not net.oddly(0.07)})
    outputs = [net.result(inputs[0], shape) for shape in shapes]
    options = {"name": name, "decomposition_subgraph_index": len(net.called), "composite_attributes": tuple(stored)}
    net.node("STABLEHLO_COMPOSITE", inputs, outputs, **options)
    return outputs[0]


def _scales(net: Draft, x: int, most: int) -> list[int]:
    channels = net.shape(x)[-1:]
    shapes = (net.pick(*[channels] * 6, (1, 1, *channels), (1,), ()) for _ in range(net.pick(0, 1, most, most)))
    return [net.like(x, shape, 0.8) for shape in shapes]


@recipe("odml.rms_norm odml.l2_norm")
def _rms_norm(net: Draft, op: str, x: int) -> int:
    return _composite(net, op, [x, *_scales(net, x, 1)], [net.shape(x)], {"epsilon": 1e-6})


@recipe("odml.group_norm")
def _group_norm(net: Draft, op: str, x: int) -> int:
    rank = len(net.shape(x))
    attributes: dict[str, Any] = {"epsilon": 1e-6, "num_groups": 1, "channel_axis": net.pick(rank - 1, rank - 1, 1, -1)}
    if net.chance(0.6):
        attributes["sub_type"] = net.pick(0, 1)
    if net.chance(0.6):
        attributes["_TENSOR_V1_reduction_axes"] = {"TENSOR_DATA": net.pick([rank - 1], list(range(1, rank)), [0])}
    return _composite(net, op, [x, *_scales(net, x, 2)], [net.shape(x)], attributes)


@recipe("odml.scaled_dot_product_attention odml.sdpa_transposed", ranks=(4,))
def _attention(net: Draft, op: str, x: int) -> int:
    require(len(net.shape(x)) == 4)
    batch, queries, heads, depth = net.shape(x)
    keys = net.pick(4, 8, 5)
    key_shape = value_shape = batch, keys, net.pick(heads, 1), depth + net.oddly(0.05)
    if op == "odml.sdpa_transposed" or net.oddly(0.1):
        key_shape, value_shape = (batch, queries, keys, depth), (batch, queries, depth, keys)
    mask_shape = net.pick((1, 1, queries, keys), (1, 1, queries, keys), (queries, keys), (1, 1, 1, 1))
    mask = [net.operand(mask_shape, net.pick("float32", "float32", "bool"), 0.3)] if net.chance(0.7) else []
    inputs = [x, net.like(x, key_shape, 0.1), net.like(x, value_shape, 0.1), *mask]
    return _composite(net, op, inputs, [net.shape(x)], {"scale": 0.5})


@recipe("odml.rope custom_call.rotary_positional_embedding", ranks=(3, 4, 4))
def _rotary(net: Draft, op: str, x: int) -> int:
    require(len(shape := net.shape(x)) > 1)
    sources = [x, net.like(x, constant=0.1)][: net.pick(1, 1, 2)]
    positions = net.operand(net.pick((1, 1, shape[-2], 1), (1, shape[-2])), net.pick("float32", "int32"), 0.2)
    return _composite(net, op, [*sources, positions], [shape] * len(sources), {"min_timescale": 1.0})


@recipe("odml.runtime_bmm", ranks=(4,))
def _runtime_product(net: Draft, op: str, x: int) -> int:
    require(len(shape := net.shape(x)) == 4)
    right = net.like(x, (*shape[:2], 8, shape[3] + net.oddly(0.1)), 0.1)
    parameters = net.operand(net.pick((1, 1, 1, 7), (1, 1, 1, 7), (7,)), "int32", 0.1)
    return _composite(net, op, [x, right, parameters], [(*shape[:3], 8)], {"is_global": True, "is_src": False})


@recipe("odml.cache_update odml.update_kv_cache", ranks=(4,))
def _cache_update(net: Draft, op: str, x: int) -> int:
    require(len(shape := net.shape(x)) == 4)
    caches = [(*shape[:2], 8, shape[3]), (*shape[:2], shape[3], 8)]
    inputs = [x, net.like(x, constant=0.05), net.operand((1, 1, 1, 7), "int32", 0.05)]
    if net.chance(0.6):
        inputs += [*(net.like(x, cache, 0) for cache in caches), *(net.operand([4], "int32", 0.05) for _ in caches)]
    return _composite(
        net, op, inputs, caches, {"kv_cache_batch_size": shape[1], "cache_size": 8, "head_size": shape[3]}
    )


@recipe("odml.swiglu")
def _gated(net: Draft, op: str, x: int) -> int:
    return _composite(
        net, op, [x, *(net.like(x, constant=0.2) for _ in range(net.pick(0, 1, 1, 2)))], [net.shape(x)], {}
    )


@recipe("custom_call.GroupNorm custom_call.LayerNorm custom_call.RmsNorm custom_call.PixelShuffle UnknownToLiteRT")
def _custom_call(net: Draft, op: str, x: int) -> int:
    options = bytes(flexbuffers.Dumps({"epsilon": 1e-6, "num_groups": 1, "block_size": 1}))
    return net.op(op, x, *_scales(net, x, 1 + ("Rms" not in op)), custom_options=options)


@recipe("Convolution2DTransposeBias MaxPoolingWithArgmax2D MaxUnpooling2D Resampler", ranks=(4,))
def _mediapipe(net: Draft, op: str, x: int) -> int:
    require(len(net.shape(x)) == 4)
    batch, height, width, channels = net.shape(x)
    doubled, window = (batch, height * 2, width * 2, channels), pack_custom_options(1, 2, 2, 2, 2, 0, 0, 0, 0, 0)
    if op == "Resampler":
        return net.op(op, x, net.like(x, (batch, height, width, net.pick(2, 2, 1)), 0.2))
    if op == "MaxUnpooling2D":
        return net.op(op, x, net.like(x, constant=0.2), shape=doubled, custom_options=window)
    if op == "Convolution2DTransposeBias":
        operands = net.like(x, (channels, 2, 2, channels), 0.8), net.like(x, [channels], 0.9)
        return net.op(op, x, *operands, shape=doubled, custom_options=pack_custom_options(1, 2, 2))
    outputs = [net.result(x, (batch, -(-height // 2), -(-width // 2), channels)) for _ in range(2)]
    net.node(op, [x], outputs, custom_options=window)
    return outputs[0]


@recipe("LSTM", ranks=(2,))
def _lstm(net: Draft, op: str, x: int) -> int:
    require(len(net.shape(x)) == 2)
    (batch, depth), units = net.shape(x), net.between(1, 5)
    if net.chance(0.3):
        weights = [net.like(x, (units, size), 1) for size in (depth, units) for _ in range(4)]
        biases = [net.like(x, [units], 1) for _ in range(4)]
        state = [net.tensor((batch, units), is_variable=True) for _ in range(2)]
        inputs = [x, *weights, *[ABSENT] * 3, *biases, ABSENT, ABSENT, *state]
        return net.emit(op, inputs, x, (batch, units), fused_activation_function=4)
    layer = net.like(x, (4 * units, depth + units), 0.9), net.like(x, [4 * units], 0.9)
    inputs = [x, net.like(x, (batch, units), 0.1), *layer, net.like(x, (batch, units), 0.1)]
    outputs = [net.result(x, (batch, size)) for size in (units, units, depth + units, 4 * units)]
    net.node(op, inputs, outputs, kernel_type=1, fused_activation_function=net.pick(4, 4, 4, 1), version=2)
    return outputs[0]


@recipe("blockwise", ranks=(2, 3))
def _blockwise(net: Draft, _: str, x: int) -> int:
    """A dense layer or a lookup whose weights have a scale for each 32 values."""
    require(net.shape(x))
    scales = net.constant(np.full((8, 2), 0.01), "float16")
    weights = net.operand(
        (8, 64), net.pick("int4", "int4", "int8"), 1, quantization=None, blocks=Blocks(scales, -1, 32)
    )
    if net.chance(0.3):
        return net.op("EMBEDDING_LOOKUP", net.integers([1, 2], 0.9), weights, shape=(2, 64), dtype="float32")
    rows = net.shape(x)[:-1]
    source = net.like(x, (*rows, 64), 0)
    return net.op("FULLY_CONNECTED", source, weights, ABSENT, shape=(*rows, 8), keep_num_dims=True, version=12)


@recipe("DENSIFY", ranks=(2,))
def _sparse(net: Draft, op: str, x: int) -> int:
    """A dense layer with sparse weights, which it reads directly or through DENSIFY."""
    require(len(net.shape(x)) == 2)
    (batch, depth), dtype = net.shape(x), net.pick("float32", "float16")
    weights = net.constant(net.draw((2, depth), dtype), dtype)
    levels = SparseLevel(2), SparseLevel(0, np.array([0, depth, 2 * depth]), np.tile(np.arange(depth), 2))
    net.tensors[weights] = replace(net.tensors[weights], sparsity=Sparsity((0, 1), (), levels))
    if dtype == "float16" or net.chance(0.5):
        weights = net.op(op, weights)
    if dtype == "float16":
        weights = net.op("DEQUANTIZE", weights, dtype="float32", version=3)
    return net.op("FULLY_CONNECTED", x, weights, ABSENT, shape=(batch, 2), version=8)
