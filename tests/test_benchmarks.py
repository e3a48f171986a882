import subprocess
import sys

from tests.shared_models import needs_models
from tools.local_server import ROOT


@needs_models
def test_the_gpu_benchmark_fills_its_table_on_any_device():
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--batch-sizes", "2", "--only", "BlazeFace"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert "| BlazeFace | fp16 | eager |" in result.stdout, result.stderr
    assert "| Hand landmark, latency at batch 1, `exact` | not measured |" in result.stdout, result.stderr
