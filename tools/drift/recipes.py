"""How to apply each operator to a tensor, with random operands and options."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from litesplit.engine.tflite.builder import affine
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT
from tools.drift.draft import Draft, require

Apply = Callable[[Draft, str, int], int]


@dataclass(frozen=True, slots=True)
class Recipe:
    # Takes the draft, the operator and its main input. Adds nodes, and gives an output of the last.
    apply: Apply
    # The ranks and types of a main input that the operator is meant for. Others are tried too.
    ranks: tuple[int, ...]
    types: tuple[str, ...]
    # Whether the CPU computes numbers for it that the accelerator should match.
    plain: bool


RECIPES: dict[str, Recipe] = {}


def recipe(
    ops: str, ranks: tuple[int, ...] = (0, 1, 2, 2, 3, 3, 4, 4, 4), types: str = "float32", plain: bool = True
) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        RECIPES.update(dict.fromkeys(ops.split(), Recipe(apply, ranks, tuple(types.split()), plain)))
        return apply

    return register


@recipe("ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG NEG ROUND RSQRT SIGN SIN SQRT SQUARE ZEROS_LIKE")
@recipe("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 LOGISTIC TANH LOG_SOFTMAX L2_NORMALIZATION LEAKY_RELU SOFTMAX")
@recipe("LOGICAL_NOT", types="bool")
def _unary(net: Draft, op: str, x: int) -> int:
    options = {
        "LEAKY_RELU": {"alpha": 0.2},
        "SOFTMAX": {"beta": net.pick(1.0, 1.0, 1.0, 0.5)},
        "GELU": {"approximate": net.chance(0.5)},
    }
    result = net.emit(op, [x], x, net.shape(x), **options.get(op, {}))
    dtype = net.dtype(x)
    if op in ("LOGISTIC", "SOFTMAX"):
        net.requantize(result, affine(1 / 32768) if dtype == "int16" else affine(1 / 256, -128 * (dtype == "int8")))
    elif op == "TANH":
        net.requantize(result, affine(1 / 32768) if dtype == "int16" else affine(1 / 128, 128 * (dtype == "uint8")))
    return result


@recipe("ADD SUB MUL DIV MAXIMUM MINIMUM FLOOR_DIV FLOOR_MOD", types="float32 float32 float32 int32")
@recipe("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", types="float32 int32")
@recipe("POW SQUARED_DIFFERENCE ATAN2 PRELU STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM")
@recipe("LOGICAL_AND LOGICAL_OR", types="bool")
@recipe("BITWISE_XOR RIGHT_SHIFT STABLEHLO_SHIFT_LEFT STABLEHLO_AND", types="int32")
def _binary(net: Draft, op: str, x: int) -> int:
    other = x if net.chance(0.08) else net.like(x, net.broadcastable(net.shape(x)))
    operands = (other, x) if op != "PRELU" and net.chance(0.3) else (x, other)
    shape = np.broadcast_shapes(net.shape(x), net.shape(other))
    if any(word in op for word in ("EQUAL", "GREATER", "LESS")):
        return net.op(op, *operands, shape=shape, dtype="bool")
    options = {"fused_activation_function": net.activation()} if op in ("ADD", "SUB", "MUL", "DIV") else {}
    return net.emit(op, operands, x, shape, **options)


@recipe("ADD_N")
def _add_n(net: Draft, op: str, x: int) -> int:
    return net.op(op, x, *(x if net.chance(0.1) else net.like(x) for _ in range(net.pick(1, 1, 2))))


@recipe("SELECT SELECT_V2", types="float32 float32 int32")
def _select(net: Draft, op: str, x: int) -> int:
    shape = net.shape(x)
    if op == "SELECT":
        mask_shape, other_shape = net.pick(shape, shape, shape[:1], ()), shape
    else:
        mask_shape, other_shape = net.broadcastable(shape), net.broadcastable(shape)
        shape = np.broadcast_shapes(shape, mask_shape) if net.chance(0.3) else shape
        require(all(a == b or 1 in (a, b) for a, b in zip(mask_shape[::-1], other_shape[::-1], strict=False)))
        shape = np.broadcast_shapes(shape, mask_shape, other_shape)
    branches = net.random.sample([x, net.like(x, other_shape)], 2)
    return net.emit(op, [net.operand(mask_shape, "bool", 0.3), *branches], x, shape)


@recipe("CAST", types="float32 int32 bool")
def _cast(net: Draft, op: str, x: int) -> int:
    unusual = net.pick("int64", "float16", "int8", "uint8", "int16", "uint16", "uint32", "bfloat16", "float64")
    return net.op(op, x, dtype=unusual if net.oddly(0.4) else net.pick("float32", "int32", "bool"))


@recipe("BITCAST", types="float32 int32")
def _bitcast(net: Draft, op: str, x: int) -> int:
    dtype, shape = net.pick("int32", "uint32", "float32", "int16", "uint8"), net.shape(x)
    before, after = net.tensors[x].dtype.bits, DType(dtype).bits
    shape = shape if before == after else (*shape, before // after) if before > after else shape[:-1]
    return net.op(op, x, shape=shape, dtype=dtype)


@recipe("QUANTIZE", types="float32 float32 int8 uint8")
def _quantize(net: Draft, op: str, x: int) -> int:
    dtype, shape = "int16" if net.oddly(0.15) else net.pick("int8", "uint8"), net.shape(x)
    scale = affine([0.1] * shape[-1], axis=len(shape) - 1) if shape and net.oddly(0.15) else net.scale(dtype)
    return net.op(op, x, dtype=dtype, quantization=scale)


@recipe("DEQUANTIZE", types="int8 uint8 float16")
def _dequantize(net: Draft, op: str, x: int) -> int:
    shape = net.shape(x)
    if net.chance(0.4):
        dtype = net.pick("int8", "uint8", "int4", "int2", "int16")
        scale = affine([0.1] * shape[0]) if shape and net.chance(0.5) else net.scale(dtype)
        x = net.operand(shape, dtype, 0.85 if DType(dtype).bits >= 8 else 1, quantization=scale)
    return net.op(op, x, dtype="float32")


@recipe("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD")
@recipe("REDUCE_ANY REDUCE_ALL", types="bool")
def _reduce(net: Draft, op: str, x: int) -> int:
    shape, keep = net.shape(x), net.chance(0.5)
    axes = [net.axis(len(shape)) for _ in range(net.pick(1, 1, 2, 3))] if shape else [0]
    result = np.empty(shape).sum(tuple({axis % len(shape) for axis in axes}), keepdims=keep).shape if shape else ()
    stored = net.integers(axes[0] if len(axes) == 1 and net.chance(0.5) else axes)
    return net.op(op, x, stored, shape=result, keep_dims=keep)


@recipe("ARG_MAX ARG_MIN")
def _arg_max(net: Draft, op: str, x: int) -> int:
    axis, wide = net.axis(len(net.shape(x))), net.oddly(0.3)
    shape, stored = np.delete(net.shape(x), axis).tolist(), net.integers(net.pick(axis, [axis]))
    return net.op(op, x, stored, shape=shape, dtype="int64" if wide else "int32", output_type=4 if wide else 2)


@recipe("CUMSUM")
def _cumsum(net: Draft, op: str, x: int) -> int:
    axis = net.integers(net.axis(len(net.shape(x))))
    return net.op(op, x, axis, exclusive=net.chance(0.3), reverse=net.chance(0.3))


@recipe("REVERSE_V2")
def _reverse(net: Draft, op: str, x: int) -> int:
    return net.op(op, x, net.integers(sorted({net.axis(len(net.shape(x))) for _ in range(net.pick(1, 1, 2))})))


@recipe("TOPK_V2")
def _top_k(net: Draft, op: str, x: int) -> int:
    require(shape := net.shape(x))
    shape = (*shape[:-1], net.between(1, shape[-1]))
    outputs = net.result(x, shape), net.tensor(shape, "int16" if net.oddly(0.1) else "int32")
    net.node(op, [x, net.integers(net.pick(shape[-1], shape[-1:]))], outputs)
    return outputs[0]


@recipe("RESHAPE")
def _reshape(net: Draft, op: str, x: int) -> int:
    left, shape = prod(net.shape(x)), []
    for _ in range(net.pick(0, 1, 1, 2, 2, 3, 3, 4 if net.oddly(0.5) else 1)):
        shape.append(net.pick(*(length for length in range(1, 9) if left % length == 0)))
        left //= shape[-1]
    shape += [left] if left > 1 or net.chance(0.7) else []
    if shape and net.chance(0.15):
        return net.op(op, x, shape=shape, new_shape=tuple(shape))
    return net.op(op, x, net.integers([-1, *shape[1:]] if shape and net.chance(0.2) else shape), shape=shape)


@recipe("SQUEEZE")
def _squeeze(net: Draft, op: str, x: int) -> int:
    return net.op(op, x, shape=[length for length in net.shape(x) if length != 1])


@recipe("EXPAND_DIMS")
def _expand(net: Draft, op: str, x: int) -> int:
    axis = net.axis(len(net.shape(x)) + 1)
    return net.op(op, x, net.integers(axis), shape=np.expand_dims(np.empty(net.shape(x)), axis).shape)


@recipe("TRANSPOSE")
def _transpose(net: Draft, op: str, x: int) -> int:
    shape = net.shape(x)
    order = net.random.sample(range(len(shape)), len(shape))
    stored = [axis - len(shape) for axis in order] if net.oddly(0.05) else order
    return net.op(op, x, net.integers(stored), shape=[shape[axis] for axis in order])


@recipe("TILE")
def _tile(net: Draft, op: str, x: int) -> int:
    times = [net.pick(1, 1, 2, 3) for _ in net.shape(x)]
    return net.op(op, x, net.integers(times), shape=[a * b for a, b in zip(net.shape(x), times, strict=True)])


@recipe("BROADCAST_TO")
def _broadcast(net: Draft, op: str, x: int) -> int:
    shape = np.broadcast_shapes(net.shape(x), net.broadcastable(net.shape(x)))
    return net.op(op, x, net.integers(shape), shape=shape, version=2)


@recipe("CONCATENATION")
def _concatenate(net: Draft, op: str, x: int) -> int:
    shape, axis, parts = list(net.shape(x)), net.axis(len(net.shape(x))), [x]
    for _ in range(net.pick(0, 1, 1, 1, 2, 3)):
        shape[axis] = net.between(0 if net.oddly(0.1) else 1, 4)
        parts.append(x if net.chance(0.1) else net.like(x, shape, 0.3))
    shape[axis] = sum(net.shape(part)[axis] for part in parts)
    activation = net.activation() if net.oddly(0.1) else 0
    return net.emit(op, net.random.sample(parts, len(parts)), x, shape, axis=axis, fused_activation_function=activation)


@recipe("PACK")
def _pack(net: Draft, op: str, x: int) -> int:
    parts = [x, *(x if net.chance(0.1) else net.like(x, constant=0.3) for _ in range(net.between(0, 3)))]
    axis = net.axis(len(net.shape(x)) + 1)
    shape = np.stack([np.empty(net.shape(x))] * len(parts), axis).shape
    return net.op(op, *parts, shape=shape, axis=axis, values_count=len(parts))


@recipe("UNPACK")
def _unpack(net: Draft, op: str, x: int) -> int:
    axis = net.axis(len(net.shape(x)))
    outputs = [net.result(x, np.delete(net.shape(x), axis).tolist()) for _ in range(net.shape(x)[axis])]
    net.node(op, [x], outputs, axis=axis, num=len(outputs))
    return outputs[0]


@recipe("SPLIT SPLIT_V")
def _split(net: Draft, op: str, x: int) -> int:
    shape, axis = list(net.shape(x)), net.axis(len(net.shape(x)))
    length = shape[axis]
    count = net.pick(*(count for count in range(1, 5) if length % count == 0))
    sizes = [length // count] * count if op == "SPLIT" or length < 2 else [1, length - 1]
    position = axis % len(shape)
    outputs = [net.result(x, [*shape[:position], size, *shape[position + 1 :]]) for size in sizes]
    stated = [*sizes[:-1], -1] if net.chance(0.3) else sizes
    inputs = [net.integers(axis), x] if op == "SPLIT" else [x, net.integers(stated), net.integers(axis)]
    net.node(op, inputs, outputs, num_splits=len(sizes))
    return outputs[0]


@recipe("SLICE")
def _slice(net: Draft, op: str, x: int) -> int:
    starts = [net.between(0, length - 1) for length in net.shape(x)]
    left = [length - start for length, start in zip(net.shape(x), starts, strict=True)]
    sizes = [net.between(0 if net.oddly(0.03) else 1, most) for most in left]
    stated = [-1 if size == most and net.chance(0.3) else size for size, most in zip(sizes, left, strict=True)]
    return net.op(op, x, net.integers(starts), net.integers(stated), shape=sizes)


@recipe("STRIDED_SLICE")
def _strided_slice(net: Draft, op: str, x: int) -> int:
    require(shape := net.shape(x))
    named = shape[: net.between(1, len(shape))] if net.oddly(0.15) else shape
    masks = dict.fromkeys(("begin_mask", "end_mask", "shrink_axis_mask"), 0)
    bounds, index = [], []
    for axis, length in enumerate(named):
        start, step = net.between(0, length - 1), net.pick(1, 1, 1, 2, 3)
        stop = net.between(start + 1, length) + 3 * net.oddly(0.08)
        start, stop = start - length * net.chance(0.2), stop - length * (stop < length and net.chance(0.2))
        if net.chance(0.05):
            start, stop, step = length - 1, -length - 1, -1
        begins, ends, shrinks = net.chance(0.3), net.chance(0.3), step == 1 and net.chance(0.15)
        for name, is_set in zip(masks, (begins and not shrinks, ends, shrinks), strict=True):
            masks[name] |= is_set << axis
        bounds.append((start, stop, step))
        index.append(start if shrinks else slice(None if begins else start, None if ends else stop, step))
    if net.oddly(0.1):
        masks = {name: mask << 1 for name, mask in masks.items()}
        kind = "ellipsis_mask" if len(named) == len(shape) and net.chance(0.5) else "new_axis_mask"
        masks[kind], bounds = 1, [(0, 0, 1), *bounds]
        index.insert(0, ... if kind == "ellipsis_mask" else None)
    operands = (net.integers(column, 0.02) for column in zip(*bounds, strict=True))
    return net.op(op, x, *operands, shape=np.empty(shape)[tuple(index)].shape, **masks)


@recipe("PAD PADV2 MIRROR_PAD")
def _pad(net: Draft, op: str, x: int) -> int:
    require(shape := net.shape(x))
    amounts = [[min(net.pick(0, 0, 1, 2), length - (op == "MIRROR_PAD")) for _ in range(2)] for length in shape]
    fill = [net.like(x, net.pick((), (1,)), 0.8)] if op == "PADV2" else []
    options = {"mode": net.pick(0, 0, 1)} if op == "MIRROR_PAD" else {}
    padded = [length + sum(pair) for length, pair in zip(shape, amounts, strict=True)]
    return net.op(op, x, net.integers(amounts), *fill, shape=padded, **options)


@recipe("GATHER")
def _gather(net: Draft, op: str, x: int) -> int:
    shape, axis = net.shape(x), net.axis(len(net.shape(x)))
    position = axis % len(shape)
    batch = int(position > 0 and net.chance(0.15))
    picked = net.lengths(net.pick(0, 1, 1, 1, 2, 2, 3))
    indices = net.integers(net.numbers.integers(0, shape[axis], (*shape[:batch], *picked)), 0.5)
    table = net.like(x, constant=1) if net.chance(0.3) else x
    result = (*shape[:position], *picked, *shape[position + 1 :])
    return net.op(op, table, indices, shape=result, axis=axis, batch_dims=batch)


@recipe("GATHER_ND")
def _gather_nd(net: Draft, op: str, x: int) -> int:
    require(shape := net.shape(x))
    depth, picked = net.between(1, len(shape)), net.lengths(net.between(0, 3))
    indices = net.integers(net.numbers.integers(0, shape[:depth], (*picked, depth)), 0.5)
    return net.op(op, x, indices, shape=(*picked, *shape[depth:]))


@recipe("EMBEDDING_LOOKUP", ranks=(2, 2, 2, 3, 4))
def _embedding(net: Draft, op: str, x: int) -> int:
    require(shape := net.shape(x))
    table = x if net.chance(0.2) else _weights(net, x, shape, 0)
    indices = net.integers(net.numbers.integers(0, shape[0], net.between(1, 4)), 0.8)
    return net.emit(op, [indices, table], x, (*net.shape(indices), *shape[1:]))


@recipe("ONE_HOT", types="int32")
def _one_hot(net: Draft, op: str, x: int) -> int:
    shape, depth = list(net.shape(x)), net.between(1, 8)
    axis, dtype = net.pick(-1, -1, net.between(0, len(shape))), net.pick("float32", "float32", "int32", "bool")
    shape.insert(len(shape) if axis < 0 else axis, depth)
    values = (net.holding(value, dtype, not net.oddly(0.1)) for value in net.pick((1, 0), (1, 0), (3, 1)))
    return net.op(op, x, net.integers(depth), *values, shape=shape, dtype=dtype, axis=axis)


@recipe("DYNAMIC_UPDATE_SLICE")
def _update_slice(net: Draft, op: str, x: int) -> int:
    require(shape := net.shape(x))
    sizes = [net.between(1, length) for length in shape]
    starts = [net.between(0, length - size) for length, size in zip(shape, sizes, strict=True)]
    return net.op(op, x, net.like(x, sizes, 0.2), net.integers(starts, 0.7))


@recipe("SHAPE")
def _shape_arithmetic(net: Draft, op: str, x: int) -> int:
    """What converters write for a dynamic batch: a RESHAPE or FILL whose shape is computed from another tensor's."""
    require(shape := net.shape(x))
    dtype = "int64" if net.oddly(0.3) else "int32"
    lengths = net.op(op, x, shape=[len(shape)], dtype=dtype, out_type=4 if dtype == "int64" else 2)
    if net.chance(0.3):
        return net.op(net.pick("ADD", "MUL", "CONCATENATION"), lengths, net.like(lengths, constant=0.8))
    if net.chance(0.3):
        return net.emit("FILL", [lengths, net.like(x, (), 1)], x, shape)
    if net.chance(0.3):
        return net.op("SLICE", x, net.constant([0] * len(shape), dtype), lengths)
    first = net.op("STRIDED_SLICE", lengths, *(net.constant([bound], "int32") for bound in (0, 1, 1)), shape=[1])
    target = net.op("CONCATENATION", first, net.constant([-1], dtype), shape=[2])
    return net.op("RESHAPE", x, target, shape=(shape[0], prod(shape[1:])))


