from dataclasses import replace

import numpy as np
import pytest

from litesplit.engine.litert.workarounds import with_concatenated_pads
from litesplit.engine.options import Precision
from litesplit.engine.results.runs import Timing
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import ExecutionFault
from tests.engine.harness import Engine
from tests.graphs import packed

CHANNELS = [[0, 0], [0, 0], [0, 0], [0, 2]]


def padded_twice(shape=(1, 3, 5, 4), amounts=CHANNELS, dtype="float32", **fields):
    net = GraphBuilder()
    x = net.input(shape, dtype, "x", **fields)
    for _ in range(2):
        shape = [size + sum(pair) if size >= 0 else size for size, pair in zip(shape, amounts, strict=True)]
        x = net.op("PAD", x, net.constant(amounts, "int32"), shape=shape)
    return net.graph(net.op("ADD", x, x, name="y"))


ALL_ON_LITERT = Timing("default", 0, Precision.FAST, "cpu", (), ())


def served(graph, target="auto", precision=Precision.FAST):
    """With every node on LiteRT, which is where `auto` rewrites."""
    return Engine(packed(graph), target=target, precision=precision, timing_store=lambda *_: ALL_ON_LITERT)


def given_to_litert(engine):
    (segment,) = engine.executable.segments
    return [node.op for node in read_model(segment.function.content).graphs[0].nodes]


def assert_pads(engine, x):
    (row,) = engine.rows([{"x": x}])
    np.testing.assert_array_equal(engine.outputs(row)["y"], 2 * np.pad(x, [(0, 0), (0, 0), (0, 0), (0, 4)]))
    return row.ran[0]


@pytest.mark.parametrize(
    ("target", "precision", "op"),
    [("auto", Precision.FAST, "CONCATENATION"), ("auto", Precision.EXACT, "PAD"), ("cpu", Precision.FAST, "PAD")],
)
def test_only_auto_rewrites_and_the_answer_is_the_same(target, precision, op):
    engine = served(padded_twice(), target, precision)
    ran = assert_pads(engine, np.random.default_rng(0).random((1, 3, 5, 4), np.float32))
    assert (given_to_litert(engine), ran.nodes, ran.note) == ([op, op, "ADD"], 3, None)


@pytest.mark.parametrize(
    "graph",
    [
        padded_twice(amounts=[[0, 0], [0, 1], [0, 0], [0, 2]]),
        padded_twice(amounts=[[0, 0], [0, 0], [0, 0], [2, 2]]),
        padded_twice(amounts=[[0, 0], [0, 0], [0, 0], [0, 0]]),
        padded_twice(amounts=[[0, 0], [0, 0], [0, 0], [0, 128]]),
        padded_twice(shape=(1, -1, 5, 4)),
        padded_twice(shape=(1, 4096, 4096, 4)),
        padded_twice(dtype="int8", quantization=affine(0.5, 3)),
    ],
    ids=["spatial", "in front", "by nothing", "by many", "dynamic", "huge", "quantised"],
)
def test_other_pads_stay(graph):
    assert with_concatenated_pads(graph) is graph


def test_pads_of_one_shape_share_their_zeros():
    first, second, _ = with_concatenated_pads(padded_twice()).nodes
    assert first.inputs[1] == second.inputs[1]


def test_a_file_that_declares_a_wrong_shape_runs_as_it_is():
    graph = padded_twice()
    tensors = list(graph.tensors)
    (between,) = graph.nodes[0].outputs
    tensors[between] = replace(tensors[between], shape=(1, 1, 1, 6))
    engine = served(replace(graph, tensors=tuple(tensors)))
    assert "faster form" in assert_pads(engine, np.ones((1, 3, 5, 4), np.float32)).note
    assert given_to_litert(engine) == ["PAD", "PAD", "ADD"]


def test_a_bad_request_fails_on_the_files_own_node_and_the_rewrite_stays():
    engine = served(padded_twice())
    (row,) = engine.rows([{"x": np.ones((3, 5), np.float32)}])
    with pytest.raises(ExecutionFault, match=r"node 0 \(PAD\)"):
        engine.outputs(row)
    assert assert_pads(engine, np.ones((1, 3, 5, 4), np.float32)).note is None
    assert "PAD" not in given_to_litert(engine)
