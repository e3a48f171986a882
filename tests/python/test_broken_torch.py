"""With a bug in our torch code, running falls back and says so, and all that measures or compares fails."""

from pathlib import Path

import numpy as np
import pytest
import torch

import litesplit
from litesplit.bulk.inputs import InputFile, LoadedInput
from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.pipelines import RawPipeline
from litesplit.bulk.runner import BatchRunner
from litesplit.config import Limits
from litesplit.engine.options import Kernels, Precision, RunOptions, TargetOptions
from litesplit.engine.runtime.backends.torch.program import Program
from litesplit.engine.tasks.settings import Settings
from tests.files import npy
from tests.graphs import scaler

X = np.float32([[1, 2]])


@pytest.fixture(autouse=True)
def broken(monkeypatch):
    monkeypatch.setattr(Program, "first_trace", lambda *_: None + 1)


@pytest.mark.parametrize("target", ["torch", "auto"])
@pytest.mark.parametrize("x", [X, torch.tensor(X)], ids=["array", "tensor"])
def test_running_falls_back_with_a_warning_at_the_callers_line(target, x):
    model = litesplit.load(scaler(), target)
    with pytest.warns(litesplit.FallbackWarning, match="TypeError") as caught:
        assert model.run(x)["y"].tolist() == [[2, 4]]
    assert [warning.filename for warning in caught] == [__file__]
    assert [(part.backend, "TypeError" in part.note) for part in model.last_run] == [("litert", True)]


@pytest.mark.parametrize("target", ["torch", "auto"])
def test_a_strict_run_and_any_comparison_fail(target):
    for call in litesplit.load(scaler(), target, strict=True).run, litesplit.load(scaler(), target).compare:
        with pytest.raises(litesplit.Error, match="TypeError") as caught:
            call(X)
        assert caught.value.code == "torch_failed"


def test_the_interpreter_warns():
    interpreter = litesplit.Interpreter(model_content=scaler(), target="torch")
    interpreter.allocate_tensors()
    with pytest.warns(litesplit.FallbackWarning, match="TypeError"):
        interpreter.invoke()


@pytest.mark.parametrize("target", ["torch", "auto"])
def test_a_bulk_run_carries_the_note(target):
    options = RunOptions("default", TargetOptions(target), Precision.EXACT)
    job = BulkJob(model=scaler(), options=options, settings=Settings(), limits=Limits())
    runner = BatchRunner(RawPipeline, job, ComputeOptions(device="cpu", kernels=Kernels.TORCH, threads=1))
    (part,) = runner.run([LoadedInput(InputFile("x.npy", Path("x.npy"), "/x.npy"), "x.npy", npy(X))])
    assert (part.error, part.outputs[0].arrays["y"].tolist()) == (None, [[2, 4]])
    assert ["TypeError" in note for note in part.notes] == [True]
