import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litesplit.config import Limits
from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.program import CACHED_TRACES
from litesplit.engine.tensors.samples import read_samples
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.errors import ExecutionFault, InputMismatch, TooLarge
from tests.engine.harness import Engine, assert_matches_litert, assert_same, case, const, f32, oracle_for, run_on_meta
from tests.graphs import echo, interrupted, lookup, nonzero, packed
from tools.drift.draft import pack_custom_options


def floats(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def random_graph(rng, count):
    """Branches, float16 weights, shape arithmetic and integer stretches, with several outputs."""
    net = GraphBuilder()
    pool = [net.input((-1, 4), name="x")]
    for _ in range(count):
        a, b = (pool[index] for index in rng.integers(len(pool), size=2))
        match rng.integers(6):
            case 0:
                pool.append(net.op(rng.choice(["TANH", "NEG", "ELU", "L2_NORMALIZATION"]).item(), a))
            case 1:
                pool.append(net.op(rng.choice(["ADD", "MUL", "MAXIMUM"]).item(), a, b))
            case 2:
                weights = net.op("DEQUANTIZE", net.constant(rng.uniform(-1, 1, (4, 4)), "float16"), dtype="float32")
                pool += [net.op("FULLY_CONNECTED", x, weights) for x in (a, b)]
            case 3:
                pool.append(net.op("RESHAPE", a, net.op("SHAPE", b, shape=(2,), dtype="int32", out_type=2)))
            case 4:
                codes = net.op("QUANTIZE", pool[0], dtype="int8", quantization=affine(0.013, 3))
                pool.append(net.op("DEQUANTIZE", net.op("MUL", codes, codes), dtype="float32"))
            case 5:
                pool.append(net.op("ADD", a, net.op("NEG", net.constant(rng.uniform(-1, 1, 4)))))
    return net.graph(*dict.fromkeys([pool[-1], pool[rng.integers(1, len(pool))]]))


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.integers(1, 12), st.floats(0, 1))
def test_any_split_gives_the_unsplit_answer(seed, count, share):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng, count)
    claimed = [node.origin for node in graph.nodes if rng.random() < share]
    samples = [{"x": floats(rows, 4, seed=seed)} for rows in (1, 3, 3)]
    whole, split = Engine(packed(graph)), Engine(packed(graph), claimed=claimed)
    for wanted, got in zip(whole.rows(samples), split.rows(samples), strict=True):
        assert_same(split.outputs(got), whole.on_torch(wanted), 1e-4)
        assert not any(ran.note for ran in got.ran)
    if not any(node.op == "QUANTIZE" for node in graph.nodes):
        assert_same(split.outputs(got), oracle_for(packed(graph))(samples[-1]), 1e-4)


@pytest.mark.parametrize(
    ("target", "ran"),
    [("torch", [("torch", 6)]), ("cpu", [("litert", 6)]), ("gpu-classic", [("litert", 2), ("torch", 4)])],
)
def test_a_row_reports_what_ran(target, ran):
    (row,) = assert_matches_litert(interrupted(), [{"x": floats(1, 8, 8, 4)}], target=target)
    assert [(part.backend, part.nodes) for part in row.ran] == ran


def test_a_claimed_node_that_torch_lacks_runs_on_litert_and_says_so():
    (row,) = assert_matches_litert(echo("string"), [{"x": np.array([b"a", b""], object)}], claimed=[0, 1])
    assert row.ran[0].backend == "litert"
    assert "torch holds no string tensors" in row.ran[0].note


def test_integer_nodes_get_the_reference_kernels_beside_a_node_that_has_none():
    net, options = GraphBuilder(), pack_custom_options(1, 1, 1)
    operands = net.input((1, 2, 2, 1), name="x"), net.constant(floats(1, 1, 1, 1)), net.constant([0])
    x = net.op("Convolution2DTransposeBias", *operands, custom_options=options)
    codes = net.op("QUANTIZE", x, dtype="int8", quantization=affine(0.1))
    segments = Engine(packed(net.graph(codes)), target="cpu").executable.segments
    assert [segment.function.reference for segment in segments] == [False, True]


