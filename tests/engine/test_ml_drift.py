"""The target `ml-drift`, against records of the real accelerator and against the accelerator itself."""

import json

import numpy as np
import pytest
from flatbuffers import flexbuffers

from benchmarks.models import FOLDER
from litesplit.engine.analysis import ModelAnalysis
from litesplit.engine.options import TargetOptions
from litesplit.engine.partition.delegates.drift.table import BUILTIN, COMPOSITE, CUSTOM
from litesplit.engine.partition.verdicts import Cause
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tests.graphs import merging_rows
from tests.shared_models import content_of, each_model
from tools.drift.compare import compare
from tools.drift.draft import pack_custom_options
from tools.drift.graphs import Case, generate
from tools.drift.recipes import RECIPES

DRIFT = TargetOptions("ml-drift")


def model_of(build):
    net = GraphBuilder()
    return TfliteModel((net.graph(build(net)),))


def report_on(model):
    return ModelAnalysis(model).report(DRIFT)


def ints(net, values):
    return net.constant(values, "int32")


def record_of(case):
    """What the accelerator said of a real model, unless it crashed."""
    record = json.loads((FOLDER / "accelerator.json").read_text()).get(case["name"])
    return record if record and not str(record["refused"]).startswith("signal") else None


@each_model(record_of)
def test_claims_what_the_real_accelerator_claimed(case):
    record, report = record_of(case), report_on(read_model(content_of(case)))
    assert report.summary.delegate_applies == (not record["refused"])
    for claimed in record["claimed"]:
        assert claimed in [sorted(subgraph.ops_to_replace) for subgraph in report.subgraphs]


@pytest.mark.parametrize(
    ("build", "cause", "subject", "quoted"),
    [
        (lambda n: n.op("RELU_0_TO_1", n.input((4,))), Cause.OPERATOR, "RELU_0_TO_1", "RELU_0_TO_1"),
        (lambda n: n.op("TANH", n.input((1, 1, 1, 2, 3))), Cause.RANK, "", "[1, 1, 1, 2, 3]"),
        (lambda n: n.op("NEG", n.input((4,), "int64")), Cause.TYPE, "int64", "int64[4]"),
        (lambda n: n.op("SUB", n.input((4,)), n.input((4,)), version=3), Cause.VERSION, "SUB", "version 3"),
        (lambda n: n.op("SUB", x := n.input((4,)), x), Cause.OPERANDS, "SUB", "tensor 0 twice"),
        (lambda n: n.op("MUL", n.input((4,)), n.input(())), Cause.OPERANDS, "MUL", "float32[]"),
        (lambda n: n.op("BATCH_MATMUL", n.input((2, 4, 4)), n.input((4, 4))), Cause.OPERANDS, "BATCH_MATMUL", "[4, 4]"),
        (
            lambda n: n.op("CONCATENATION", n.input((4,)), n.constant([1], "int8", quantization=affine([1, 2]))),
            Cause.OPERANDS,
            "CONCATENATION",
            "has 2",
        ),
    ],
)
def test_a_refusal_names_its_cause_and_quotes_the_value(build, cause, subject, quoted):
    ((refusal,),) = plan_for(model_of(build), DRIFT).verdicts
    assert (refusal.cause, refusal.subject) == (cause, subject)
    assert quoted in refusal.reason


def test_a_variable_refuses_the_file_only_in_compiled_model():
    model = model_of(lambda n: n.op("ADD", n.input((4,)), n.tensor((4,), is_variable=True)))
    report = report_on(model)
    assert not report.summary.delegate_applies
    assert [(warning.code, warning.node, warning.tensor) for warning in report.warnings] == [("variable_tensor", 0, 1)]
    assert ModelAnalysis(model).report(TargetOptions("litert-gpu")).summary.delegate_applies


@pytest.mark.parametrize("dynamic", [False, True])
def test_mediapipe_operators_need_no_cpu_kernel_and_hide_no_dynamic_tensor(dynamic):
    def build(net):
        x, window = net.input((1, 2, 2, 4)), pack_custom_options(1, 2, 2, 2, 2, 0)
        spread = net.op("MaxUnpooling2D", x, net.input((1, 2, 2, 4)), shape=(1, 4, 4, 4), custom_options=window)
        return net.op("TILE", spread, net.input((4,), "int32") if dynamic else ints(net, [1, 1, 1, 1]))

    report = report_on(model_of(build))
    assert [(w.code, w.node) for w in report.warnings] == ([("dynamic_tensor", 1)] if dynamic else [])
    assert report.summary.whole != dynamic


