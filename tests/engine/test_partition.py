from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litesplit.engine.options import PartitionSettings, TargetOptions
from litesplit.engine.partition.delegates.conditions import unary
from litesplit.engine.partition.delegates.operator_table import GPU_CLASSIC_RULES, LITERT_GPU_RULES
from litesplit.engine.partition.delegates.rule_table import RuleTable, bhwc, gpu_type, row, types
from litesplit.engine.partition.grouping import control_edges, group, to_partitions
from litesplit.engine.partition.picking import pick_classic, pick_mobile
from litesplit.engine.partition.plan import make_plan, mobile_target
from litesplit.engine.partition.report import report
from litesplit.engine.partition.verdicts import Cause, DelegateCheck
from litesplit.engine.results.encoding import to_plain
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Node, TfliteModel
from litesplit.engine.tflite.origins import CONTROL_METADATA
from litesplit.engine.tflite.reader import read_model
from tests.engine.harness import case, const, f32, flags, i8, i32
from tests.graphs import counting_loop, interrupted


def split_of(graph, target, **settings):
    return plan_for(TfliteModel((graph,)), TargetOptions(target, **settings)).splits[0]


def reported(model, target, **settings):
    return to_plain(report(model, plan_for(model, TargetOptions(target, **settings)), DelegateCheck()))


def widened(net, constant=True):
    half = net.constant([1], "float16") if constant else net.input((1,), "float16")
    return net.op("DEQUANTIZE", half, dtype="float32")


def two_weights(op, constant=True):
    net = GraphBuilder()
    operands = widened(net, constant), widened(net, constant)
    return net.graph(net.op(op, *operands, dtype="bool" if op == "GREATER" else ""))


def three_weights(first_op):
    net = GraphBuilder()
    a, b, c = (widened(net) for _ in range(3))
    return net.graph(net.op(first_op, a, b, dtype="bool" if first_op == "GREATER" else ""), net.op("ADD", b, c))


def quantized_add():
    net = GraphBuilder()
    x, y = (net.op("QUANTIZE", net.input((1,)), dtype="int8", quantization=affine(1)) for _ in range(2))
    return net.graph(net.op("ADD", x, y))


def input_types(graph, split, node):
    return [graph.tensors[tensor].dtype for tensor in split.nodes[node].inputs]


def test_classic_claims_weight_nodes_after_their_reader_and_rewires_it():
    graph = two_weights("ADD")
    split = split_of(graph, "gpu-classic")
    assert split.claimed == [2, 0, 1]
    assert input_types(graph, split, 2) == ["float16", "float16"]


def test_classic_leaves_the_weights_of_an_unsupported_reader():
    graph = two_weights("GREATER")
    split = split_of(graph, "gpu-classic")
    assert split.claimed == []
    assert input_types(graph, split, 2) == ["float32", "float32"]


def test_classic_does_not_take_a_runtime_float16_tensor_for_a_weight():
    graph = two_weights("ADD", constant=False)
    split = split_of(graph, "gpu-classic")
    assert split.claimed == [2]
    assert input_types(graph, split, 2) == ["float32", "float32"]
    assert split.verdicts[0].reason == "DEQUANTIZE needs allow_quant_ops, because its float16 input is not a constant"


def test_classic_leaves_a_weight_that_the_cpu_reads_too():
    graph = three_weights("GREATER")
    split = split_of(graph, "gpu-classic")
    assert split.claimed == [4, 2]
    assert (input_types(graph, split, 3), input_types(graph, split, 4)) == (["float32"] * 2, ["float16"] * 2)


def test_classic_claims_all_weights_of_one_candidate():
    assert split_of(three_weights("ADD"), "gpu-classic").claimed == [3, 4, 0, 1, 2]


