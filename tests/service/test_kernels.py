"""Our own kernels behind the server and the commands."""

import json

import numpy as np
import pytest

from tests.cli.command import litesplit, saved
from tests.engine.harness import oracle_for
from tests.engine.kernels.harness import needs_interpreter
from tests.engine.kernels.test_selection import BLOCK
from tests.files import npy
from tests.service.client import ok, own_server

((NAME, CODES),) = BLOCK.samples[0].items()
(RIGHT,) = oracle_for(BLOCK.content)(BLOCK.samples[0]).values()
# Python runs this in every process of the server.
BROKEN_DEPTHWISE = """
import sys

class Finder:
    def find_spec(self, name, *_):
        if name.endswith("kernels.source.windows"):
            raise ImportError("this one does not compile")

sys.meta_path.insert(0, Finder())
"""


def served(api, model):
    reply = ok(api.http.post("/infer", json={"model_id": model, "inputs": {NAME: CODES.tolist()}}))
    np.testing.assert_array_equal(*(output["data"] for output in reply["outputs"].values()), RIGHT)
    (partition,) = reply["execution"]["partitions"]
    return partition


@needs_interpreter
def test_a_dropped_kernel_shows_in_both_protocols_the_metrics_and_the_log(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_DEPTHWISE)
    with own_server("--kernels", "triton", environment={"PYTHONPATH": tmp_path}) as api:
        partition = served(api, model := api.upload(BLOCK.content))
        assert (partition["backend"], partition["fused_nodes"]) == ("torch", 3)
        assert "node 1 (DEPTHWISE_CONV_2D) failed (ImportError: this one does not compile)" in partition["note"]
        tensor = {"name": NAME, "datatype": "INT8", "shape": CODES.shape, "data": CODES.ravel().tolist()}
        parameters = ok(api.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]}))["parameters"]
        assert (parameters["fused_nodes"], parameters["note"]) == (3, partition["note"])
        assert 'litesplit_worker_dropped_kernels_total{worker="inference-0"} 1.0' in api.http.get("/metrics").text
        assert partition["note"] in api.server.log


def test_a_cpu_uses_none_by_default(api):
    assert served(api, api.upload(BLOCK.content))["fused_nodes"] == 0


@needs_interpreter
def test_the_commands_take_them(tmp_path):
    files = saved(tmp_path / "m.tflite", BLOCK.content), saved(tmp_path / "x.npy", npy(CODES))
    flags = "--device", "cpu", "--kernels", "triton", "--threads", 1
    compared = json.loads(litesplit("compare", *files, *flags, "--json").stdout)
    assert (compared["agrees"], compared["partitions"][0]["fused_nodes"]) == (True, 4)
    litesplit("run", *files, "-o", tmp_path / "out", *flags)
    np.testing.assert_array_equal(*np.load(tmp_path / "out" / "x.npy.npz").values(), RIGHT)


@pytest.mark.parametrize("command", ["serve", "bench"])
def test_without_a_gpu_or_the_interpreter_they_stop_with_a_message(command, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    rest = ["--store", tmp_path] if command == "serve" else [saved(tmp_path / "m.tflite", BLOCK.content)]
    assert "TRITON_INTERPRET=1" in litesplit(command, *rest, "--device", "cpu", "--kernels", "triton", status=1).stderr
