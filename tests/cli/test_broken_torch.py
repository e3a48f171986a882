"""With a bug in our torch code, `run` falls back and says so, and the commands that measure fail."""

import numpy as np
import pytest

from tests.cli.command import litesplit, saved
from tests.files import npy
from tests.graphs import scaler

BROKEN = """
import runpy, sys
from litesplit.engine.runtime.backends.torch.program import Program
Program.first_trace = lambda *_: None + 1
del sys.argv[1:3]
runpy.run_module("litesplit", run_name="__main__")
"""


@pytest.mark.parametrize(
    "command",
    [["compare"], ["compare", "--target", "torch"], ["bench"], ["partition", "--target", "auto"]],
    ids=" ".join,
)
def test_measuring_fails(command, tmp_path):
    done = litesplit(*command, saved(tmp_path / "m.tflite", scaler()), status=1, python=["-c", BROKEN], logs=True)
    assert "litesplit: torch failed on a partition that LiteRT runs: TypeError" in done.stderr


def test_a_bulk_run_goes_on_and_counts_the_files(tmp_path):
    files = [saved(tmp_path / f"{n}.npy", npy(np.float32([[n, 1]]))) for n in range(2)]
    arguments = saved(tmp_path / "m.tflite", scaler()), *files, "--out", tmp_path / "out", "--target", "torch"
    done = litesplit("run", *arguments, python=["-c", BROKEN], logs=True)
    assert "For 2 file(s): A partition ran on LiteRT, as torch failed: TypeError" in done.stderr
    assert np.load(next((tmp_path / "out").rglob("1*.npz")))["y"].tolist() == [[2, 2]]
