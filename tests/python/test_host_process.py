"""What the package loads and changes in a program that imports it."""

import subprocess
import sys

import litesplit
from tests.graphs import interrupted
from tools.local_server import ROOT

LOADED = "print(*sorted({'torch', 'fastapi', 'pydantic', 'numpy'} & set(sys.modules)))"


def printed(tmp_path, *lines):
    (path := tmp_path / "m.tflite").write_bytes(interrupted())
    program = "\n".join(["import sys, litesplit", "path = sys.argv[1]", *lines])
    done = subprocess.run([sys.executable, "-c", program, path], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.replace("INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n", "")) == (
        0,
        "",
    )
    return done.stdout.splitlines()


def test_libraries_are_loaded_only_when_they_are_needed(tmp_path):
    explain = (
        "model = litesplit.load(path); model.signatures, model.partitions('litert-gpu'), model.advice('litert-gpu')"
    )
    interpret = "each = litesplit.Interpreter(path, device='cpu'); each.allocate_tensors(); each.invoke()"
    assert printed(tmp_path, LOADED, explain, interpret, LOADED, "model.compare()", LOADED) == [
        "",
        "numpy",
        "numpy torch",
    ]


def test_running_changes_no_setting(tmp_path):
    before, after, allocator_calls = printed(
        tmp_path,
        "import logging, os, numpy, torch, litesplit.system.heap",
        "calls = []; litesplit.system.heap.keep_freed_memory = lambda: calls.append(1)",
        "torch.set_num_threads(3); torch.set_default_dtype(torch.float64); backends = torch.backends",
        "def settings(): print(torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),"
        " backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, backends.cudnn.benchmark, logging.root.handlers,"
        " hash(torch.get_rng_state().numpy().tobytes()), numpy.geterr(), sorted(os.environ.items()))",
        "settings()",
        "for target in 'torch', 'auto': litesplit.load(path, target, threads=1).run(numpy.ones((2, 8, 8, 4)))",
        "settings(); print(len(calls))",
    )
    assert (after, allocator_calls) == (before, "0")


def test_every_public_name_can_be_imported():
    assert all(getattr(litesplit, name) and name in dir(litesplit) for name in litesplit.__all__)
    assert not hasattr(litesplit, "ModelRunner")