def held_against(vulkan, model, build=False):
    result = compare(Case(0, write_model(model), model, {}), vulkan, build)
    return result.kind, result.difference


def weights_only(net):
    stored = net.constant(np.ones((4, 8)), "int8", quantization=affine(0.1))
    weights = net.op("DEQUANTIZE", stored, dtype="float32", version=2)
    return net.op("FULLY_CONNECTED", net.input((1, 8)), weights, -1, shape=(1, 4))


def select_by_row(net):
    return net.op(
        "SELECT_V2", net.input((5,), "bool"), net.input((1, 5)), net.input((1, 5)), shape=(1, 5), dtype="float32"
    )


def constant_lookup(net):
    indices, table = net.constant([1, 0], "int32"), net.constant(np.eye(4))
    return net.op("EMBEDDING_LOOKUP", indices, table, shape=(2, 4), dtype="float32")


def runtime_table(net):
    table = net.input((4, 4), "int8", quantization=affine(0.1))
    return net.op("EMBEDDING_LOOKUP", net.input((2,), "int32"), table, shape=(2, 4), dtype="float32")


def lone_constant(net):
    return net.op("PACK", net.constant([1, 2]), shape=(1, 2), values_count=1)


@pytest.mark.parametrize(
    "build",
    [
        *(weights_only, select_by_row, lambda n: basic_lstm(n, constants=(0, 2))),
        constant_lookup,
        *(pytest.param(build, marks=pytest.mark.long) for build in (runtime_table, lone_constant)),
    ],
)
def test_a_model_that_fails_to_build_is_not_whole(vulkan, build):
    model = model_of(build)
    assert held_against(vulkan, model, build=True) == ("failed to build", None)
    summary = report_on(model).summary
    assert (summary.whole, summary.cpu_nodes) == (False, 0)


@pytest.mark.parametrize(("rows", "kind"), [(8, "whole"), (9, "failed to build")])
def test_a_quantised_dense_layer_that_merges_many_rows_fails_to_build(vulkan, rows, kind):
    assert held_against(vulkan, read_model(merging_rows(rows)), build=True) == (kind, None)


@pytest.mark.parametrize(("axis", "shape", "kind"), [(0, (2, 3), "whole"), (-1, (3, 2), "failed to build")])
def test_packing_a_tensor_twice_fails_to_build_only_where_it_is_not_reshaped(vulkan, axis, shape, kind):
    model = model_of(lambda net: net.op("PACK", x := net.input((3,)), x, shape=shape, axis=axis, values_count=2))
    assert held_against(vulkan, model, build=True) == (kind, None)


def test_a_composite_that_crashes_the_accelerator_is_not_whole(vulkan):
    assert held_against(vulkan, group_norm([3]), build=True) == ("failed to build", None)


@pytest.mark.parametrize("count", [5, 23, 24, 25, 40, 60, 100, 129, 150])
def test_breaks_ties_as_the_accelerator_does(vulkan, count):
    def build(net):
        x = net.input((1, 4))
        for size in np.random.default_rng(count).integers(1, 4, count):
            for _ in range(size):
                x = net.op("TANH", x)
            x = net.op("L2_NORMALIZATION", x)
        return x

    assert held_against(vulkan, model_of(build)) == ("split", None)


def test_judges_by_the_shapes_that_litert_computes(vulkan):
    def build(net):
        x = net.input((2, 4))
        return net.op("MUL", x, net.op("TANH", x, shape=()))

    assert held_against(vulkan, model_of(build), build=True) == ("whole", None)


def halves(net, shape):
    return net.op("DEQUANTIZE", net.constant(np.ones(shape), "float16"), dtype="float32", version=3)


