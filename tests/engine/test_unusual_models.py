"""Files that LiteRT runs, though few converters write them."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import litesplit
from litesplit.config import DEFAULT_LIMITS
from litesplit.engine.tflite import writer
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.external_weights import unpacked
from litesplit.engine.tflite.reader import read_model
from tests import graphs
from tests.engine.harness import assert_same, oracle_for
from tests.graphs import EXTERNAL_WEIGHTS, beside, flexbuffer, packed, with_external_weights

TARGETS = pytest.mark.parametrize("target", ["torch", "cpu"])


def load(source, target="torch"):
    return litesplit.load(source, target, device="cpu", strict=True)


@TARGETS
@pytest.mark.parametrize(
    ("neighbour", "cause"),
    [
        (lambda net, x: net.op("FlexErf", x), "Flex"),
        (lambda net, x: net.op("ADD", x, net.constant([1, 2, 3])), r"rejects node 0 \(ADD\)"),
        (lambda net, x: net.op("ADD", x, net.tensor((2,))), "nothing writes it"),
    ],
)
def test_a_signature_runs_beside_one_that_cannot(target, neighbour, cause):
    model = load(beside(neighbour), target)
    assert model.run([1, 2], "double")["y"].tolist() == [2, 4]
    assert [bool(signature.problem) for signature in model.signatures] == [False, True]
    with pytest.raises(litesplit.Error, match=cause) as refusal:
        model.run([1, 2], "other")
    assert refusal.value.code == "model_not_runnable"


def total(is_old_file):
    net = GraphBuilder()
    x = net.input((), name="x", has_rank=False)
    start, step = (net.constant(value, "int32") for value in (0, 1))
    axes = net.op("RANGE", start, net.op("RANK", x, dtype="int32"), step, shape=(-1,))
    graph = net.graph(net.op("SUM", x, axes, name="y"))
    return packed(
        replace(graph, tensors=tuple(replace(t, has_rank=False) for t in graph.tensors)) if is_old_file else graph
    )


@TARGETS
def test_an_input_of_unknown_rank_is_taken_whole(target):
    model = load(total(is_old_file=False), target)
    assert model.signatures[0].inputs[0].any_rank
    assert [model.run(x)["y"].tolist() for x in ([1, 2, 4], [[1, 2], [4, 8]], 3)] == [7, 15, 3]


def test_a_file_that_marks_no_rank_has_scalars():
    assert load(total(is_old_file=True)).run([1, 2, 4])["y"].tolist() == [1, 2, 4]


def test_litert_runs_what_xnnpack_refuses():
    net = GraphBuilder()
    weights = net.constant([[127] * 4, [0] * 4], "int8", quantization=affine([1 / 127, 0]))
    y = net.op("FULLY_CONNECTED", net.input((1, 4)), weights, net.constant([0, 5]), shape=(1, 2), version=12, name="y")
    model = load(packed(net.graph(y)), "cpu")
    with pytest.warns(litesplit.FallbackWarning, match="XNNPACK refused"):
        np.testing.assert_allclose(model.run([[1, 1, 1, 1]])["y"], [[4, 5]], 1e-5)


def test_a_depthwise_convolution_without_a_bias_runs_where_the_fast_kernels_crash():
    net, options = GraphBuilder(), {"stride_h": 1, "stride_w": 1, "depth_multiplier": 1, "name": "y"}
    y = net.op("DEPTHWISE_CONV_2D", net.input((1, 1, 1, 2)), net.constant([[[[2, 3]]]]), **options)
    assert load(packed(net.graph(y)), "cpu").run([[[[1, 1]]]])["y"].ravel().tolist() == [2, 3]


@TARGETS
def test_a_cache_that_is_passed_in_is_updated(target):
    net = GraphBuilder()
    caches = [net.input((1, 3, 1, 1), name=name) for name in ("keys", "values")]
    inputs = [net.input((1,), "int32", name="at"), *(net.input((1, 1, 1, 1), name=name) for name in ("key", "value"))]
    outputs = [net.tensor((1, 3, 1, 1), name=name) for name in ("new_keys", "new_values")]
    net.node("odml.update_external_kv_cache", caches + inputs, outputs)
    old, one = np.zeros((1, 3, 1, 1)), np.ones((1, 1, 1, 1))
    got = load(packed(net.graph(*outputs)), target).run(
        {"keys": old, "values": old, "at": [1], "key": one, "value": 2 * one}
    )
    assert [each.ravel().tolist() for each in got.values()] == [[0, 1, 0], [0, 2, 0]]


@pytest.mark.filterwarnings("ignore:.*keeps state inside the interpreter")
def test_a_cache_inside_the_interpreter_belongs_to_a_sequence():
    net = GraphBuilder()
    at, key = net.input((1,), "int64", name="at"), net.input((1, 1, 1, 1), name="key")
    caches = [net.tensor((1, 3, 1, 1)), net.tensor((1, 3, 1, 1))]
    net.node("odml.update_kv_cache", [at, key, key], caches, custom_options=flexbuffer(kv_cache_max=3, num_layers=1))
    model = load(packed(net.graph(net.op("ADD", *caches, name="y"))))
    steps = [{"at": [at], "key": np.full((1, 1, 1, 1), at + 1)} for at in range(2)]
    with model.sequence() as stream:
        assert [stream.run(step)["y"].ravel().tolist() for step in steps] == [[2, 0, 0], [2, 4, 0]]
    assert model.run(steps[1])["y"].ravel().tolist() == [0, 4, 0]


def test_a_rotation_of_another_size_is_refused_on_litert_and_run_on_torch():
    net = GraphBuilder()
    y = net.op("aeq.hadamard_rotation", net.input((-1, 4)), custom_options=flexbuffer(hadamard_size=4), name="y")
    content, x = packed(net.graph(y)), np.ones((50, 4), np.float32)
    assert load(content).run(x)["y"].tolist() == [[2, 0, 0, 0]] * 50
    with pytest.raises(litesplit.Error, match=r"only at its stored shape \[1, 4\]"):
        load(content, "cpu").run(x)


@pytest.fixture
def external(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "weights.bin").write_bytes(EXTERNAL_WEIGHTS)
    (tmp_path / "model.tflite").write_bytes(with_external_weights())
    return tmp_path / "model.tflite"


@TARGETS
def test_external_weights_are_read_from_beside_the_model(external, target):
    assert load(external, target).run([1, 2])["y"].tolist() == [11, 22]


def test_the_interpreter_reads_them_too(external):
    interpreter = litesplit.Interpreter(str(external), device="cpu")
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.array([1, 2], np.float32))
    interpreter.invoke()
    assert interpreter.get_tensor(2).tolist() == [11, 22]


def test_missing_or_short_external_weights_are_named(external):
    with pytest.raises(litesplit.Error, match=r"'data/weights\.bin', which was not found"):
        load(external.read_bytes()).run([1, 2])
    (external.parent / "data" / "weights.bin").write_bytes(EXTERNAL_WEIGHTS[:-1])
    with pytest.raises(litesplit.Error, match=r"byte 12 of 'data/weights\.bin', which has 11"):
        load(external)


@pytest.mark.parametrize("member", ["m/weights.bin", None])
def test_a_zip_supplies_external_weights_and_the_servers_disk_never_does(external, member):
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("m/model.tflite", with_external_weights(str(external.parent / "data" / "weights.bin")))
        archive.writestr(member or "other", EXTERNAL_WEIGHTS)
    (content,) = unpacked(zipped.getvalue(), DEFAULT_LIMITS).values()
    assert read_model(content).graphs[0].tensors[1].is_constant == bool(member)


@pytest.mark.parametrize("content", [graphs.accumulator(), graphs.interrupted()], ids=["signatures", "layers"])
def test_constants_too_large_for_a_flatbuffer_follow_it(content, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    model = read_model(content)
    outside, signature = writer.write_model(model), model.entry_points[-1]
    last = next(t for graph in model.graphs[::-1] for t in graph.tensors[::-1] if t.is_constant)
    assert outside.endswith(bytes(last.data) + bytes(64))
    tensors = model.graphs[signature.subgraph].tensors
    sample = {name: np.ones(tensors[i].shape, np.float32) for name, i in signature.inputs.items()}
    right = oracle_for(content, key=signature.key)(sample)
    assert_same(oracle_for(outside, key=signature.key)(sample), right)
    assert_same(load(content, "cpu").run(sample, signature.key), right)
