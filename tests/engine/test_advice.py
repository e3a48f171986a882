import numpy as np
import pytest

from litesplit.engine.litert.delegate_check import check_delegate
from litesplit.engine.options import TargetOptions
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.report import report
from litesplit.engine.results.encoding import to_plain
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.reader import read_model
from tests.engine.harness import case, const, f32, i8, i32
from tests.graphs import accumulator, counting_loop, echo, interrupted, nonzero, one_node, packed


def explained(content, explain=advise, target="litert-gpu", **settings):
    model = read_model(content)
    return to_plain(explain(model, plan_for(model, TargetOptions(target, **settings)), check_delegate(model)))


def dense(net, x, outputs):
    return net.op("FULLY_CONNECTED", x, net.constant(np.ones((outputs, net.tensors[x].shape[1]))), shape=(1, outputs))


@pytest.mark.parametrize(
    ("row", "macs"),
    [
        (case("CONV_2D", f32(1, 4, 4, 6), f32(8, 3, 3, 3).const, f32(8).const, stride_h=2, stride_w=2), 2 * 2 * 8 * 27),
        (case("DEPTHWISE_CONV_2D", f32(1, 4, 4, 2), f32(1, 3, 3, 2), stride_h=1, stride_w=1), 32 * 9),
        (case("FULLY_CONNECTED", f32(2, 3, 4), f32(5, 4).const), 6 * 5 * 4),
        (case("BATCH_MATMUL", f32(2, 4, 3), f32(4, 5), adj_x=True), 2 * 3 * 5 * 4),
        (
            case(
                "TRANSPOSE_CONV",
                const([1, 4, 4, 5]),
                f32(5, 3, 3, 2),
                f32(1, 2, 2, 2),
                out=f32(),
                stride_h=2,
                stride_w=2,
            ),
            360,
        ),
        (case("ADD", f32(9), f32(9)), 0),
    ],
    ids=str,
)
def test_macs_come_from_the_shapes_that_litert_computes(row, macs):
    assert explained(row.content, report)["summary"]["macs"] == macs


def test_bytes_and_boundaries():
    result = explained(interrupted(), report, max_delegated_partitions=2)
    activation, weights = 8 * 8 * 4 * 4, (4 * 3 * 3 * 4 + 4) * 4
    assert result["subgraphs"][0]["nodes"][0]["bytes"] == 2 * activation + weights
    assert result["summary"]["boundary_bytes"] == 4 * activation


def test_the_most_nodes_are_not_the_most_work():
    (warning,) = explained(interrupted())["warnings"]
    assert (warning["code"], warning["node"]) == ("largest_is_not_heaviest", 0)
    assert "node 0 (CONV_2D), with 100%, is left out" in warning["message"]
    assert not explained(interrupted(cheap_nodes=1))["warnings"]


def test_causes_lead_to_a_whole_model_and_the_limit_comes_last():
    net = GraphBuilder()
    x = net.op("TANH", net.op("TANH", dense(net, net.op("CEIL", dense(net, net.input((1, 1)), 10)), 1)))
    result = explained(packed(net.graph(dense(net, net.op("L2_NORMALIZATION", x), 80))))
    assert result["summary"]["work_percent"] == 10
    assert [(item["cause"], item["gain_percent"]) for item in result["advice"]] == [
        ("operator", 80),
        ("operator", 10),
        ("partition_limit", 90),
    ]
    best, other, _ = result["advice"]
    assert best["message"] == (
        "With this L2_NORMALIZATION node supported, the CPU keeps 2 nodes, not 4, "
        "and the GPU has 90% of the work, not 10%."
    )
    assert other["message"].endswith("With those above too, the model is whole.")
    assert [item["cpu_nodes_with_those_above"] for item in (best, other)] == [2, 0]
    assert best["nodes"] == [{"subgraph": 0, "index": 5, "op": "L2_NORMALIZATION"}]
    assert other["work_percent_with_those_above"] == 100
    assert [(row["max_delegated_partitions"], row["work_percent"]) for row in result["limits"]] == [
        (1, 10),
        (2, 20),
        (3, 100),
    ]


@pytest.mark.parametrize(
    ("row", "settings", "remedy"),
    [
        (case("TANH", f32(1, 1, 1, 1, 2)), {}, "rank 4 or less"),
        (case("TANH", f32(2), version=3), {}, "version"),
        (case("ADD", i32(2), i32(2)), {}, "float32"),
        (case("RELU", i8(2).q(1)), {"allow_quant_ops": False}, "allow_quant_ops"),
    ],
    ids=str,
)
def test_known_causes_have_a_remedy(row, settings, remedy):
    (item,) = explained(row.content, **settings)["advice"]
    assert remedy in item["remedy"]
    assert item["gain_percent"] == 100


