import time
from dataclasses import replace

import numpy as np
import pytest

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import DeadlineExceeded
from tests.engine.harness import Engine, assert_matches_litert, run_on_meta
from tests.graphs import accumulator, counting_loop, handle, initializer, packed, read

X = np.float32([1, -3])
TARGETS = ["torch", "cpu", "litert-gpu"]


def unary(op):
    net = GraphBuilder()
    return net.graph(net.op(op, net.input((2,))))


def test_a_loop_of_known_length_is_unrolled_and_mapped(device):
    rows = assert_matches_litert(counting_loop(5), [{"x": X}, {"x": -X}], device)
    assert rows[0].ran[0].mapped
    assert len(run_on_meta(counting_loop(5), {"x": X})) == 5


@pytest.mark.parametrize("precision", [Precision.EXACT, Precision.FP16])
def test_a_loop_whose_length_is_an_input_is_driven_from_the_host(device, precision):
    samples = [{"x": X, "limit": np.array(limit, np.int32)} for limit in (3, 0, 7)]
    assert_matches_litert(counting_loop(), samples, device, precision=precision)


def test_a_loop_that_never_ends_meets_its_deadline(device):
    engine = Engine(counting_loop(1, step=0), device)
    row = Batch.of_sample({engine.signature.inputs["x"]: X}, deadline=time.monotonic() + 0.1)
    complete(engine.executable.run([row]))
    assert isinstance(row.error, DeadlineExceeded)


def test_a_loop_may_grow_what_it_carries(device):
    condition, body, net = GraphBuilder(), GraphBuilder(), GraphBuilder()
    total = condition.op("SUM", condition.input((-1,)), condition.constant(0, "int32"), shape=())
    goes_on = condition.op("LESS", total, condition.constant(20), dtype="bool")
    grown = body.op("CONCATENATION", *[body.input((-1,))] * 2)
    y = net.op("WHILE", net.input((-1,), name="x"), cond_subgraph_index=1, body_subgraph_index=2)
    content = packed(net.graph(y), condition.graph(goes_on), body.graph(grown))
    assert_matches_litert(content, [{"x": np.float32([1, 2])}, {"x": np.float32([9, 9])}], device)


@pytest.mark.parametrize(("conditions", "mapped"), [([True, True], True), ([True, False], False)])
def test_rows_stay_mapped_while_they_take_the_same_branch(conditions, mapped, device):
    net = GraphBuilder()
    operands = net.input((), "bool", name="c"), net.input((2,), name="x")
    y = net.op("IF", *operands, shape=(2,), dtype="float32", then_subgraph_index=1, else_subgraph_index=2)
    content = packed(net.graph(net.op("TANH", y)), unary("NEG"), unary("EXP"))
    rows = assert_matches_litert(content, [{"c": np.array(c), "x": X} for c in conditions], device)
    assert rows[0].ran[0].mapped == mapped


def test_a_composite_runs_its_decomposition(device):
    net = GraphBuilder()
    options = {"name": b"any", "decomposition_subgraph_index": 1, "composite_attributes": (0,)}
    x, y = net.input((2,), name="x"), net.tensor((2,))
    net.node("STABLEHLO_COMPOSITE", [x], [y], **options)
    content = packed(net.graph(y), unary("EXP"))
    assert_matches_litert(content, [{"x": X}] * 2, device)
    assert len(run_on_meta(content, {"x": X})) == 1


def index(value):
    return {"i": np.array([value], np.int32)}


@pytest.mark.parametrize("target", TARGETS)
def test_resource_variables_carry_over_for_each_row_apart(target, device):
    rows = assert_matches_litert(accumulator(), [index(0), index(2)], device, steps=3, target=target, key="add")
    assert not any(ran.note for ran in rows[0].ran)


@pytest.mark.parametrize("target", TARGETS)
def test_a_row_without_state_starts_afresh_and_a_failed_one_keeps_its_own(target):
    engine = Engine(accumulator(), target=target, key="add")
    (first,) = engine.rows([index(0)])
    (failed,) = engine.rows([index(9)], [first.state])
    assert failed.error
    rows = engine.rows([index(0), index(0)], [failed.state, None])
    assert [engine.outputs(row)["total"].item() for row in rows] == [102, 101]


def loop_over_a_variable(passes_handle, assigns_in_condition=False):
    """Adds x to the variable three times."""
    condition, body, net = GraphBuilder(), GraphBuilder(), GraphBuilder()

    def carried(graph):
        return [graph.input((), "int32"), graph.input((1,)), *([graph.input((), "resource")] if passes_handle else [])]

    counter, x, *_ = carried(condition)
    if assigns_in_condition:
        condition.node(
            "ASSIGN_VARIABLE", [handle(condition), condition.op("ADD", read(condition, handle(condition)), x)], []
        )
    goes_on = condition.op("LESS", counter, condition.constant(3, "int32"), dtype="bool")
    counter, x, *given = carried(body)
    resource = given[0] if given else handle(body)
    body.node("ASSIGN_VARIABLE", [resource, body.op("ADD", read(body, resource), x)], [])
    turn = body.op("ADD", counter, body.constant(1, "int32")), x, *given
    net.node("CALL_ONCE", [], [], init_subgraph_index=3)
    operands = [net.constant(0, "int32"), net.input((1,), name="x"), *([handle(net)] if passes_handle else [])]
    results = [net.add(replace(net.tensors[operand], data=None, name="")) for operand in operands]
    net.node("WHILE", operands, results, cond_subgraph_index=1, body_subgraph_index=2)
    y = read(net, results[2] if passes_handle else handle(net))
    return packed(net.graph(y), condition.graph(goes_on), body.graph(*turn), initializer())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("passes_handle", [False, True])
def test_variables_are_threaded_through_loops(passes_handle, target, device):
    samples = [{"x": np.float32([1])}, {"x": np.float32([5])}]
    rows = assert_matches_litert(loop_over_a_variable(passes_handle), samples, device, steps=3, target=target)
    assert not any(ran.note for ran in rows[0].ran)


def test_state_that_cannot_be_lifted_lives_in_an_interpreter():
    content = loop_over_a_variable(False, assigns_in_condition=True)
    (row,) = assert_matches_litert(content, [{"x": np.float32([1])}], steps=3, target="litert-gpu")
    assert "assigns a variable" in row.ran[0].note


def test_a_hash_table_is_filled_in_each_partition_that_reads_it():
    def table(net):
        resource = net.tensor((1,), "resource")
        net.node("HASHTABLE", [], [resource], table_id=1, key_dtype=5, value_dtype=4)
        return resource

    fill, net = GraphBuilder(), GraphBuilder()
    fill.node(
        "HASHTABLE_IMPORT", [table(fill), fill.constant([b"a", b"b"], "string"), fill.constant([7, 9], "int64")], []
    )
    net.node("CALL_ONCE", [], [], init_subgraph_index=1)
    resource, words = table(net), net.input((2,), "string", name="words")
    found = net.op("HASHTABLE_FIND", resource, words, net.constant([-1], "int64"), shape=(2,), dtype="int64")
    again = net.op(
        "HASHTABLE_FIND",
        resource,
        words,
        net.op("REDUCE_MAX", found, net.constant([0], "int32"), keep_dims=True),
        shape=(2,),
        dtype="int64",
    )
    content = packed(net.graph(again), fill.graph())
    claimed = range(len(read_model(content).graphs[0].nodes))
    (row,) = assert_matches_litert(content, [{"words": np.array([b"b", b"z"], object)}], claimed=claimed)
    assert [ran.backend for ran in row.ran] == ["litert", "torch", "litert"]