def test_a_tensor_is_both_an_output_and_consumed(device):
    net = GraphBuilder()
    c = net.op("ADD", net.input((3,), name="a"), net.input((3,), name="b"))
    content = packed(net.graph(net.op("SUM", c, net.constant(0, "int32")), c))
    assert_matches_litert(content, [{"a": floats(3), "b": floats(3, seed=1)}] * 2, device)


def test_one_tensor_is_both_operands(device):
    net = GraphBuilder()
    x = net.input((3,), name="x")
    assert_matches_litert(packed(net.graph(net.op("DIV", x, x))), [{"x": floats(3)}], device)


@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_outputs_may_be_inputs_constants_or_folded(target, device):
    net = GraphBuilder()
    x, half = net.input((2,), name="x"), net.constant([1, 2], "float16")
    outputs = (
        x,
        net.constant([7], "int32"),
        net.op("NEG", net.op("DEQUANTIZE", half, dtype="float32")),
        net.op("NEG", x),
    )
    assert_matches_litert(packed(net.graph(*outputs)), [{"x": floats(2)}] * 2, device, target=target)


def test_a_batch_of_1_baked_into_a_reshape_is_mapped(device):
    net = GraphBuilder()
    x = net.input((1, 16, 16, 3), name="x")
    x = net.op("CONV_2D", x, net.constant(floats(4, 3, 3, 3)), net.constant(floats(4)), stride_h=1, stride_w=1)
    x = net.op("FULLY_CONNECTED", net.op("RESHAPE", x, net.constant([1, 1024], "int32")), net.constant(floats(5, 1024)))
    samples = [{"x": floats(1, 16, 16, 3, seed=seed)} for seed in range(4)]
    assert all(
        row.ran[0].mapped for row in assert_matches_litert(packed(net.graph(x)), samples, device, tolerance=2e-4)
    )


@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_a_bad_index_fails_its_own_row_alone(target, device):
    engine = Engine(lookup(), device, target)
    first, bad, last = engine.rows([{"i": np.array([index], np.int32)} for index in (0, 3, 2)])
    assert isinstance(bad.error, ExecutionFault)
    assert "node 0 (GATHER)" in str(bad.error)
    assert [engine.outputs(row)["y"].item() for row in (first, last)] == [10, 30]


def test_the_lowest_integer_over_minus_one_does_not_trap(device):
    for op in "DIV", "FLOOR_DIV", "FLOOR_MOD":
        row = case(op, const([-(2**31)]), const([-1]))
        engine = Engine(row.content, device)
        assert [y.item() for y in engine.on_torch(engine.rows([{}])[0]).values()] == [
            0 if op == "FLOOR_MOD" else -(2**31)
        ]


@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_rows_may_give_outputs_of_different_and_empty_shapes(target, device):
    samples = [{"x": np.array(mask, bool)} for mask in ([1, 0, 1], [0, 0, 0])]
    assert_matches_litert(nonzero(), samples, device, target=target)


def test_shapes_that_a_node_rejects_are_explained_by_litert():
    engine = Engine(case("ADD", f32(3), f32(3).const).content)
    (row,) = engine.rows([{"t0": floats(4)}])
    assert "node 0 (ADD)" in str(row.error)
    assert "[4] and [3]" in str(row.error)


def test_shape_arithmetic_leaves_no_step():
    assert len(run_on_meta(echo("float32", (-1, -1)), {"x": floats(2, 3)})) == 0


def test_ever_new_shapes_free_old_traces_and_share_the_weights():
    net = GraphBuilder()
    weights = net.op("DEQUANTIZE", net.constant(floats(4, 4), "float16"), dtype="float32")
    engine = Engine(packed(net.graph(net.op("FULLY_CONNECTED", net.input((-1, 4), name="x"), weights))))
    engine.rows([{"x": floats(1, 4)}])
    traces, remembered = engine.executable.segments[0].program.traces, len(engine.loaded.weights.cache)
    first = weakref.ref(next(iter(traces.values())).recording)
    engine.rows([{"x": floats(length, 4)} for length in range(2, CACHED_TRACES + 9)])
    gc.collect()
    assert (len(traces), first(), len(engine.loaded.weights.cache)) == (CACHED_TRACES, None, remembered)


