"""What runs where `load` and `Interpreter` get no target."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import litesplit
from examples.model import demo_model
from litesplit.engine.runtime import autotune
from litesplit.python.options import RunnerSettings
from tests.graphs import accumulator, interrupted, scaler

X = np.float32([[1, 2]])


@pytest.fixture(autouse=True)
def litert_is_fastest(monkeypatch):
    monkeypatch.setattr(autotune, "run_times", lambda actions, _: [[n + 1] for n in range(len(actions))])


def backends(ran):
    return {part.backend for part in ran.last_run}


def test_with_no_gpu_arrays_run_under_auto():
    model = litesplit.load(scaler(), device="cpu")
    for each in model, pickle.loads(pickle.dumps(model)):
        assert (each.target, each.precision) == ("auto", "fast")
        assert (each.run(X)["y"].tolist(), backends(each)) == ([[2, 4]], {"litert"})
    assert [part.backend for part in model.predict(X, task="embedding").partitions] == ["litert"]
    assert [model.compare(X, precision=each).target for each in (None, "exact", "fp16")] == ["torch"] * 3


@pytest.mark.parametrize("arguments", [{"precision": "fp16"}, {"kernels": "triton"}])
def test_what_only_torch_can_do_keeps_it(arguments):
    assert litesplit.load(scaler(), device="cpu", **arguments).target == "torch"


def test_a_gpu_keeps_torch(monkeypatch):
    monkeypatch.setattr(RunnerSettings, "has_gpu", True)
    model = litesplit.load(scaler())
    model.run(X)
    assert (model.target, model.precision, backends(model)) == ("torch", "exact", {"torch"})


def test_tensors_and_the_module_keep_torch_and_pass_gradients():
    model = pickle.loads(pickle.dumps(litesplit.load(scaler(), device="cpu")))
    module = model.module()
    for run in model.run, module:
        model.run(X)
        run(x := torch.tensor(X, requires_grad=True))["y"].sum().backward()
        assert (x.grad.tolist(), backends(model)) == ([[2, 2]], {"torch"})
    assert torch.vmap(module)(torch.ones(3, 1, 2))["y"].tolist() == [[[2, 2]]] * 3
    assert "target=torch, precision=exact" in repr(module)
    assert model.compare(torch.tensor(X)).target == "torch"


def test_a_given_target_holds_for_tensors_too():
    model = litesplit.load(scaler(), "auto", device="cpu")
    model.run(torch.tensor(X))
    assert backends(model) == {"litert"}


@pytest.mark.parametrize(
    ("kinds", "backend"), [((np.int32, torch.tensor), "litert"), ((torch.tensor, np.int32), "torch")]
)
def test_a_sequence_keeps_the_target_of_its_first_step(kinds, backend):
    model = litesplit.load(accumulator(), device="cpu")
    with model.sequence() as stream:
        for kind, total in zip(kinds, (101, 102), strict=True):
            assert (stream.run(kind([0]), "add")["total"].item(), backends(model)) == (total, {backend})


def test_partitions_and_advice_keep_torch():
    model = litesplit.load(interrupted(), device="cpu")
    assert (model.partitions().target, model.advice().target) == ("torch", "torch")
    assert model.partitions("auto").timings


@pytest.mark.parametrize(("precision", "wanted"), [(None, set()), ("exact", {"litert"}), ("fp16", {"torch"})])
def test_the_interpreter_takes_the_default_once_it_has_a_precision(precision, wanted):
    interpreter = litesplit.Interpreter(model_content=scaler(), precision=precision, device="cpu")
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    assert backends(interpreter) == wanted


def test_the_examples_of_the_last_release_run(tmp_path, monkeypatch):
    """They are its Python page's, less the line which asserted that torch ran the first one."""
    (tmp_path / "model.tflite").write_bytes(demo_model())
    monkeypatch.chdir(tmp_path)
    exec(Path(__file__).with_name("released_examples.txt").read_text(), {})
