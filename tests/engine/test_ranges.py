"""What half precision makes of a model: the warning from the CPU's ranges, and the verdict of the accelerator."""

import numpy as np
import pytest

import litesplit
from litesplit.engine.litert.interpreter import call_signature, open_interpreter
from litesplit.engine.mobile.comparison import top_choice
from litesplit.engine.mobile.ranges import pieces
from litesplit.engine.mobile.samples import SignatureCall, drawn_calls
from litesplit.engine.mobile.verify.verification import verify
from litesplit.engine.options import Precision
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Tensor
from litesplit.engine.tflite.reader import read_model
from tests import graphs
from tests.engine.rewrites import half_cases
from tests.engine.rewrites.half_cases import Net
from tests.graphs import packed
from tests.shared_models import content_of, each_model


def report_of(content):
    return litesplit.load(content).partitions(target="ml-drift")


def overflows(content):
    return [each for each in report_of(content).warnings if each.code == "overflows_in_fp16"]


def fresh():
    return Net(np.random.default_rng(0))


def squares_overflow():
    net = fresh()
    x = net("MUL", net.input((1, 4, 16), name="x"), 1000.0)
    mean = net.op("MEAN", net("SQUARE", x), net.constant([2], "int32"), shape=(1, 4, 1), keep_dims=True)
    return net.packed(net("MUL", x, net("RSQRT", net("ADD", mean, 1e-6))))


def epsilon_underflows():
    net = fresh()
    x = net("MUL", net.input((1, 2, 16), name="x"), np.array([[[1.0], [0.0]]]))
    mean = net.op("MEAN", net("SQUARE", x), net.constant([2], "int32"), shape=(1, 2, 1), keep_dims=True)
    return net.packed(net("MUL", x, net("RSQRT", net("ADD", mean, 1e-12))))


def test_the_warning_has_the_node_the_value_and_the_remedy():
    (warning,) = overflows(squares_overflow())
    assert warning.node == 1 and "reaches 9.9e+05" in warning.message and "Divide each row" in warning.message
    assert "On random inputs" in warning.message
    (warning,) = overflows(epsilon_underflows())
    assert warning.node == 3 and "falls to 1e-12" in warning.message
    (warning,) = overflows(half_cases.multiplied_mask(np.random.default_rng(0)))
    assert "(MUL)" in warning.message and "0 times that is NaN" in warning.message


def saturating():
    net = fresh()
    x = net("MUL", net.rows(), 100.0)
    return net.packed(net("MUL", x, net("TANH", net("MUL", net("MUL", net("SQUARE", x), x), 0.044))))


def causal():
    net = fresh()
    mask = np.where(np.tri(8), 0, -np.inf)[None]
    return net.packed(net("SOFTMAX", net("ADD", net.input((1, 8, 8), name="x"), mask), beta=1.0))


def dropped():
    net = fresh()
    large = net("SQUARE", net("MUL", net.input((1, 8), name="x"), np.array([1.0] * 4 + [1000] * 4)))
    return net.packed(
        net.op("SLICE", large, net.constant([0, 0], "int32"), net.constant([1, 4], "int32"), shape=(1, 4))
    )


def on_the_cpu():
    net = fresh()
    x = net("TANH", net("TANH", net("TANH", net.input((1, 8), name="x"))))
    return net.packed(net("SQUARE", net("MUL", net("L2_NORMALIZATION", x), 1000.0)))


@pytest.mark.parametrize("build", [saturating, causal, dropped, on_the_cpu])
def test_an_overflow_that_changes_no_answer_is_not_warned_of(vulkan, build):
    assert overflows(build()) == []
    assert verify(read_model(build()), accelerator=vulkan).agrees


@each_model(lambda case: "arithmetic" in case and case["file"].endswith(".tflite"), one_in=12, first="modern_bert")
def test_no_test_model_that_is_right_is_warned_of(vulkan, case):
    content = content_of(case)
    assert not overflows(content) or not verify(read_model(content), bisect=False, accelerator=vulkan).agrees


def test_a_report_says_how_little_random_inputs_show_and_what_it_did_not_run():
    assert "Give a real input" in report_of(graphs.scaler()).notes[0]
    assert not litesplit.load(graphs.scaler()).partitions(target="litert-gpu").notes
    net = fresh()
    report = report_of(net.packed(net("MUL", net.input((1, 8192, 8192), name="x"), 1e6)))
    assert "too large to run" in report.notes[0] and "its constant holds 1e+06" in report.warnings[0].message