def test_classic_has_no_row_for_pack():
    net = GraphBuilder()
    x, y = (net.op("DEQUANTIZE", net.input((1,), "uint8", quantization=affine(1)), dtype="float32") for _ in range(2))
    graph = net.graph(net.op("PACK", net.op("ADD", x, y), values_count=1))
    assert split_of(graph, "gpu-classic").claimed == [2]
    assert split_of(graph, "litert-gpu").claimed == [0, 1, 2, 3]


def test_classic_takes_quantised_nodes_only_when_allowed():
    assert split_of(quantized_add(), "gpu-classic").claimed == []
    assert split_of(quantized_add(), "gpu-classic", allow_quant_ops=True).claimed == [0, 1, 2]


def test_picking_among_two_stated_candidates():
    assert pick_classic(three_weights("ADD"), [[4], [3]], 2) == [4, 2, 3]
    net = GraphBuilder()
    a, b, c = (widened(net) for _ in range(3))
    graph = net.graph(net.op("ADD", b, c), net.op("ADD", a, b))
    assert pick_classic(graph, [[3], [4]], 2) == [3, 2, 4]


def test_picking_one_stated_quantised_candidate():
    assert pick_classic(quantized_add(), [[0, 1, 2]], 1) == [0, 1, 2]


def test_the_early_delegate_had_51_rows():
    assert len(GPU_CLASSIC_RULES.builtin) == 51
    assert GPU_CLASSIC_RULES.builtin.items() <= LITERT_GPU_RULES.builtin.items()
    assert not GPU_CLASSIC_RULES.custom


@pytest.mark.parametrize(
    ("shape", "dtype", "mapped"),
    [
        ((4,), DType.FLOAT32, (4, 1, 1, 1)),
        ((4, 5), DType.INT32, (4, 1, 1, 5)),
        ((4, 5, 6), DType.INT64, (4, 1, 5, 6)),
        ((4, 5, 6, 7), DType.UINT8, (4, 5, 6, 7)),
        ((), DType.FLOAT32, None),
        ((4, 5, 6, 7, 8), DType.FLOAT32, None),
    ],
)
def test_bhwc(shape, dtype, mapped):
    assert (bhwc(shape), gpu_type(dtype)) == (mapped, dtype)


def test_other_types_are_unknown_to_the_gpu():
    assert gpu_type(DType.FLOAT16) is DType.UNKNOWN


@pytest.mark.parametrize(
    ("row", "quoted"),
    [
        (case("TANH", f32(2), version=3), "version 3"),
        (case("TANH", f32(1, 1, 1, 1, 2)), "rank 5"),
        (case("TANH", i32(2)), "int32[2]"),
        (case("TANH", f32(2).const), "has 0"),
        (case("ADD", f32(2, 3, 4), f32(3, 4)), "[3, 4] against [2, 3, 4]"),
        (case("SOFTMAX", f32(2), beta=0.5), "0.5"),
        (case("MEAN", f32(2), i32(1).state), "runtime int32[1]"),
        (case("GATHER", f32(2), const([[0]])), "int32[1, 1]"),
        (case("MIRROR_PAD", f32(2, 2, 2), const([[0, 0]] * 3), mode=1), "SYMMETRIC"),
        (case("CAST", i8(2), out=f32()), "int8 to float32"),
        (case("LESS", f32(2), f32(2), out=flags()), "1 and 0"),
        (case("STRIDED_SLICE", f32(2, 2, 2), *[const([1])] * 3, shrink_axis_mask=4), "has 4"),
        (case("MaxUnpooling2D", f32(2), f32(2)), "custom options"),
    ],
    ids=str,
)
def test_a_mobile_reason_quotes_the_offending_value(row, quoted):
    assert quoted in split_of(read_model(row.content).graphs[0], "litert-gpu").verdicts[0].reason


def test_split_needs_opencl():
    graph = read_model(case("SPLIT", const(0), f32(2), out=[f32(), f32()], num_splits=2).content).graphs[0]
    assert split_of(graph, "litert-gpu").claimed == [0]
    assert "OpenCL" in split_of(graph, "litert-gpu", opencl=False).verdicts[0].reason