@recipe("DEPTH_TO_SPACE SPACE_TO_DEPTH", ranks=(4,))
def _blocks(net: Draft, op: str, x: int) -> int:
    batch, height, width, channels = _image(net, x)
    block = 1 if net.oddly(0.15) else 2
    if op == "DEPTH_TO_SPACE":
        shape = batch, height * block, width * block, channels // block**2
    else:
        shape = batch, height // block, width // block, channels * block**2
    return net.op(op, x, shape=shape, block_size=block)


@recipe("SPACE_TO_BATCH_ND", ranks=(4,))
def _space_to_batch(net: Draft, op: str, x: int) -> int:
    batch, height, width, channels = _image(net, x)
    pads, shape = [[0, height % 2], [0, width % 2]], (batch * 4, -(-height // 2), -(-width // 2), channels)
    spread = net.op(op, x, net.integers([2, 2]), net.integers(pads), shape=shape)
    return net.op("BATCH_TO_SPACE_ND", spread, net.integers([2, 2]), net.integers(pads), shape=net.shape(x))


@recipe("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", ranks=(4,))
def _resize(net: Draft, op: str, x: int) -> int:
    (batch, _, _, channels), size, mode = _image(net, x), (net.between(1, 12), net.between(1, 12)), net.between(0, 2)
    both = net.oddly(0.1)
    options = {"align_corners": mode == 1 or both, "half_pixel_centers": mode == 2 or both}
    return net.op(op, x, net.integers(size), shape=(batch, *size, channels), **options)


def _image(net: Draft, x: int) -> tuple[int, ...]:
    require(len(net.shape(x)) == 4)
    return net.shape(x)


def _window(net: Draft, x: int, dilates: bool) -> tuple[list[int], list[int], dict[str, int]]:
    """A window's height and width, those of its result, and its options."""
    options = {"padding": net.pick(0, 1), "fused_activation_function": net.activation()}
    window, result = [], []
    pointwise = net.chance(0.25)
    for side, length in zip("hw", _image(net, x)[1:3], strict=True):
        size, stride, dilation = (
            1 if pointwise else net.between(1, 3),
            net.pick(1, 1, 2),
            net.pick(1, 1, 1, 1 + dilates),
        )
        options |= {f"stride_{side}": stride} | ({f"dilation_{side}_factor": dilation} if dilates else {})
        window.append(size)
        result.append(-(-(length - options["padding"] * (size - 1) * dilation) // stride))
    require(min(result) > 0)
    return window, result, options


@recipe("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", ranks=(4,))
def _pool(net: Draft, op: str, x: int) -> int:
    (height, width), size, options = _window(net, x, dilates=False)
    shape = net.shape(x)[0], *size, net.shape(x)[3]
    return net.op(op, x, shape=shape, filter_height=height, filter_width=width, **options)


def _weights(net: Draft, x: int, shape: tuple[int, ...], axis: int) -> int:
    """Weights for a layer that reads `x`: of its type or narrower, with one scale or one for each channel."""
    dtype = net.dtype(x)
    if dtype == "int16" or (dtype in ("float32", "int8") and net.oddly(0.35)):
        dtype = net.pick("int8", "int8", "int8", "int4", "int4", "int2", "uint8", "float16")
    scale = net.scale(dtype)
    if scale and dtype != "uint8" and net.chance(0.5):
        scale = affine([1 / 64] * shape[axis], axis=axis)
    return net.operand(shape, dtype, 1 if DType(dtype).bits < 8 else 0.8, quantization=scale)


def _bias(net: Draft, x: int, channels: int) -> list[int]:
    if net.chance(0.2):
        return net.pick([], [ABSENT])
    if net.tensors[x].quantization:
        return [
            net.operand([channels], "int64" if net.dtype(x) == "int16" else "int32", 0.9, quantization=affine(2**-12))
        ]
    return [net.like(x, [channels], 0.85)]


@recipe("CONV_2D DEPTHWISE_CONV_2D", ranks=(4,))
def _convolve(net: Draft, op: str, x: int) -> int:
    window, size, options = _window(net, x, dilates=True)
    batch, _, _, channels = net.shape(x)
    if op == "CONV_2D":
        groups = net.pick(1, 1, *(groups for groups in (2, 4, channels) if channels % groups == 0))
        filters = groups * net.between(1, 5)
        weights = _weights(net, x, (filters, *window, channels // groups), 0)
    else:
        multiplier = net.pick(1, 1, 2, 3)
        filters, options["depth_multiplier"] = channels * multiplier, 0 if net.oddly(0.05) else multiplier
        weights = _weights(net, x, (1, *window, filters), 3)
    return net.op(op, x, weights, *_bias(net, x, filters), shape=(batch, *size, filters), **options)


@recipe("TRANSPOSE_CONV", ranks=(4,))
def _transpose_convolve(net: Draft, op: str, x: int) -> int:
    batch, height, width, channels = _image(net, x)
    size, stride, padding, filters = net.between(1, 4), net.between(1, 3), net.pick(0, 1), net.between(1, 5)
    shape = batch, *(length * stride + padding * max(size - stride, 0) for length in (height, width)), filters
    inputs = [net.integers(shape), _weights(net, x, (filters, size, size, channels), 0), x, *_bias(net, x, filters)]
    options = {"stride_h": stride, "stride_w": stride, "fused_activation_function": net.activation()}
    return net.emit(op, inputs, x, shape, padding=padding, **options)


@recipe("FULLY_CONNECTED")
def _dense(net: Draft, op: str, x: int) -> int:
    require(shape := net.shape(x))
    units, keep = net.between(1, 8), net.chance(0.5)
    depth = prod(shape[-2:]) if not keep and net.chance(0.25) else shape[-1]
    result = (*shape[:-1], units) if keep else (prod(shape) // depth, units)
    operands = x, _weights(net, x, (units, depth), 0), *_bias(net, x, units)
    return net.op(op, *operands, shape=result, keep_num_dims=keep, fused_activation_function=net.activation())


@recipe("BATCH_MATMUL", ranks=(2, 3, 3, 4, 4))
def _matmul(net: Draft, op: str, x: int) -> int:
    shape, adj_x, adj_y, columns = net.shape(x), net.chance(0.2), net.chance(0.4), net.between(1, 8)
    require(len(shape) >= 2)
    rows, depth = shape[:-3:-1] if adj_x else shape[-2:]
    batch = net.broadcastable(shape[:-2])
    other_shape = (*batch, *((columns, depth) if adj_y else (depth, columns)))
    other = _weights(net, x, other_shape, len(other_shape) - 1) if net.chance(0.5) else net.like(x, other_shape, 0)
    result = (*np.broadcast_shapes(shape[:-2], batch), rows, columns)
    return net.op(op, x, other, shape=result, adj_x=adj_x, adj_y=adj_y)
