"""What LiteRT's interpreter keeps from one run to the next never reaches another request."""

import numpy as np
import pytest

import litesplit
from litesplit.engine.tflite.builder import GraphBuilder
from tests import graphs
from tests.engine.harness import oracle_for

TARGETS = pytest.mark.parametrize("target", ["torch", "cpu", "litert-gpu"])


def load(content, target, **settings):
    return litesplit.load(content, target, device="cpu", strict=True, **settings)


def picture(*scores):
    logits = np.zeros((1, 4, 3), np.float32)
    logits[0, : len(scores), 2] = scores
    return {"shifts": np.zeros((1, 4, 4), np.float32), "logits": logits}


@TARGETS
@pytest.mark.parametrize(("classes_per_box", "regular", "written"), [(1, False, 1), (3, False, 2), (2, True, 1)])
def test_slots_past_a_detectors_count_are_zero(target, classes_per_box, regular, written):
    content = graphs.detector(classes_per_box, regular)
    model, right = load(content, target), oracle_for(content)(picture(0.75))
    assert model.run(picture(0.9, 0.8, 0.7))["count"] == 3
    quiet = model.run(picture(0.75))
    assert quiet["count"] == 1
    for name, empty in ("boxes", 0), ("scores", 0), ("classes", 1):
        np.testing.assert_array_equal(quiet[name][:, :written], right[name][:, :written])
        assert quiet[name].shape == right[name].shape
        assert (quiet[name][:, written:] == empty).all()


@TARGETS
def test_random_numbers_go_on_within_a_sequence_and_start_anew_outside(target):
    model, oracle = load(graphs.noisy_lookup(), target), oracle_for(graphs.noisy_lookup())
    step = {"i": np.array([1], np.int32)}
    wanted = [oracle(step)["y"] for _ in range(5)]
    assert len({each.tobytes() for each in wanted}) == 5
    with model.sequence() as stream:
        for right in wanted:
            np.testing.assert_array_equal(stream.run(step)["y"], right)
            np.testing.assert_array_equal(model.run(step)["y"], wanted[0])
            with pytest.raises(litesplit.Error, match="GATHER"):
                stream.run({"i": [7]})


@TARGETS
@pytest.mark.parametrize("is_assigned_later", [False, True])
def test_a_variable_that_nothing_has_assigned_is_refused(target, is_assigned_later):
    net = GraphBuilder()
    resource = graphs.handle(net)
    y = net.op("ADD", net.input((1,)), graphs.read(net, resource))
    if is_assigned_later:
        net.node("ASSIGN_VARIABLE", [resource, y], [])
    with pytest.raises(litesplit.Error, match=r"node 1 \(READ_VARIABLE\).*nothing has assigned"):
        load(graphs.packed(net.graph(y)), target).run([1.0])


@TARGETS
def test_a_hash_table_that_a_request_fills_is_its_own(target):
    net = GraphBuilder()
    table, values = net.tensor((1,), "resource"), net.input((1,), "int64", name="values")
    net.node("HASHTABLE", [], [table], table_id=1, key_dtype=5, value_dtype=4)
    key = net.constant([b"key"], "string")
    net.node("HASHTABLE_IMPORT", [table, key, values], [])
    found = net.op("HASHTABLE_FIND", table, key, net.constant([-1], "int64"), dtype="int64", name="y")
    model = load(graphs.packed(net.graph(found)), target)
    with pytest.warns(litesplit.FallbackWarning, match="keeps state inside the interpreter"):
        assert [model.run([secret])["y"].item() for secret in (41, 42)] == [41, 42]


@pytest.mark.parametrize(
    ("op", "options", "shape", "wanted"),
    [
        (
            "MAX_POOL_2D",
            dict.fromkeys(("filter_width", "filter_height", "stride_w", "stride_h"), 2),
            (0, 2, 2, 3),
            (0, 1, 1, 3),
        ),
        ("SOFTMAX", {"beta": 1.0}, (2, 2, 2, 0), (2, 2, 2, 0)),
    ],
)
def test_an_empty_input_gives_the_operators_shape(op, options, shape, wanted):
    net = GraphBuilder()
    model = load(graphs.packed(net.graph(net.op(op, net.input((-1, 2, 2, -1)), name="y", **options))), "cpu")
    full = np.random.default_rng(0).random((2, 2, 2, 3), np.float32)
    before = model.run(full)["y"]
    assert model.run(np.zeros(shape, np.float32))["y"].shape == wanted
    np.testing.assert_array_equal(model.run(full)["y"], before)