def test_a_validation_subgraph_is_left_out():
    assert split_of(replace(two_weights("ADD"), name="VALIDATION:main"), "litert-gpu").claimed == []


def test_full_delegation_ignores_the_limit_and_regrouping_makes_one_kernel():
    net = GraphBuilder()
    x = net.op("TANH", net.input((1,)))
    split = split_of(net.graph(net.op("ADD", x, widened(net))), "litert-gpu")
    assert (split.candidates, split.claimed) == ([[0], [2]], [0, 1, 2])
    assert [partition.nodes for partition in split.partitions] == [(0, 1, 2)]


def parallel_branches():
    net = GraphBuilder()
    x = net.input((1,))
    return net.graph(net.op("TANH", x), net.op("CEIL", x), net.op("TANH", x))


@pytest.mark.parametrize(
    ("stated", "claimed"),
    [
        ([1, 1, 2, 0, 2, 2, 4], [0]),
        ([1, 1, 1, 0, 18], []),
        ([1, 1, 2, 0, 2, 2, 0], []),
        *(
            (ignored, [0, 2])
            for ignored in ([1, 1, 2, 0, 2], [1, 1, 1, 2, 4, 0], [2, 1, 0], [1, 2, 0, 0], [1, 1, 0x80])
        ),
    ],
)
def test_stated_control_edges(stated, claimed):
    model = TfliteModel((parallel_branches(),), metadata={CONTROL_METADATA: memoryview(bytes(stated))})
    assert plan_for(model, TargetOptions("litert-gpu")).splits[0].claimed == claimed
    assert all(node["delegated"] or node["reason"] for node in reported(model, "litert-gpu")["subgraphs"][0]["nodes"])


def test_stateful_nodes_wait_for_each_other_unless_the_metadata_says_otherwise():
    graph = parallel_branches()
    graph = replace(graph, nodes=tuple(replace(node, op="IF") if node.op == "TANH" else node for node in graph.nodes))
    assert control_edges(TfliteModel((graph,))) == [[(0, 2)]]
    assert control_edges(TfliteModel((graph,), metadata={CONTROL_METADATA: memoryview(bytes([1, 1, 0]))})) == [[]]


@pytest.mark.parametrize(("islands", "warned"), [(16, False), (17, True)])
def test_a_tie_is_the_platforms_to_break_only_among_many_candidates(islands, warned):
    net = GraphBuilder()
    x = net.input((1,))
    for _ in range(islands):
        x = net.op("CEIL", net.op("TANH", x))
    warnings = reported(TfliteModel((net.graph(x),)), "litert-gpu")["warnings"]
    assert [warning["code"] for warning in warnings] == ["platform_tie"] * warned


@pytest.mark.parametrize("target", ["litert-gpu", "gpu-classic"])
def test_the_limit_leaves_supported_nodes_out_with_a_reason(target):
    model = read_model(interrupted())
    (convolution, *_) = reported(model, target)["subgraphs"][0]["nodes"]
    assert (convolution["supported"], convolution["delegated"]) == (True, False)
    assert "max_delegated_partitions is 1" in convolution["reason"]
    assert reported(model, target, max_delegated_partitions=0)["summary"]["delegated_partitions"] == 2


def test_the_torch_limit_does_not_count_folded_weights():
    net = GraphBuilder()
    weights = [widened(net) for _ in range(3)]
    x = net.op("Mystery", net.op("TANH", net.op("Mystery", net.input((1,)))))
    graph = net.graph(net.op("ADD", net.op("ADD_N", x, *weights), x))
    split = split_of(graph, "torch", max_delegated_partitions=1)
    assert [part.nodes for part in split.partitions if part.delegated] == [(0, 1, 2, 6, 7)]


