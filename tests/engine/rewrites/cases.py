"""For each rewrite, a function from a random generator to a model whose last node the rewrite may match."""

from dataclasses import replace

import numpy as np

from litesplit.engine.mobile.fix.rewrites.registry import all_rewrites
from litesplit.engine.tflite.builder import GraphBuilder, affine, make_node
from litesplit.engine.tflite.graph import SparseLevel, Sparsity
from tests.engine.cases.layers import pool, sliding
from tests.engine.harness import case, const, f32, flags, i8, i32, i64
from tests.engine.rewrites import half_cases
from tests.engine.rewrites.half_cases import pick
from tests.graphs import counting_loop, packed

MODELS = {}


def draws(*names):
    def register(function):
        MODELS.update(dict.fromkeys(names, function))
        return function

    return register


def sizes(rng, lowest=1, highest=6, shortest=1):
    return rng.integers(shortest, 5, rng.integers(lowest, highest + 1)).tolist()


def data(rng):
    """A maker of tensors that are only moved, in one of the types that models have."""
    return pick(rng, f32, f32, i32, lambda *shape: i8(*shape).q(0.05, 3))


def broadcast_from(rng, shape):
    return [pick(rng, n, n, 1) for n in shape[rng.integers(len(shape) + 1) :]]


@draws("equal_ranks", "elementwise_at_rank_4", "expand_operands")
def _(rng):
    shape, op = sizes(rng), pick(rng, "ADD", "SUB", "MUL", "MAXIMUM", "LESS", "SELECT_V2", "TANH")
    shape = shape if op in ("ADD", "MUL", "TANH") else shape[:4]
    make = pick(rng, f32, lambda *shape: i8(*shape).q(0.05, 3)) if op in ("ADD", "MUL") else f32
    first, second = make(*broadcast_from(rng, shape)), make(*broadcast_from(rng, shape))
    second = pick(rng, second, second.const)
    if op == "SELECT_V2":
        return case(op, flags(*shape), first, second, out=f32())
    return case(op, make(*shape)) if op == "TANH" else case(op, first, second, out=flags() if op == "LESS" else None)


for _rewrite in (each for each in all_rewrites() if each.for_fp16):
    MODELS[_rewrite.name] = lambda rng, name=_rewrite.name: pick(rng, *half_cases.NEEDING[name])(rng)


@draws("widen_float16_operands")
def _(rng):
    return half_cases.selected_float16(rng)


@draws("copy_repeated_operand")
def _(rng):
    net = GraphBuilder()
    x = net.input(sizes(rng, highest=4))
    return packed(net.graph(net.op(pick(rng, "DIV", "SUB"), x, x)))


@draws("plain_reshape")
def _(rng):
    net, shape = GraphBuilder(), sizes(rng)
    x = net.op("EXPAND_DIMS", net.input(shape), net.constant(int(rng.integers(len(shape))), "int32"))
    return packed(net.graph(pick(rng, net.op("SQUEEZE", x), x)))


@draws("transpose_at_rank_4")
def _(rng):
    shape = sizes(rng, 2, shortest=pick(rng, 1, 2))
    return case("TRANSPOSE", data(rng)(*shape), const(rng.permutation(len(shape))))


@draws("reduce_at_rank_4", "reduce_axis_by_axis")
def _(rng):
    shape = sizes(rng)
    axes = const(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)] - pick(rng, 0, len(shape)))
    return case(pick(rng, "SUM", "MEAN", "REDUCE_MAX"), f32(*shape), axes, keep_dims=pick(rng, True, False))


@draws("concatenate_at_rank_4")
def _(rng):
    shape, make = sizes(rng), data(rng)
    axis = int(rng.integers(len(shape)))
    return case("CONCATENATION", *(make(*shape[:axis], n, *shape[axis + 1 :]) for n in (2, 0, 3)), axis=axis)


@draws("rows_at_rank_4", "softmax_without_beta")
def _(rng):
    return case("SOFTMAX", f32(*sizes(rng)), beta=pick(rng, 1.0, 0.5, 3.0))


@draws("scan_at_rank_4", "running_sum_by_doubling")
def _(rng):
    shape, flag = [*sizes(rng, 0, 4), 9], lambda: pick(rng, True, False)
    return case(
        "CUMSUM", pick(rng, f32, i32)(*shape), const(rng.integers(len(shape))), exclusive=flag(), reverse=flag()
    )


