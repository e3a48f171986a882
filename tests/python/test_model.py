import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import OpResolverType

import litesplit
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.reader import read_model
from tests.engine.harness import oracle_for
from tests.graphs import accumulator, echo, interrupted, lookup, nonzero, one_node, overflowing, packed, scaler
from tests.shared_models import assert_right, content_of, each_model, sample_for

X = np.float32([[1, 2]])


def failure(call, *arguments, **named):
    with pytest.raises(litesplit.Error) as caught:
        call(*arguments, **named)
    return caught.value.code, str(caught.value)


def test_a_model_loads_from_a_path_or_from_bytes(tmp_path):
    (path := tmp_path / "naïve model.tflite").write_bytes(scaler())
    for source in path, str(path), scaler(), bytearray(scaler()), memoryview(scaler()):
        model = litesplit.load(source, "torch")
        assert model.run({"x": X})["y"].tolist() == [[2, 4]]
        assert [(part.backend, part.note) for part in model.last_run] == [("torch", None)]


@pytest.mark.parametrize(
    ("source", "arguments", "code", "cause"),
    [
        ("absent.tflite", {}, "invalid_model", "No such file"),
        (io.BytesIO(), {}, "invalid_model", "BytesIO"),
        (b"<html>", {}, "invalid_model", ""),
        (scaler(), {"target": "gpu"}, "malformed_request", "litert-gpu"),
        (scaler(), {"precision": "int8"}, "malformed_request", "fp16"),
        (scaler(), {"max_delegated_partitions": -1}, "malformed_request", "-1"),
        (scaler(), {"device": "tpu"}, "bad_configuration", "cuda:N"),
        (scaler(), {"device": "cuda:99"}, "bad_configuration", "cuda:99"),
        (scaler(), {"threads": 0}, "bad_configuration", "threads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_name_their_cause(source, arguments, code, cause):
    found, message = failure(litesplit.load, source, **arguments)
    assert (found, cause in message) == (code, True)


@pytest.mark.parametrize(
    ("content", "inputs", "signature", "code", "cause"),
    [
        (scaler(), {"z": X}, None, "input_mismatch", "'z'"),
        (scaler(), np.zeros(3), None, "input_mismatch", "[1, 2]"),
        (scaler(), [[1], [2, 3]], None, "input_mismatch", "rectangular"),
        (scaler(), "text", None, "input_mismatch", "float32"),
        (scaler(), [torch.ones(2, requires_grad=True)], None, "input_mismatch", "requires grad"),
        (scaler(), None, None, "input_mismatch", "float32"),
        (lookup(), [0.5], None, "input_mismatch", "int32"),
        (lookup(), torch.tensor([0.5]), None, "input_mismatch", "int32"),
        (lookup(), torch.tensor([2**40]), None, "input_mismatch", "int32"),
        (lookup(), [3], None, "execution_fault", "GATHER"),
        (lookup(), torch.tensor([3]), None, "execution_fault", "GATHER"),
        (accumulator(), {"i": [0]}, None, "unknown_signature", "peek"),
        (one_node("Nothing"), X, None, "model_not_runnable", "Nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("target", [None, "torch"])
def test_a_failed_run_has_the_servers_code(content, inputs, signature, code, cause, target):
    found, message = failure(litesplit.load(content, target).run, inputs, signature)
    assert (found, cause in message) == (code, True), message


def test_signatures_are_typed_and_frozen():
    (signature,) = litesplit.load(nonzero()).signatures
    assert signature.inputs == (litesplit.TensorInfo("x", "bool", (3,), None),)
    assert (signature.key, signature.outputs[0].dtype) == ("default", "int64")
    with pytest.raises(FrozenInstanceError):
        signature.key = "other"


@pytest.mark.parametrize("target", ["torch", "cpu", "auto"])
@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
@pytest.mark.parametrize(("given", "wanted"), [((2,), (1, 2)), ((1, 2),) * 2, ((5, 2),) * 2, ((5, 1, 2),) * 2])
def test_arrays_give_arrays_and_tensors_give_tensors(target, kind, given, wanted):
    x = kind(np.arange(np.prod(given), dtype=np.float64).reshape(given))
    y = litesplit.load(scaler(), target, device="cpu").run(x)["y"]
    assert (type(y), y.dtype) == (type(x), kind(X).dtype)
    assert y.tolist() == (2 * x).reshape(wanted).tolist()


@pytest.mark.parametrize(
    "x",
    [X.astype(">f4"), np.float32([[2, 1]])[:, ::-1], np.float32([[1, 0, 2, 0]])[:, ::2], np.broadcast_to(X, (1, 2))],
    ids=["big-endian", "reversed", "strided", "read-only"],
)
@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_any_layout_in_memory_gives_the_same(x, target):
    assert litesplit.load(scaler(), target).run(x)["y"].tolist() == [[2, 4]]


def test_strings_may_be_text_or_bytes():
    assert litesplit.load(echo("string")).run(["é", b"a\0"])["y"].tolist() == ["é".encode(), b"a\0"]


@pytest.mark.parametrize("target", ["torch", "cpu"])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_outputs_share_memory_with_nothing(target, kind):
    net = GraphBuilder()
    x = net.input((2,), name="x")
    same, again = (net.op("RESHAPE", x, net.constant([2], "int32"), name=name) for name in ("same", "again"))
    outputs = x, same, again, net.constant([7, 8], name="constant"), net.op("NEG", net.constant([1, 2]), name="folded")
    model, given = litesplit.load(packed(net.graph(*outputs)), target, device="cpu"), kind(X[0])
    wanted = {"x": [1, 2], "same": [1, 2], "again": [1, 2], "constant": [7, 8], "folded": [-1, -2]}
    for _ in range(2):
        for name, output in model.run(given).items():
            assert output.tolist() == wanted[name]
            output[:] = 0
    assert given.tolist() == [1, 2]


@pytest.mark.parametrize("kind", [np.int32, torch.tensor])
@pytest.mark.parametrize("target", [None, "torch"])
def test_each_sequence_has_its_own_state_and_a_failed_step_leaves_it(kind, target):
    model = litesplit.load(accumulator(), target)
    with model.sequence() as first, model.sequence() as second:
        assert [first.run({"i": kind([i])}, "add")["total"].item() for i in (0, 2)] == [101, 104]
        assert failure(first.run, {"i": kind([9])}, "add")[0] == "execution_fault"
        assert failure(first.run, {"i": kind([[0], [0]])}, "add")[0] == "input_mismatch"
        assert [each.run([2], "peek")["total"].item() for each in (first, second, model)] == [208, 200, 200]
    assert failure(first.run, [2], "peek")[0] == "unknown_sequence"


def test_threads_may_share_a_model_and_processes_may_copy_it():
    model = litesplit.load(scaler(), "cpu")
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda n: model.run(n * X)["y"][0, 0], range(200)))
    assert answers == list(range(0, 400, 2))
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.target, copy.precision, copy.run(X)["y"].tolist()) == ("cpu", "fast", [[2, 4]])


def test_partitions_and_advice_take_the_models_target_unless_given_another():
    model = litesplit.load(interrupted(), "gpu-classic")
    assert model.partitions().summary.delegated_nodes == 4
    assert model.partitions(max_delegated_partitions=0).summary.delegated_nodes == 5
    assert model.partitions("torch").summary.delegated_nodes == 6
    assert "L2_NORMALIZATION" in {node.op for item in model.advice().advice for node in item.nodes}
    assert json.loads(litesplit.to_json(model.partitions()))["summary"]["nodes"] == 6


@pytest.mark.parametrize("target", ["litert-gpu", "torch", "auto"])
def test_results_hold_nothing_that_can_be_changed(target):
    model = litesplit.load(interrupted(), target)
    results = model.partitions(), model.advice(), model.signatures
    assert len({*results, model.partitions(), model.advice(), model.signatures}) == len(results)


def test_auto_runs_the_plan_that_it_reports():
    model = litesplit.load(interrupted(), "auto")
    (timing,) = model.partitions().timings
    model.run(np.ones((1, 8, 8, 4)))
    assert sum(part.nodes for part in model.last_run if part.backend == "torch") == len(timing.ops_to_replace)


def test_a_model_that_cannot_run_can_still_be_explained():
    model = litesplit.load(one_node("Nothing"))
    assert not model.partitions("litert-gpu").subgraphs[0].nodes[0].supported
    assert [failure(call)[0] for call in (model.module, model.compare)] == ["model_not_runnable"] * 2


def test_compare_finds_the_node_that_diverges():
    model = litesplit.load(overflowing(), "torch")
    assert model.compare().agrees
    comparison = model.compare(torch.tensor(X), precision="fp16")
    assert (comparison.agrees, comparison.first_divergence.node) == (False, 1)


@each_model(lambda case: "arithmetic" in case and case["file"].startswith("made"))
def test_a_model_gives_literts_answers_as_arrays_and_as_tensors(case):
    content, model = content_of(case), litesplit.load(content_of(case), "torch", strict=True)
    kernels = [OpResolverType.AUTO] if case.get("needs_xnnpack") else [OpResolverType.BUILTIN_REF, OpResolverType.AUTO]
    for signature in (file := read_model(content)).entry_points:
        sample = sample_for(case, file, signature, 0)
        answers = [oracle_for(content, each, signature.key)(sample) for each in kernels]
        assert_right(case, model.run(sample, signature.key), answers)
        assert sum(part.nodes for part in model.last_run if part.backend == "torch")
        tensors = model.run({name: torch.from_numpy(x) for name, x in sample.items()}, signature.key)
        assert_right(case, {name: tensor.cpu().numpy() for name, tensor in tensors.items()}, answers)
        assert sum(part.nodes for part in model.last_run if part.backend == "torch")
