import json

import numpy as np

from tests.cli.command import litesplit, saved
from tests.files import npy
from tests.graphs import interrupted, overflowing


def test_compare_names_the_first_node_that_half_precision_breaks(tmp_path):
    model, sample = saved(tmp_path / "m.tflite", overflowing()), saved(tmp_path / "x.npy", npy(np.float32([1, 2])))
    compared = json.loads(litesplit("compare", model, sample, "--json").stdout)
    assert (compared["agrees"], compared["partitions"][0]["backend"]) == (True, "torch")
    assert "node 1 (MUL)" in litesplit("compare", model, "--precision", "fp16", status=1).stdout


def test_bench_times_each_plan_and_partition(tmp_path):
    command = "bench", saved(tmp_path / "m.tflite", interrupted()), "--seconds", 0.01, "--device", "cpu"
    plans = json.loads(litesplit(*command, "--json").stdout)["plans"]
    assert [plan["target"] for plan in plans] == ["cpu", "torch", "torch", "auto"]
    assert [(part["backend"], part["nodes"]) for part in plans[1]["partitions"]] == [("torch", 6)]
    assert all(plan["relative_error"] < 1e-5 and plan["partitions"][0]["ms"] > 0 for plan in plans)
    assert "Partitions of torch, exact" in litesplit(*command).stdout