def picture_model(*first):
    net = fresh()
    x = net.input((1, 8, 8, 3), name="x")
    return net.packed(net("SQUARE", net("MUL", net(first[0], x, first[1]) if first else x, 10.0)))


def test_pixels_are_drawn_from_0_to_255_only_where_the_file_shows_that():
    model = read_model(picture_model("MUL", 1 / 255))
    assert 250 < drawn_calls(model, model.entry_points[0], 0)[0].inputs["x"].max() <= 255
    assert [each.node for each in overflows(picture_model("SUB", 127.5))] == [2]
    unknown = report_of(picture_model())
    assert not unknown.warnings and "If it takes pixels from 0 to 255" in unknown.notes[1]


@pytest.mark.parametrize(("name", "dtype"), [("attention_mask", "int32"), ("b", "float32")])
def test_a_mask_is_drawn_with_padding_and_without(name, dtype):
    net = fresh()
    ids, mask = net.input((1, 9), "int32", name="ids"), net.input((1, 9), dtype, name=name)
    hidden = net("MUL", net("SUB", 1.0, net.op("CAST", mask, dtype="float32")), -1e9 if name == "b" else 2.0)
    model = read_model(net.packed(net("ADD", net.op("GATHER", net.constant(np.ones(999)), ids, shape=(1, 9)), hidden)))
    padded, full, *_ = (call.inputs for call in drawn_calls(model, model.entry_points[0], 0))
    assert padded[name].tolist() == [[1] * 6 + [0] * 3] and full[name].all()
    assert padded["ids"][0, :6].all() and not padded["ids"][0, 6:].any()


@each_model(lambda case: case["name"] in ("modern_qwen3", "blazeface_short_fp16", "tf_stateful", "tf_cond"))
def test_a_model_run_in_pieces_gives_its_answers(monkeypatch, case):
    monkeypatch.setattr(pieces, "_PIECE_VALUES", 1)
    model = read_model(content_of(case))
    calls, whole = drawn_calls(model, signature := model.entry_points[0], 0)[:2], open_interpreter(model.source)
    for call, got in zip(calls, pieces.run_in_pieces(model, signature, calls), strict=True):
        for name, wanted in call_signature(whole, signature, call.inputs).items():
            np.testing.assert_allclose(got[name], wanted, rtol=1e-3, atol=1e-3)