@draws("arg_min_as_arg_max", "position_of_extreme_integer")
def _(rng):
    x = pick(rng, f32, i32)(*sizes(rng, highest=4))
    return case(pick(rng, "ARG_MIN", "ARG_MAX"), x, const(rng.integers(len(x.shape))), out=i32(), output_type=2)


@draws("pad_at_rank_4")
def _(rng):
    shape = sizes(rng, highest=5)
    return case("PAD", data(rng)(*shape), const(rng.integers(0, 3, (len(shape), 2))))


@draws("mirror_pad_as_gather")
def _(rng):
    shape = sizes(rng, highest=4, shortest=3)
    return case("MIRROR_PAD", f32(*shape), const(rng.integers(0, 3, (len(shape), 2))), mode=pick(rng, 0, 1))


@draws("tile_at_rank_4", "tile_as_concatenation", "move_mask_as_floats")
def _(rng):
    shape = sizes(rng, highest=5)
    return case("TILE", pick(rng, f32, flags)(*shape), const(rng.integers(1, 4, len(shape))))


@draws("broadcast_as_tile")
def _(rng):
    shape = sizes(rng)
    return case("BROADCAST_TO", f32(*broadcast_from(rng, shape)), const(shape), version=2)


@draws("plain_strided_slice")
def _(rng):
    shape = sizes(rng, 2, 5, shortest=2)
    steps = [pick(rng, 1, 1, 2, -1) for _ in shape]
    shrunk = [step == 1 and rng.random() < 0.3 for step in steps]
    starts = [int(rng.integers(n)) - pick(rng, 0, n) for n in shape]
    ends = [start + 1 if one else 9 * step for start, step, one in zip(starts, steps, shrunk, strict=True)]
    masks = {"shrink_axis_mask": sum(one << axis for axis, one in enumerate(shrunk))}
    masks["begin_mask"] = int(rng.integers(1 << len(shape))) & ~masks["shrink_axis_mask"]
    if rng.random() < 0.3:
        starts, ends, steps, masks = [0, 0, 1], [0, 0, 2], [1] * 3, {"new_axis_mask": 1, "ellipsis_mask": 2}
    return case("STRIDED_SLICE", data(rng)(*shape[:4]), const(starts[:4]), const(ends[:4]), const(steps[:4]), **masks)


@draws("slice_at_rank_4")
def _(rng):
    shape = sizes(rng, highest=5)
    starts = rng.integers(shape)
    return case("SLICE", data(rng)(*shape), const(starts), const([pick(rng, 1, -1) for _ in shape]))


@draws("reverse_as_gather")
def _(rng):
    shape = sizes(rng)
    return case("REVERSE_V2", f32(*shape), const([rng.integers(len(shape))]))


@draws("split_as_slices")
def _(rng):
    before, after = sizes(rng, 0, 2), sizes(rng, 0, 2)
    x, axis = data(rng)(*before, 4, *after), len(before)
    return pick(
        rng,
        case("UNPACK", x, out=4, num=4, axis=axis),
        case("SPLIT", const(axis), x, out=[replace(x, shape=())] * 2, num_splits=2),
        case("SPLIT_V", x, const([1, -1]), const(axis), out=2, num_splits=2),
    )


@draws("pack_as_concatenation")
def _(rng):
    x, count = data(rng)(*sizes(rng, 0, 4)), int(rng.integers(1, 4))
    return case("PACK", *[x] * count, values_count=count, axis=int(rng.integers(-1, len(x.shape) + 1)))


@draws("update_as_concatenation")
def _(rng):
    shape = sizes(rng, highest=4)
    update = f32(*rng.integers(1, shape, endpoint=True).tolist())
    return case("DYNAMIC_UPDATE_SLICE", f32(*shape), update, const(rng.integers(-1, 4, len(shape))))


@draws("space_to_batch_as_transpose")
def _(rng):
    blocks = rng.integers(1, 4, pick(rng, 1, 2))
    amounts = [[1, block - 1] for block in blocks]
    return case("SPACE_TO_BATCH_ND", data(rng)(2, *(2 * blocks).tolist(), 3), const(blocks), const(amounts))


@draws("batch_to_space_as_transpose")
def _(rng):
    blocks = rng.integers(1, 4, pick(rng, 1, 2))
    x = data(rng)(2 * int(blocks.prod()), *[3] * len(blocks), 2)
    return case("BATCH_TO_SPACE_ND", x, const(blocks), const(rng.integers(0, 2, (len(blocks), 2))))


