import subprocess
import sys

import pytest

from benchmarks.fused_on_gpu import FusedKernels
from benchmarks.table import Reaches
from litesplit.engine.options import Kernels, Precision
from litesplit.engine.runtime.backends.torch.device import open_device
from tests.engine.kernels.harness import needs_interpreter
from tests.engine.kernels.test_selection import BLOCK
from tests.shared_models import needs_models
from tools.local_server import ROOT


@pytest.mark.long
@needs_models
def test_the_gpu_benchmark_fills_its_table_on_any_device():
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--batch-sizes", "2", "--only", "BlazeFace"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert "| BlazeFace | fp16 | eager |" in result.stdout, result.stderr
    assert "| Hand landmark, latency at batch 1, `exact` | not measured |" in result.stdout, result.stderr


@needs_interpreter
def test_it_times_our_kernels_beside_torchs_and_gives_each_its_share_of_the_bandwidth(capsys):
    fused, reaches = FusedKernels(open_device("cpu", kernels=Kernels.TRITON), [2]), Reaches()
    fused.measure("A block", BLOCK.content, Precision.EXACT)
    fused.report(reaches)
    assert [row[:3] for row in fused.shares] == [("A block", "Convolution", 2), ("A block", "Depthwise", 1)]
    assert [row[1] == "not measured" for row in reaches.rows] == [False, False, True]
    assert "| A block | exact |" in capsys.readouterr().out