def in_half(graph, device, **sample):
    engine = Engine(packed(graph), device, precision=Precision.FP16)
    (y,) = engine.on_torch(engine.rows([sample])[0]).values()
    (wanted,) = oracle_for(packed(graph))(sample).values()
    return y, wanted


@pytest.mark.parametrize("epsilon", [1e-5, 1e-12])
@pytest.mark.parametrize("spread", [0, 1e-3, 2000])
def test_normalising_in_half_precision_stays_finite_and_close(epsilon, spread, device):
    net = GraphBuilder()
    x, axis = net.input((2, 64), name="x"), net.constant([1], "int32")
    centred = net.op("SUB", x, net.op("MEAN", x, axis, keep_dims=True))
    variance = net.op("MEAN", net.op("MUL", centred, centred), axis, keep_dims=True)
    scaled = net.op("MUL", centred, net.op("RSQRT", net.op("ADD", variance, net.constant(epsilon))))
    np.testing.assert_allclose(
        *in_half(net.graph(scaled), device, x=floats(2, 64) * spread), atol=5e-3, equal_nan=False
    )


def test_a_mask_beyond_half_precision_stays_finite(device):
    net = GraphBuilder()
    masked = net.op("ADD", net.input((3,), name="x"), net.op("MUL", net.input((3,), name="m"), net.constant(-1e9)))
    graph = net.graph(net.op("SOFTMAX", masked, beta=1.0))
    np.testing.assert_allclose(
        *in_half(graph, device, x=floats(3), m=np.float32([0, 1, 0])), atol=1e-3, equal_nan=False
    )


def test_half_precision_really_rounds_layers_but_not_ids(device):
    net = GraphBuilder()
    layer = net.graph(net.op("FULLY_CONNECTED", net.input((1, 1), name="x"), net.constant([[1]])))
    assert in_half(layer, device, x=np.float32([[2049]]))[0] == 2048
    net = GraphBuilder()
    ids = net.graph(net.op("CAST", net.input((1,), name="x"), dtype="int32"))
    assert in_half(ids, device, x=np.float32([2049]))[0] == 2049


@pytest.mark.parametrize(
    ("declared", "given_shape", "row_shape", "joined"),
    [
        ((1, 2), (1, 2), (1, 2), (1, 2)),
        ((-1, 2), (5, 2), (5, 2), (5, 2)),
        ((1, 2), (5, 1, 2), (1, 2), (5, 1, 2)),
        ((-1, 2), (5, 3, 2), (3, 2), (5, 3, 2)),
        ((), (5,), (), (5,)),
        ((1, 2), (5, 2), (1, 2), (5, 2)),
        ((1, 2), (2,), (1, 2), (1, 2)),
        ((-1, 2), (2,), (1, 2), (1, 2)),
    ],
)
def test_shapes_are_read_by_the_first_rule_that_fits(declared, given_shape, row_shape, joined):
    samples = read_samples({"x": floats(*given_shape)}, {"x": declared}, Limits())
    rows = [samples.sample(position)["x"] for position in range(samples.count)]
    assert {row.shape for row in rows} == {row_shape}
    np.testing.assert_array_equal(samples.as_requested(samples.stacked["x"]), floats(*joined))


def test_an_output_without_a_leading_1_gains_an_axis():
    samples = read_samples({"x": floats(5, 2)}, {"x": (1, 2)}, Limits())
    assert samples.as_requested(floats(5, 3)).shape == (5, 3)


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([(1, 3), (1, 2)], InputMismatch, r"\[1, 3\], but the model takes \[1, 2\]"),
        ([(4, 2), (5, 2)], InputMismatch, "same length"),
        ([(0, 2), (0, 2)], InputMismatch, "0 samples"),
        ([(9, 2), (9, 2)], TooLarge, "LITESPLIT_MAX_SAMPLES"),
    ],
)
def test_shapes_that_fit_no_rule_are_refused(shapes, error, message):
    with pytest.raises(error, match=message):
        read_samples(
            {"a": floats(*shapes[0]), "b": floats(*shapes[1])}, {"a": (1, 2), "b": (1, 2)}, Limits(max_samples=8)
        )