@draws("gather_as_slice", "flat_gather", "gather_as_embedding_lookup")
def _(rng):
    x = f32(*sizes(rng, highest=4, shortest=3))
    indices = pick(rng, i32(*sizes(rng, 0, 2)).between(0, 2), const([0, 2]), const([[2, 0]], "int64"), const(1))
    axis = pick(rng, 0, int(rng.integers(len(x.shape))))
    return case("GATHER", x if indices.constant else pick(rng, x, x.const), indices, axis=axis)


@draws("gather_across_batches")
def _(rng):
    batch = sizes(rng, 1, 2)
    x = f32(*batch, 3, *sizes(rng, 0, 2))
    return case("GATHER", x, i32(*batch, *sizes(rng, 0, 2)).between(0, 2), axis=len(batch), batch_dims=len(batch))


@draws("gather_nd_as_gather")
def _(rng):
    x = pick(rng, f32, flags)(*sizes(rng, highest=4, shortest=2))
    indices = i32(*sizes(rng, 1, 3), int(rng.integers(len(x.shape))) + 1).between(0, 1)
    return case("GATHER_ND", x, pick(rng, indices, indices.const), version=5)


@draws("embedding_lookup_as_gather", "flat_embedding_table")
def _(rng):
    return case("EMBEDDING_LOOKUP", i32(5).between(0, 1), f32(*sizes(rng, 2, 3, shortest=2)).const, out=f32())


@draws("one_hot_as_comparison")
def _(rng):
    indices = i32(*sizes(rng, highest=3)).between(-1, 3)
    on, off = (const(value, "float32") for value in (2, -1))
    return case("ONE_HOT", indices, const(3), on, off, out=f32(), axis=int(rng.integers(-1, len(indices.shape))))


@draws("narrow_to_int32")
def _(rng):
    net = GraphBuilder()
    wide = net.op("CAST", net.input(sizes(rng, highest=3), "int32"), dtype="int64")
    op = pick(rng, "ADD", "MUL", "MAXIMUM", "LESS")
    other = net.constant(rng.integers(-9, 9), "int64")
    return pick(
        rng,
        packed(net.graph(net.op(op, wide, other, dtype="bool" if op == "LESS" else "int64"))),
        case("PAD", f32(2, 3), const([[1, 0], [0, 2]], "int64")),
        case("ARG_MAX", f32(2, 3), const(1), out=i64(), output_type=4),
    )


@draws("clamp_as_extremes", "spell_out_l2_normalization", "spell_out_log_softmax", "ceil_as_floor")
def _(rng):
    op = pick(rng, "RELU_0_TO_1", "RELU_N1_TO_1", "L2_NORMALIZATION", "LOG_SOFTMAX", "CEIL")
    return case(op, f32(*sizes(rng, highest=4)))


@draws("sum_in_pairs", "separate_from_writer", "separate_from_readers")
def _(rng):
    return case("ADD_N", *[f32(*sizes(rng))] * int(rng.integers(2, 5)))


@draws("spell_out_prelu")
def _(rng):
    shape = sizes(rng, highest=4)
    return case("PRELU", f32(*shape), f32(*broadcast_from(rng, shape)).const)


@draws("spell_out_l2_pool")
def _(rng):
    return pool("L2_POOL_2D", f32(1, 5, 6, 2), (2, 3), (pick(rng, 1, 2), 2), pick(rng, 0, 1))


@draws("logic_in_floats")
def _(rng):
    shape = sizes(rng, highest=4)
    return pick(
        rng,
        case(pick(rng, "LOGICAL_AND", "LOGICAL_OR"), flags(*shape), flags(*broadcast_from(rng, shape))),
        case(pick(rng, "REDUCE_ANY", "REDUCE_ALL"), flags(*shape), const([0])),
        case("LOGICAL_NOT", flags(*shape)),
    )


@draws("cast_through_float")
def _(rng):
    source, result = pick(rng, (i32, flags), (flags, i32))
    return case("CAST", source(*sizes(rng)), out=result())


@draws("select_with_broadcasting")
def _(rng):
    shape = sizes(rng, highest=4)
    return case("SELECT", flags(*pick(rng, shape, shape[:1])), f32(*shape), f32(*shape), out=f32())