def windowed():
    """Transposes around a stretch of rank 6, which has a BROADCAST_TO in it too. All share version 6."""
    net = GraphBuilder()

    def transposed(x, *order):
        shape = [net.tensors[x].shape[axis] for axis in order]
        return net.op("TRANSPOSE", x, net.constant(order, "int32"), shape=shape, version=6)

    def shaped(op, x, *shape):
        return net.op(op, x, net.constant(shape, "int32"), shape=shape, version=2 if op == "BROADCAST_TO" else 1)

    x = transposed(dense(net, net.input((1, 4)), 4), 1, 0)
    x = transposed(shaped("BROADCAST_TO", shaped("RESHAPE", x, 1, 1, 1, 1, 2, 2), 1, 1, 1, 2, 2, 2), 0, 1, 2, 5, 4, 3)
    return packed(net.graph(dense(net, transposed(shaped("RESHAPE", x, 8, 1), 1, 0), 2)))


def test_a_stretch_of_high_rank_is_one_cause_and_harmless_nodes_are_not_blamed():
    (item, _) = explained(windowed())["advice"]
    assert (item["cause"], item["after"]["cpu_nodes"]) == ("rank", 0)
    assert [node["index"] for node in item["nodes"]] == [2, 3, 4, 5]
    assert "frees 2 nodes more (TRANSPOSE)" in item["message"]
    assert "For BROADCAST_TO" in item["remedy"]
    harmless = explained(windowed(), report)["subgraphs"][0]["nodes"][1]
    assert harmless["reason"].endswith("node 4 raises it, with a tensor of rank 6 or more")


def test_a_refused_node_that_reads_only_constants_is_told_to_fold():
    net = GraphBuilder()
    mask = net.op("BROADCAST_TO", net.constant([[1]]), net.constant([1, 4], "int32"), shape=(1, 4), version=2)
    (item,) = explained(packed(net.graph(net.op("ADD", net.input((1, 4)), mask))))["advice"]
    assert item["cause"] == "constant"
    assert "fold it" in item["remedy"]


@pytest.mark.parametrize(
    ("content", "settings", "whole", "cpu_nodes", "crossings"),
    [
        (one_node("TANH"), {}, True, 0, 0),
        (interrupted(), {}, False, 2, 1),
        (interrupted(), {"max_delegated_partitions": 2}, False, 1, 2),
        (interrupted(), {"target": "cpu"}, False, 6, 0),
        (nonzero(), {}, False, 1, 0),
        (counting_loop(), {"target": "torch"}, True, 0, 0),
        (counting_loop(), {"target": "cpu"}, False, 4, 0),
        (counting_loop(), {"target": "ml-drift"}, False, 1, 4),
    ],
    ids=range(8),
)
def test_the_summary_says_what_is_left_to_the_cpu(content, settings, whole, cpu_nodes, crossings):
    summary = explained(content, report, **settings)["summary"]
    assert (summary["whole"], summary["cpu_nodes"], summary["crossings"]) == (whole, cpu_nodes, crossings)


def shrunk_to_nothing():
    net, window = GraphBuilder(), {"stride_h": 2, "stride_w": 2, "padding": 1}
    x = net.op("MAX_POOL_2D", net.input((-1, -1, -1, 3)), filter_height=2, filter_width=2, **window)
    return packed(net.graph(net.op("CONV_2D", x, net.constant(np.ones((3, 1, 1, 3))), net.constant([0] * 3), **window)))


def keras_flatten():
    net = GraphBuilder()
    x = net.input((-1, 2, 2))
    size = net.op("SHAPE", x, shape=(3,), dtype="int32", out_type=2)
    batch = net.op(
        "STRIDED_SLICE", size, *(net.constant([n], "int32") for n in (0, 1, 1)), shape=(), shrink_axis_mask=1
    )
    flat = net.op(
        "RESHAPE",
        x,
        net.op("PACK", batch, net.constant(4, "int32"), shape=(2,), values_count=2),
        name="flat",
        shape=(-1, 4),
    )
    return packed(net.graph(dense(net, flat, 3)))


@pytest.mark.parametrize(
    ("content", "code", "node", "named"),
    [
        (keras_flatten(), "dynamic_tensor", 3, "'flat'"),
        (nonzero(), "dynamic_tensor", 0, "'y'"),
        (one_node("Mystery"), "no_cpu_kernel", 0, "Mystery"),
        (one_node("Resampler"), "no_cpu_kernel", 0, "Resampler"),
        (one_node("LOGICAL_NOT"), "prepare_fails", None, "LOGICAL_NOT"),
        (shrunk_to_nothing(), "prepare_fails", None, "takes it for [1, 1, 1, 3], which does not fit node 1 (CONV_2D)."),
    ],
    ids=range(6),
)
def test_what_defeats_the_delegate_leads_the_advice_and_counts_nothing(content, code, node, named):
    result = explained(content)
    assert (result["summary"]["delegate_applies"], result["summary"]["work_percent"]) == (False, 0)
    assert (result["warnings"][0]["code"], result["warnings"][0]["node"]) == (code, node)
    assert result["advice"][0]["cause"] == code
    assert named in result["advice"][0]["message"]
    assert explained(content, target="torch")["summary"]["delegate_applies"]


@pytest.mark.parametrize("content", [echo("float32"), counting_loop(), accumulator()], ids=range(3))
def test_sizes_that_preparing_settles_are_no_obstacle(content):
    assert explained(content)["summary"]["delegate_applies"]
