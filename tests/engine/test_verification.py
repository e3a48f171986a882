"""Verdicts of LiteRT's real GPU accelerator, and the search for the first wrong node."""

import sys
import threading

import numpy as np
import pytest

import litesplit
from litesplit.engine.mobile.comparison import distance
from litesplit.engine.mobile.samples import SignatureCall, drawn_calls
from litesplit.engine.mobile.verify.accelerator.jobs import Hardware
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.mobile.verify.verification import verify
from litesplit.engine.options import Precision
from litesplit.engine.results.encoding import to_plain
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Signature, Tensor
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import ExecutionFault, NotRunnable, TooLarge
from tests import graphs
from tests.graphs import packed, wrong_broadcast
from tests.shared_models import named, needs_models


@pytest.fixture
def verified(vulkan):
    def in_one_precision(content, calls=None, precision=Precision.EXACT, **options):
        return verify(read_model(content), calls, precision, accelerator=vulkan, **options)

    return in_one_precision


def place(result):
    node = result.first_wrong_node
    return node and (node.subgraph, node.index, node.op)


@needs_models
@pytest.mark.parametrize(
    ("name", "index", "op", "reproduced_by"),
    [
        ("edge_pad3", 0, "PAD", [0]),
        ("edge_addout", 1, "SUM", [0, 1]),
        ("torch_groupnorm", 23, "AVERAGE_POOL_2D", [22, 23]),
        # Cut short before node 65, this model has its largest partition elsewhere, and seems right.
        ("modern_dinov2", 42, "MUL", [42]),
        pytest.param("modern_swin", 201, "ADD", [201], marks=pytest.mark.long),
        pytest.param("blazeface_full_sparse", 11, "CONV_2D", [11], marks=pytest.mark.long),
    ],
)
def test_the_first_wrong_node_of_real_models_is_named(verified, name, index, op, reproduced_by):
    result = verified(named(name))
    assert (result.compiles, result.agrees, place(result)) == (True, False, (0, index, op))
    assert result.first_wrong_node.reproduced_by == reproduced_by


@needs_models
@pytest.mark.parametrize(("name", "whole"), [("modern_bert_int64", False), ("edge_cnn_dyn", True)])
def test_right_models_are_cleared(verified, name, whole):
    result = verified(named(name))
    assert (result.agrees, result.whole, result.problem, result.first_wrong_node) == (True, whole, None, None)


def test_only_a_model_that_needs_no_cpu_is_whole(verified):
    assert verified(graphs.scaler()).whole
    split = graphs.interrupted()
    assert (result := verified(split)).agrees and not result.whole


def test_a_tensor_that_a_cut_would_make_an_output_is_not_blamed(verified):
    """As an output that SUM reads too, the ADD would bring on a fault that this model does not have."""
    net = GraphBuilder()
    added = net.op("ADD", net.input((1, 4, 4, 4)), net.input((1, 4, 4, 4)))
    total = net.op("SUM", added, net.constant([0, 1, 2, 3], "int32"), shape=(1, 1, 1, 1), keep_dims=True)
    assert not verified(packed(net.graph(added, total)), bisect=False).agrees
    scaled = net.op("MUL", added, total)
    rows = net.op("RESHAPE", scaled, net.constant([8, 8], "int32"), shape=(8, 8))
    result = verified(packed(net.graph(net.op("ADD", rows, net.constant(np.ones((1, 1, 8))), shape=(1, 8, 8)))))
    assert place(result) == (0, 4, "ADD")


def test_every_signature_is_tried(verified):
    right, wrong = GraphBuilder(), GraphBuilder()
    outputs = right.op("TANH", right.input((5, 8))), wrong_broadcast(wrong, wrong.input((5, 8)))
    signatures = tuple(Signature(key, i, {"x": 0}, {"y": outputs[i]}) for i, key in enumerate("ab"))
    content = packed(right.graph(outputs[0]), wrong.graph(outputs[1]), signatures=signatures)
    result = verified(content)
    assert ([output.agrees for output in result.outputs], place(result)) == ([True, False], (1, 0, "ADD"))
    assert verified(content, signature="a").agrees


def test_a_wrong_node_is_found_in_a_called_graph(verified):
    net, right, wrong = GraphBuilder(), GraphBuilder(), GraphBuilder()
    shaped = right.op("RESHAPE", right.input((5, 8)), right.constant([1, 5, 8], "int32"), shape=(1, 5, 8))
    operands = net.input((1,), "bool", name="c"), net.input((5, 8), name="x")
    y = net.op("IF", *operands, shape=(1, 5, 8), dtype="float32", then_subgraph_index=2, else_subgraph_index=1)
    content = packed(net.graph(y), right.graph(shaped), wrong.graph(wrong_broadcast(wrong, wrong.input((5, 8)))))
    x = np.random.default_rng(0).random((5, 8), np.float32)
    assert place(verified(content, [SignatureCall("default", {"c": np.array([True]), "x": x})])) == (2, 0, "ADD")