@draws("crop_transposed_convolution")
def _(rng):
    strides, result, window = (rng.integers(1, high, 2) for high in (4, 9, 6))
    x, weights = f32(1, *(-(-result // strides)).tolist(), 2), f32(3, *window.tolist(), 2).const
    size = const([1, *result.tolist(), 3])
    return case("TRANSPOSE_CONV", size, weights, x, f32(3).const, out=f32(), **sliding(strides), version=3)


@draws("stride_in_a_pool", "widen_window")
def _(rng):
    options = sliding(rng.integers(1, 4, 2), padding=pick(rng, 0, 1), fused_activation_function=pick(rng, 0, 1))
    x, weights = i8(1, *sizes(rng, 2, 2), 4).q(0.05, 3), i8(3, 1, 1, 4).q(0.01, 0).const
    return case("CONV_2D", x, weights, i32(3).q(0.0005, 0).const, out=i8().q(0.1, -2), **options)


@draws("convolution_for_each_group")
def _(rng):
    groups, depth, width = sizes(rng, 3, 3)
    x, weights = f32(1, 4, 5, groups * depth), f32(groups * width, *sizes(rng, 2, 2), depth)
    return case("CONV_2D", x, weights, f32(groups * width).const, **sliding(fused_activation_function=pick(rng, 0, 1)))


@draws("repeat_channels")
def _(rng):
    *shape, multiplier = sizes(rng, 5, 5)
    weights, bias = f32(1, 1, 1, shape[3] * multiplier).const, f32(shape[3] * multiplier).const
    return case("DEPTHWISE_CONV_2D", f32(*shape), weights, bias, **sliding(depth_multiplier=multiplier))


@draws("power_as_products")
def _(rng):
    return case("POW", f32(*sizes(rng, highest=4)), const(float(rng.integers(-3, 7)), "float32"))


@draws("clamp_integers_apart")
def _(rng):
    x = i32(*sizes(rng, highest=4)).between(-5, 5)
    return case(pick(rng, "ADD", "SUB", "MUL"), x, x, fused_activation_function=pick(rng, 1, 2, 3))


@draws("compute_first_operand")
def _(rng):
    shape, op = sizes(rng, highest=4), pick(rng, "SUB", "FLOOR_DIV", "LESS")
    first, second = i32(*broadcast_from(rng, shape)).const, i32(*broadcast_from(rng, shape)).between(1, 5)
    return case(op, first, second, out=flags() if op == "LESS" else None)


@draws("arg_max_of_inner_axis")
def _(rng):
    return case("ARG_MAX", data(rng)(*sizes(rng, highest=4)), const(-1), out=i32(), output_type=2)


@draws("top_k_of_whole_slices")
def _(rng):
    net, shape = GraphBuilder(), sizes(rng, highest=4)
    x, k = net.input(shape), int(rng.integers(shape[-1])) + 1
    outputs = [net.tensor([*shape[:-1], k], dtype) for dtype in ("float32", "int32")]
    net.nodes.append(make_node("TOPK_V2", [x, net.constant(k, "int32")], outputs))
    return packed(net.graph(*outputs))


@draws("give_out_a_copy")
def _(rng):
    net = GraphBuilder()
    inner = net.op("TANH", net.input(sizes(rng, highest=4)))
    return packed(net.graph(inner, net.op("EXP", inner)))


@draws("split_activation")
def _(rng):
    options = sliding(2, fused_activation_function=pick(rng, 1, 2, 3), version=4)
    size, weights = const([1, 4, 6, 3]), f32(3, 2, 3, 2).const
    return case("TRANSPOSE_CONV", size, weights, f32(1, 2, 3, 2), f32(3).const, out=f32(), **options)


@draws("dense_layer_on_rows", "dense_layer_as_product", "split_bias")
def _(rng):
    weights, options = (
        f32(3, 5),
        {"keep_num_dims": pick(rng, True, False), "fused_activation_function": pick(rng, 0, 1)},
    )
    operands = f32(*sizes(rng, highest=5), 5), pick(rng, weights, weights.const), pick(rng, None, f32(3), f32(3).const)
    return case("FULLY_CONNECTED", *operands, version=5, **options)


@draws("product_at_rank_4", "product_without_adjoints", "product_as_dense_layer", "constant_on_the_right")
def _(rng):
    batch, flags = sizes(rng, 0, 3), {name: pick(rng, False, False, True) for name in ("adj_x", "adj_y")}
    left = f32(*broadcast_from(rng, batch), *[2, 5][:: -1 if flags["adj_x"] else 1])
    right = f32(*broadcast_from(rng, batch), *[5, 3][:: -1 if flags["adj_y"] else 1])
    return case("BATCH_MATMUL", *pick(rng, (left, right), (left.const, right), (left, right.const)), **flags)


@draws("conv_3d_as_conv_2d")
def _(rng):
    options = sliding((pick(rng, 1, 2), 1, 2), (pick(rng, 1, 2), 1, 1), pick(rng, 0, 1), axes="dhw")
    weights = f32(pick(rng, 1, 2, 3), 2, 3, 2, 4).const
    return case("CONV_3D", f32(pick(rng, 1, 2), 6, 4, 5, 2), weights, pick(rng, None, f32(4).const), **options)


@draws("spectrum_as_dense_layers")
def _(rng):
    net, length = GraphBuilder(), pick(rng, 8, 16)
    frames = net.input((*sizes(rng, 1, 2), 1, int(rng.integers(4, 20))))
    spectrum = net.op("RFFT2D", frames, net.constant([1, length], "int32"), dtype="complex64")
    flat = net.op("RESHAPE", spectrum, net.constant([-1, length // 2 + 1], "int32"))
    return packed(net.graph(net.op(pick(rng, "COMPLEX_ABS", "REAL", "IMAG"), flat, dtype="float32")))


def _added_to_input(net, constant, shape):
    return packed(net.graph(net.op("ADD", net.input(shape), constant)))


@draws("fold_constants", "fold_operands")
def _(rng):
    net, shape = GraphBuilder(), [*sizes(rng, 1, 3), pick(rng, 2, 1500)]
    values = rng.normal(size=broadcast_from(rng, shape))
    stored = pick(rng, net.constant(values), net.op("DEQUANTIZE", net.constant(values, "float16"), dtype="float32"))
    return _added_to_input(net, net.op("BROADCAST_TO", stored, net.constant(shape, "int32"), version=2), shape)


@draws("fold_shape")
def _(rng):
    net = GraphBuilder()
    x = net.input(sizes(rng))
    size = net.op("SHAPE", x, dtype="int32", out_type=2)
    return packed(net.graph(net.op("RESHAPE", net.op("ADD", x, net.op("ZEROS_LIKE", x)), size)))


@draws("densify_weights")
def _(rng):
    net, columns = GraphBuilder(), rng.integers(4, size=3).astype(np.int32)
    rows = Sparsity((0, 1), (), (SparseLevel(3), SparseLevel(0, np.arange(4, dtype=np.int32), columns)))
    sparse = net.constant(rng.normal(size=3))
    net.tensors[sparse] = replace(net.tensors[sparse], shape=(3, 4), sparsity=rows)
    return _added_to_input(net, net.op("DENSIFY", sparse), (3, 4))


@draws("lower_version")
def _(rng):
    return case("TRANSPOSE", data(rng)(2, 3, 4), const(rng.permutation(3)), version=6)


@draws("inline_composite", "inline_branch")
def _(rng):
    net, shape = GraphBuilder(), sizes(rng, highest=4)
    callees = [GraphBuilder(), GraphBuilder()]
    graphs = [
        each.graph(each.op(op, each.input(shape), each.constant(rng.normal())))
        for each, op in zip(callees, ("ADD", "MUL"), strict=True)
    ]
    x, y = net.input(shape), net.tensor(shape)
    if rng.random() < 0.5:
        net.node(
            "STABLEHLO_COMPOSITE", [x], [y], name=b"any", decomposition_subgraph_index=1, composite_attributes=(0,)
        )
    else:
        net.node(
            "IF", [net.constant([rng.random() < 0.5], "bool"), x], [y], then_subgraph_index=1, else_subgraph_index=2
        )
    return packed(net.graph(y), *graphs)


@draws("unroll_loop")
def _(rng):
    return counting_loop(int(rng.integers(6)), step=int(rng.integers(1, 3)))


@draws("scale_for_each_row")
def _(rng):
    net, shape = GraphBuilder(), (pick(rng, 6, 9), pick(rng, 2, 4))
    table = net.constant(rng.integers(-7, 8, shape), pick(rng, "int8", "int4"), quantization=affine(rng.random()))
    rows = net.op("EMBEDDING_LOOKUP", net.input((5,), "int32"), table, shape=(5, shape[1]), dtype="float32")
    return packed(net.graph(rows))


@draws("dequantize_at_rank_4", "look_up_quantized_rows")
def _(rng):
    net, scales = GraphBuilder(), rng.uniform(0.1, 1, pick(rng, 1, 6))
    table = net.constant(rng.integers(-7, 8, (6, 4)), pick(rng, "int8", "int4"), quantization=affine(scales))
    rows = net.op(
        "EMBEDDING_LOOKUP", net.input((5,), "int32"), net.op("DEQUANTIZE", table, dtype="float32"), dtype="float32"
    )
    return packed(net.graph(rows))
