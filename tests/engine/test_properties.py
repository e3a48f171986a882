"""Shapes, options and quantisation parameters that no table lists."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.engine.cases.layers import CONVENTIONS, pool, sliding
from tests.engine.cases.quantized import layer, lowest
from tests.engine.cases.recurrent import SEQUENCE_LSTM, VARIANTS, integer_lstm
from tests.engine.harness import assert_matches_litert, case, const, f32, i8, i16, u8

sizes, small = st.integers(1, 9), st.integers(1, 3)
pairs, paddings, activations = st.tuples(small, small), st.integers(0, 1), st.integers(0, 3)
jitter = st.floats(0.3, 3)
kinds = st.one_of(
    st.tuples(st.just(i8), st.integers(-128, 127), st.just(1)),
    st.tuples(st.just(u8), st.integers(0, 255), st.just(1)),
    st.just((i16, 0, 1 / 256)),
)


def holds(row, device, steps=1):
    assert_matches_litert(row.content, [row.sample(seed) for seed in range(2)], device, steps=steps)


@given(st.none() | kinds, st.booleans(), sizes, sizes, small, pairs, pairs, pairs, paddings, activations, jitter)
def test_convolutions(device, kind, depthwise, height, width, depth, window, stride, dilation, padding, fused, scale):
    assume(not padding or min(np.subtract((height, width), np.multiply(np.subtract(window, 1), dilation))) > 0)
    options = sliding(stride, dilation, padding, fused_activation_function=fused)
    op, x, weights = "CONV_2D", (2, height, width, depth), (4, *window, depth)
    if depthwise:
        op, weights, options = "DEPTHWISE_CONV_2D", (1, *window, 2 * depth), options | {"depth_multiplier": 2}
    if kind:
        holds(layer(op, kind, x, weights, 3 * depthwise, 0.1 * scale, **options), device)
    else:
        holds(case(op, f32(*x), f32(*weights).const, f32(weights[3 * depthwise]).const, **options), device)


@given(st.none() | kinds, sizes, sizes, pairs, pairs, paddings, jitter)
def test_transposed_convolutions(device, kind, height, width, window, stride, padding, scale):
    reach = np.subtract((height, width), window) // stride + 1 if padding else -(-np.array((height, width)) // stride)
    assume(min(reach) > 0)
    x, weights, size, options = (
        (1, *reach.tolist(), 2),
        (3, *window, 2),
        [1, height, width, 3],
        sliding(stride, padding=padding),
    )
    if kind:
        holds(layer("TRANSPOSE_CONV", kind, x, weights, result=0.1 * scale, size=size, **options), device)
    else:
        holds(case("TRANSPOSE_CONV", const(size), f32(*weights).const, f32(*x), out=f32(), **options), device)


@given(
    st.none() | kinds,
    st.sampled_from(["MAX_POOL_2D", "AVERAGE_POOL_2D"]),
    sizes,
    sizes,
    st.tuples(sizes, sizes),
    pairs,
    paddings,
    activations,
)
def test_pooling(device, kind, op, height, width, window, stride, padding, fused):
    assume(not padding or (height >= window[0] and width >= window[1]))
    x = kind[0](1, height, width, 3).q(0.05, kind[1]) if kind else f32(1, height, width, 3)
    holds(pool(op, x, window, stride, padding, fused_activation_function=fused), device)


@given(
    st.none() | kinds,
    st.sampled_from(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]),
    sizes,
    sizes,
    st.lists(st.integers(1, 40), min_size=2, max_size=2),
    st.sampled_from(CONVENTIONS),
)
def test_resizing(device, kind, op, height, width, size, convention):
    x = kind[0](1, height, width, 3).q(0.05, kind[1]) if kind else f32(1, height, width, 3)
    holds(case(op, x, const(size), **convention), device)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(sizes, st.integers(-11, 11), st.integers(-11, 11), st.sampled_from([-3, -1, 1, 2])),
        min_size=1,
        max_size=4,
    ),
    st.integers(0, 15),
    st.integers(0, 15),
)
def test_strided_slices(device, axes, begin_mask, end_mask):
    shape, *ranges = zip(*axes, strict=True)
    # LiteRT aborts on a range that runs backwards from where it ends.
    picks = [
        range(n)[None if begin_mask >> i & 1 else a : None if end_mask >> i & 1 else b : s]
        for i, (n, a, b, s) in enumerate(axes)
    ]
    assume(all(pick.step > 0 or pick.start != pick.stop for pick in picks))
    holds(case("STRIDED_SLICE", f32(*shape), *map(const, ranges), begin_mask=begin_mask, end_mask=end_mask), device)


# A multiplier that is wrong in its last bits shows in one result of thousands, so these are large.
@settings(max_examples=60)
@given(kinds, st.sampled_from(["ADD", "SUB", "MUL", "DIV"]), jitter, jitter, jitter, activations)
def test_integer_arithmetic(device, kind, op, first, second, result, fused):
    make, zero, fine = kind
    y = make(200).between(zero + 1, 127 // fine) if op == "DIV" else make(200)
    assume(op != "DIV" or zero < 127)
    operands = make(200, 1).q(0.04 * first * fine, zero), y.q(0.03 * second * fine, zero)
    holds(case(op, *operands, out=make().q(0.05 * result * fine, zero), fused_activation_function=fused), device)


@settings(max_examples=30)
@given(kinds, st.integers(1, 3000), jitter, activations)
def test_integer_dense_layers(device, kind, depth, scale, fused):
    holds(
        layer(
            "FULLY_CONNECTED",
            kind,
            (40, depth),
            (30, depth),
            result=0.1 * scale * depth**0.5,
            fused_activation_function=fused,
        ),
        device,
    )


@settings(max_examples=40)
@given(kinds, st.sampled_from(["MEAN", "SUM"]), sizes, sizes, st.sets(st.integers(0, 2), min_size=1), jitter)
def test_integer_reductions(device, kind, op, height, width, axes, scale):
    make, zero, _ = kind
    holds(
        case(op, make(height, width, 300).q(0.04, zero), const(sorted(axes)), out=make().q(0.04 * scale, zero)), device
    )


@settings(max_examples=40)
@given(kinds, st.integers(1, 300), jitter, jitter)
def test_integer_softmax(device, kind, classes, scale, beta):
    make, zero, fine = kind
    out = make().q(2**-15 if make is i16 else 2**-8, lowest(make))
    holds(case("SOFTMAX", make(100, classes).q(0.05 * scale * fine, zero), out=out, beta=beta), device)


@settings(max_examples=12)
@given(st.sampled_from(VARIANTS), st.integers(9, 15), st.sampled_from([0, 0.7]))
def test_integer_lstms(device, variant, bits, clip):
    holds(integer_lstm(SEQUENCE_LSTM, (2, 30, 5), cell=2.0**-bits, cell_clip=clip, **variant), device, steps=2)