def test_an_overflow_in_fp16_is_named(verified):
    assert verified(graphs.overflowing()).agrees
    assert place(verified(graphs.overflowing(), None, Precision.FP16)) == (0, 1, "MUL")


def test_a_small_fault_does_not_pass_as_fp16_rounding(verified):
    net = GraphBuilder()
    content = packed(net.graph(net.op("ADD", wrong_broadcast(net, net.input((5, 8))), net.constant(60))))
    result = verified(content, None, Precision.FP16)
    assert result.error < 0.05 and place(result) == (0, 0, "ADD")
    assert verified(content, None, Precision.FP16, tolerance=0.05).agrees
    assert place(verified(content, bisect=False)) is None


def after(*steps, wrong=False, shape=(5, 8)):
    """A model of these steps, each an operator with its constant or none, behind a node that is wrong or right."""
    net = GraphBuilder()
    x = net.input(shape, name="x")
    x = wrong_broadcast(net, x) if wrong else net.op("NEG", x)
    for op, *constant in steps:
        x = net.op(op, x, *map(net.constant, constant))
    return packed(net.graph(x))


NO_REFERENCE = {
    "holds NaN": [("ABS",), ("SUB", 1e6), ("SQRT",)],
    "is mostly infinite": [("ABS",), ("ADD", 100), ("EXP",)],
    "hardly changes": [("TANH",), ("SUB", 2), ("RELU",)],
}


@pytest.mark.parametrize("precision", [Precision.EXACT, Precision.FP16])
@pytest.mark.parametrize("cause", NO_REFERENCE)
def test_nothing_is_verified_where_no_input_makes_the_cpu_a_reference(verified, cause, precision):
    result = verified(after(*NO_REFERENCE[cause], wrong=True), None, precision)
    assert (result.verdict, result.agrees, result.error, result.outputs[0].agrees) == ("unverified", False, None, False)
    assert result.problem.startswith("Nothing was verified") and cause in result.problem


@pytest.mark.parametrize("steps", [[("SUB", 20), ("RELU",)], [("MUL", 1e-9)], [("ADD", 1e5)]], ids=str)
def test_a_fault_that_the_usual_inputs_hide_never_agrees_and_its_absence_does(verified, steps):
    assert verified(after(*steps)).agrees
    assert not verified(after(*steps, wrong=True), bisect=False).agrees


def test_inputs_are_found_that_show_a_fault_behind_a_dead_activation(verified):
    assert place(verified(after(("SUB", 20), ("RELU",), wrong=True))) == (0, 0, "ADD")


def test_the_users_input_is_not_replaced_where_its_answer_shows_nothing(verified):
    def verdict(content, value):
        return verified(content, [SignatureCall("default", {"x": np.full((5, 8), value, np.float32)})]).verdict

    assert [verdict(after(("SQRT",)), value) for value in (-4, 4, 0)] == ["agrees", "unverified", "unverified"]


def test_the_tolerance_stops_growing_where_rounding_decides_the_answer(verified):
    net = GraphBuilder()
    x = net.input((1, 256), name="x")
    noise = net.op("SUB", net.op("LOG", net.op("EXP", net.op("TANH", x))), net.op("TANH", x))
    result = verified(packed(net.graph(net.op("MUL", noise, net.constant(1e7)))))
    assert (result.verdict, result.outputs[0].tolerance) == ("unverified", 0.05)
    assert "rounding alone" in result.problem


@pytest.mark.parametrize("wrong", [False, True])
def test_what_the_cpu_flattens_is_judged_where_the_accelerator_hands_it_over(verified, wrong):
    result = verified(after(("ABS",), ("ADD", 1), ("RELU_0_TO_1",), wrong=wrong))
    assert (result.verdict, place(result)) == (("wrong", (0, 0, "ADD")) if wrong else ("agrees", None))


def test_a_dynamic_range_layer_is_held_against_floats_where_the_cpu_rounds_its_input_away(verified):
    net, weights = GraphBuilder(), np.random.default_rng(0).integers(-127, 127, (8, 16))
    weights[:, 0] = 0
    x = net.op("MUL", net.input((1, 16), name="x"), net.constant([1e4] + [1] * 15))
    stored = net.constant(weights, "int8", quantization=affine(0.01))
    result = verified(packed(net.graph(net.op("FULLY_CONNECTED", x, stored, -1, shape=(1, 8)))))
    assert result.agrees and result.error < 1e-5


def test_nothing_is_verified_where_the_accelerator_takes_no_node(verified):
    result = verified(graphs.one_node("L2_NORMALIZATION"))
    assert (result.verdict, result.compiles, result.agrees) == ("unverified", True, False)
    assert "takes no node" in result.problem