def test_a_dynamic_range_layer_runs_in_slices_on_its_dequantised_weights(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_VALUES", 50)
    net = fresh()
    model = read_model(net.packed(net.dense(net.input((1, 3, 16), name="x"), 10, stored="int8")))
    _, weights, bias = model.graphs[0].operands(model.graphs[0].nodes[0])[:3]
    call = drawn_calls(model, model.entry_points[0], 0)[0]
    (got,) = pieces.run_in_pieces(model, model.entry_points[0], [call])
    wanted = call.inputs["x"] @ (decode(weights) * weights.quantization.scale[:, None]).T + decode(bias)
    np.testing.assert_allclose(got["y"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "index", "cause"), [(squares_overflow, 1, "overflow"), (epsilon_underflows, 3, "underflow")]
)
def test_verify_tries_fp16_unasked_and_names_where_values_leave_it(vulkan, build, index, cause):
    result = verify(read_model(build()), accelerator=vulkan)
    assert [(each.precision, each.verdict) for each in result.tried] == [("exact", "agrees"), ("fp16", "wrong")]
    assert (result.precision, result.first_wrong_node.index, result.first_wrong_node.cause) == ("fp16", index, cause)
    assert [each.node for each in result.warnings] == [index] and "were random" in result.note


def test_verify_stops_at_float32_where_that_is_wrong_and_tells_rounding_from_overflow(vulkan):
    result = verify(read_model(graphs.wrong_at_node_1()), accelerator=vulkan)
    assert (result.precision, len(result.tried), result.first_wrong_node.cause) == ("exact", 1, None)
    assert "shows little" in verify(read_model(graphs.scaler()), accelerator=vulkan).note
    net = fresh()
    rounded = net.packed(net("SIN", net("MUL", net.rows(), 5000.0)))
    result = verify(read_model(rounded), None, Precision.FP16, tolerance=0.05, accelerator=vulkan)
    assert (result.first_wrong_node.op, result.first_wrong_node.cause, result.warnings) == ("SIN", "rounding", ())


def test_logits_with_a_small_error_and_other_top_choices_are_wrong(vulkan):
    net = fresh()
    content = net.packed(net("ADD", net.dense(net.input((1, 32, 16), name="x"), 50), 8000.0), "logits")
    x = np.random.default_rng(0).uniform(-1, 1, (1, 32, 16)).astype("f")
    result = verify(read_model(content), [SignatureCall("default", {"x": x})], accelerator=vulkan)
    assert result.error < 0.001 and result.outputs[0].top_choice < 0.5 and not result.agrees


@pytest.mark.parametrize(
    ("got", "wanted", "agreement", "error"),
    [
        ([[0, 1, 4]], [[0, 1, 5]], 1, 0),
        ([[0, 5, 4]], [[0, 5, 5.01]], 0, 0),
        ([[0, 5, 4]], [[0, 3, 6]], 0, 2.98 / 3),
        ([[0, 5, 4]] + [[0, 1, 4]] * 9, [[0, 3, 6]] * 10, 0.9, 0),
        ([[0, 5, 4]] * 2 + [[0, 1, 4]] * 8, [[0, 3, 6]] * 10, 0.8, 2.98 / 3),
    ],
)
def test_top_choice(got, wanted, agreement, error):
    found = top_choice(np.array(got, "f"), np.array(wanted, "f"), Tensor("logits", DType.FLOAT32, ()))
    assert found == pytest.approx((agreement, error))


def test_a_dynamic_range_model_is_held_to_the_tolerance_of_floats(vulkan):
    """The wide tolerance of a quantised model would pass this fault as rounding."""
    net = fresh()
    x = graphs.wrong_broadcast(net, net.dense(net.input((5, 8), name="x"), 8, stored="int8"))
    result = verify(read_model(net.packed(net("ADD", x, 60.0))), accelerator=vulkan)
    assert (result.precision, result.verdict) == ("exact", "wrong") and result.error < 0.05


def test_a_dynamic_range_layer_that_is_left_to_the_cpu_rounds_in_the_reference_too(vulkan):
    net = fresh()
    x = net.dense(net("MUL", net.input((1, 16), name="x"), np.array([300.0] + [1] * 15)), 16, stored="int8")
    x = net("L2_NORMALIZATION", x)
    for _ in range(3):
        x = net.dense(x, 16, stored="int8")
    result = verify(read_model(net.packed(x)), None, Precision.EXACT, accelerator=vulkan)
    assert (result.whole, result.agrees) == (False, True) and result.error < 1e-5


def test_the_gpus_memory_is_its_weights_and_the_most_live_tensors_in_fp16():
    net = GraphBuilder()
    x = net.input((1, 100, 3))
    weights = net.constant(np.ones((64, 3)), "int8", quantization=affine(0.1))
    wide = net.op("FULLY_CONNECTED", x, weights, -1, shape=(1, 100, 64), keep_num_dims=True)
    content = packed(net.graph(net.op("TANH", net.op("TANH", net.op("TANH", wide)))))
    summary, buffer = report_of(content).summary, 100 * 64 * 2
    assert (summary.largest_buffer_bytes, summary.peak_gpu_bytes) == (2 * buffer, 64 * 3 + 100 * 4 * 4 + 4 * buffer)
    assert litesplit.load(content).partitions(target="torch").summary.peak_gpu_bytes is None


@pytest.mark.long
@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (17, "int8")])
def test_the_largest_buffer_is_the_one_that_the_accelerator_asks_for(vulkan, rows, dtype):
    if "llvmpipe" not in vulkan.driver:
        pytest.skip("only the software driver has a limit that names the size")
    net, scaling = GraphBuilder(), affine(np.ones(100_000)) if dtype == "int8" else None
    weights = net.constant(np.ones((100_000, 768), dtype), dtype, quantization=scaling)
    content = packed(net.graph(net.op("FULLY_CONNECTED", net.input((rows, 768)), weights, -1, shape=(rows, 100_000))))
    result = verify(read_model(content), None, Precision.FP16, accelerator=vulkan)
    assert str(report_of(content).summary.largest_buffer_bytes) in result.problem


def test_a_limit_is_advised_only_where_an_app_can_change_it():
    model = litesplit.load(graphs.interrupted())
    causes = {
        target: [item.cause for item in model.advice(target=target).advice] for target in ("ml-drift", "litert-gpu")
    }
    assert "partition_limit" in causes["litert-gpu"] and "partition_limit" not in causes["ml-drift"]