def basic_lstm(net, dtype="float32", constants=(2, 3), state=None):
    shapes = (1, 3), (1, 2), (8, 5), (8,), (1, 2)
    inputs = [
        net.constant(np.ones(shape), dtype) if position in constants else net.input(shape, dtype)
        for position, shape in enumerate(shapes[:4])
    ]
    inputs.append(state(net, shapes[4]) if state else net.input(shapes[4], dtype))
    outputs = [net.tensor((1, size), dtype) for size in (2, 2, 5, 8)]
    net.node("LSTM", inputs, outputs, kernel_type=1, fused_activation_function=4, version=2)
    return outputs[0]


def hybrid_transposed_conv(net, channels):
    weights, shape = net.input((channels, 1, 1, 2), "int8", quantization=affine(0.1)), (1, 2, 2, channels)
    inputs = ints(net, shape), weights, net.input((1, 2, 2, 2))
    return net.op("TRANSPOSE_CONV", *inputs, shape=shape, dtype="float32", stride_w=1, stride_h=1)


def padded_constant(net, dtype):
    return net.op("PAD", net.constant(np.ones((1, 2, 2)), dtype), ints(net, [[0, 0], [0, 0], [1, 0]]), shape=(1, 2, 3))


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (basic_lstm, "whole"),
        (lambda n: basic_lstm(n, constants=(0, 2)), "whole"),
        (lambda n: basic_lstm(n, constants=(0, 2, 3)), "none claimed"),
        (lambda n: basic_lstm(n, "float16", constants=(1, 2, 3)), "whole"),
        (lambda n: basic_lstm(n, state=halves), "none claimed"),
        (lambda n: hybrid_transposed_conv(n, 1), "whole"),
        (lambda n: hybrid_transposed_conv(n, 2), "none claimed"),
        (lambda n: padded_constant(n, "int32"), "whole"),
        (lambda n: padded_constant(n, "int16"), "none claimed"),
        (lambda n: n.op("TANH", n.input((1,) * 8)), "none claimed"),
        (lambda n: n.op("TANH", n.input((1,) * 9)), "refused"),
    ],
)
def test_agrees_with_the_accelerator_on_rare_operands(vulkan, build, kind):
    assert held_against(vulkan, model_of(build)) == (kind, None)


def composite(name, operands, attributes):
    """A model of one composite, whose decomposition only has the right shape."""
    net, body = GraphBuilder(), GraphBuilder()
    inputs = operands(net)
    first, *_ = [body.input(net.tensors[index].shape) for index in inputs]
    stored = tuple(flexbuffers.Dumps(attributes))
    result = net.tensor(net.tensors[inputs[0]].shape)
    net.node(
        "STABLEHLO_COMPOSITE", inputs, [result], name=name, decomposition_subgraph_index=1, composite_attributes=stored
    )
    return TfliteModel((net.graph(result), body.graph(body.op("ZEROS_LIKE", first))))


def group_norm(axes, **attributes):
    attributes |= {"epsilon": 1e-6, "num_groups": 1, "_TENSOR_V1_reduction_axes": {"TENSOR_DATA": axes}}
    return composite("odml.group_norm", lambda n: [n.input((1, 2, 2, 4))], attributes)


def attention(values):
    def operands(net):
        return [net.input((1, 2, 3, 4)), net.input((1, 2, 8, 4)), values(net, (1, 2, 4, 8)), net.input((1, 1, 2, 8))]

    return composite("odml.sdpa_transposed", operands, {"scale": 0.5})


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (group_norm([3]), "whole"),
        (group_norm([1, 2, 3]), "whole"),
        (group_norm([0]), "none claimed"),
        (group_norm([3], sub_type=0), "none claimed"),
        (attention(GraphBuilder.input), "whole"),
        (attention(halves), "none claimed"),
    ],
)
def test_agrees_with_the_accelerator_on_composites(vulkan, model, kind):
    assert held_against(vulkan, model) == (kind, None)


def test_every_row_has_a_recipe():
    assert {*BUILTIN, *CUSTOM, *COMPOSITE} <= RECIPES.keys()


def test_agrees_with_the_accelerator_on_generated_graphs(vulkan):
    results = {seed: compare(generate(seed), vulkan) for seed in range(120)}
    assert {seed: result.difference for seed, result in results.items() if result.difference} == {}
    assert {"whole", "split", "none claimed", "refused"} <= {result.kind for result in results.values()}