@pytest.mark.parametrize(
    "build", [graphs.past_the_drivers_limit, pytest.param(lambda: graphs.weighty(130), marks=pytest.mark.long)]
)
def test_a_model_that_passes_the_drivers_limit_is_neither_wrong_nor_right(verified, vulkan, build):
    if "llvmpipe" not in vulkan.driver:
        pytest.skip("the limit is the software driver's")
    result = verified(build())
    assert (result.verdict, result.first_wrong_node) == ("unverified", None)
    assert "limit of this machine's Vulkan driver" in result.problem and "134217728" in result.problem


@pytest.mark.parametrize(("op", "dtype"), [("GREATER", "bool"), ("ARG_MAX", "int32")])
def test_the_verdict_on_labels_is_json(verified, op, dtype):
    net = GraphBuilder()
    x = net.input((6, 8), name="x")
    if op == "GREATER":
        y = net.op(op, x, net.constant(0.5), dtype=dtype)
    else:
        y = net.op(op, x, net.constant(1, "int32"), shape=(6,), dtype=dtype, output_type=2)
    assert to_plain(verified(packed(net.graph(y))))["outputs"][0]["agrees"] is True


def test_a_refusal_gives_its_reason_every_time(verified):
    for _ in range(2):
        result = verified(graphs.nonzero())
        assert (result.compiles, result.agrees, result.error) == (False, False, None)
        assert "dynamic-sized" in result.problem


def test_state_is_carried_from_call_to_call(vulkan):
    calls = [SignatureCall("add", {"i": np.array([2], np.int32)})] * 2
    totals = [outputs["total"].item() for outputs in vulkan.run(graphs.accumulator(), calls, Hardware.CPU).outputs]
    assert totals == [103, 106]


def test_inputs_that_the_cpu_refuses_are_the_callers_fault(verified):
    with pytest.raises(ExecutionFault, match="cannot run these inputs"):
        verified(graphs.lookup(), [SignatureCall("default", {"i": np.array([7], np.int32)})])


def test_drawn_indices_span_their_table_and_stay_inside_it():
    net = GraphBuilder()
    looked_up = net.op("GATHER", net.constant(np.zeros(50)), net.input((999,), "int32", name="i"), shape=(999,))
    model = read_model(packed(net.graph(looked_up)))
    assert set(drawn_calls(model, model.entry_points[0], 0)[0].inputs["i"]) == set(range(50))


@pytest.mark.parametrize(("length", "error"), [(-7, NotRunnable), (2**28, TooLarge)])
def test_no_input_is_drawn_in_a_damaged_shape(length, error):
    model = read_model(graphs.scaler(shape=(1, length)))
    with pytest.raises(error, match="export the model"):
        drawn_calls(model, model.entry_points[0], 0)


def test_a_hang_is_ended_at_the_deadline_and_the_next_job_runs(verified):
    result = verified(graphs.counting_loop(limit=1, step=0), seconds=1)
    assert (result.timed_out, result.agrees) == (True, False) and "did not end in 1 s" in result.problem
    assert verified(graphs.scaler()).agrees


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_crash_is_an_outcome():
    with Accelerator() as accelerator:
        assert accelerator.run(graphs.scaler(), hardware=Hardware.CPU).compiles
        threading.Timer(0.1, accelerator._child.terminate).start()
        calls = [SignatureCall("default", {"x": np.ones(2, np.float32)})]
        outcome = accelerator.run(graphs.counting_loop(limit=1, step=0), calls, Hardware.CPU)
    assert "crashed" in outcome.problem and not outcome.timed_out


@pytest.mark.parametrize(
    ("dtype", "scale", "got", "wanted", "expected"),
    [
        ("float32", None, [5, -65504, 1], [np.nan, -np.inf, 1], 0),
        ("float32", None, [np.nan, 1], [1, 1], np.inf),
        ("float32", None, [0, 1], [-np.inf, 1], np.inf),
        ("int8", 1, [1, 4], [0, 5], 0),
        ("int8", 1, [0, 2], [0, 4], 0.5),
        ("int32", None, [1001, 2, 3, 4], [1000, 2, 3, 4], 0.25),
    ],
)
def test_distance(dtype, scale, got, wanted, expected):
    tensor = Tensor("y", DType(dtype), (len(got),), quantization=scale and affine(scale))
    assert distance(np.array(got, dtype), np.array(wanted, dtype), tensor) == expected


@pytest.mark.vulkan
def test_python_takes_a_batch_in_a_shape_of_its_own():
    result = litesplit.load(graphs.scaler(shape=(-1, 2))).verify({"x": np.ones((4, 3, 2))})
    assert isinstance(result, litesplit.Verification)
    assert (result.agrees, result.samples, result.problem) == (True, 4, None)
