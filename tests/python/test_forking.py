import subprocess
import sys

import pytest

import litesplit
from litesplit.engine.runtime.backends.torch import cuda
from tests.graphs import scaler
from tools.local_server import ROOT


def test_a_forked_child_runs_what_its_parent_has_run():
    command = [sys.executable, "-m", "tests.python.forking_program"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "a random sequence"


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_child_whose_parent_used_cuda_is_told_to_spawn(monkeypatch, device):
    monkeypatch.setattr(cuda, "is_started_by_parent", lambda: True)
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    with pytest.raises(litesplit.Error, match="spawn"):
        litesplit.load(scaler(), device=device).run([[1, 2]])


def test_without_a_gpu_it_does_not_matter_that_the_parent_looked_for_one(monkeypatch):
    monkeypatch.setattr(cuda, "is_started_by_parent", lambda: True)
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    assert str(litesplit.load(scaler()).device) == "cpu"