def test_torch_leaves_quantised_nodes_when_told_to():
    assert split_of(quantized_add(), "torch").claimed == [0, 1, 2]
    assert split_of(quantized_add(), "torch", allow_quant_ops=False).claimed == []


def test_a_loop_stays_on_litert_with_its_subgraphs_if_one_node_must():
    main, condition, body = read_model(counting_loop()).graphs
    body = replace(body, nodes=(body.nodes[0], replace(body.nodes[1], op="Mystery", is_custom=True)))
    subgraphs = reported(TfliteModel((main, condition, body)), "torch")["subgraphs"]
    assert "Mystery" in subgraphs[0]["nodes"][0]["reason"]
    assert "node 0 (WHILE)" in subgraphs[1]["nodes"][0]["reason"]
    assert not any(subgraph["ops_to_replace"] for subgraph in subgraphs)


def sweeping(nodes, chosen, edges):
    """Grouping just as the runtime states it."""
    written, available, placed, groups = {t for node in nodes for t in node.outputs}, set(), set(), []

    def is_ready(i):
        waits = any(later == i and earlier not in placed for earlier, later in edges)
        return i not in placed and not waits and all(t in available or t not in written for t in nodes[i].inputs)

    while ready := [i for i in range(len(nodes)) if is_ready(i)]:
        groups.append([])
        for i in list(range(len(nodes))) * len(nodes):
            if is_ready(i) and (i in chosen) == (ready[0] in chosen):
                groups[-1].append(i)
                placed.add(i)
                available.update(nodes[i].outputs)
    return groups if len(placed) == len(nodes) else None


@given(st.integers(0, 2**32), st.integers(1, 25), st.booleans())
def test_grouping_equals_the_runtimes_sweeps(seed, count, shuffled):
    rng = np.random.default_rng(seed)
    nodes = [Node(i, "ADD", tuple(rng.integers(-1, i + 1, 2).tolist()), (i + 1,)) for i in range(count)]
    nodes = [nodes[i] for i in rng.permutation(count)] if shuffled else nodes
    chosen = set(np.flatnonzero(rng.random(count) < 0.6).tolist())
    edges = [tuple(sorted(rng.integers(0, count, 2).tolist())) for _ in range(rng.integers(3))]
    groups = group(nodes, chosen, edges)
    assert groups == sweeping(nodes, chosen, edges)
    available = {0}
    for partition in to_partitions(nodes, groups or [], chosen, [count]):
        assert available.issuperset(partition.inputs)
        available.update(partition.outputs)
    assert groups is None or count in available


def test_the_judge_follows_the_table_that_it_is_given():
    rules = RuleTable(
        {"ROUND": row(1, unary), "NEG": row(1, types=types("float32 int64 int16"))},
        {"Mystery": row(1)},
        quantized_types=frozenset({DType.INT16}),
    )
    net = GraphBuilder()
    x = net.input((1,) * 4)
    wanted = {
        net.op("ROUND", x): None,
        net.op("Mystery", x): None,
        net.op("NEG", net.input((1,), "int64")): None,
        net.op("ABS", x): Cause.OPERATOR,
        net.op("ROUND", x, version=2): Cause.VERSION,
        net.op("ROUND", x, x): Cause.OPERANDS,
        net.op("NEG", net.input((1,) * 5)): Cause.RANK,
        net.op("NEG", net.input((1,), "int8")): Cause.TYPE,
        net.op("NEG", net.input((1,), "int16")): Cause.QUANT_SETTING,
    }
    target = mobile_target("small", rules, pick_mobile, PartitionSettings(0, allow_quant_ops=False))
    (split,) = make_plan(TfliteModel((net.graph(*wanted),)), target, target.defaults).splits
    assert [verdict and verdict.cause for verdict in split.verdicts] == list(wanted.values())
    assert split.claimed == [0, 1, 2]
    with pytest.raises(TypeError):
        rules.builtin["ABS"] = row(1)
