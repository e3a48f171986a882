import json
import re

import numpy as np
import pytest

from tests.cli.command import litesplit, saved
from tests.files import npy
from tests.graphs import GraphBuilder, endless, interrupted, merging_rows, one_node, packed, wrong_at_node_1


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path / "my model.tflite", interrupted())


def test_prints_the_split_and_the_advice_without_torch(model):
    result = litesplit("partition", model, python=["-X", "importtime"])
    printed = " ".join(result.stdout.split())
    assert "on ml-drift: not whole. 4 of 6 nodes run on the GPU and 2 on the CPU, with 1 crossing." in printed
    assert all(text in printed for text in ("On litert-gpu, for apps that add GpuDelegate", "L2_NORM", "Advice"))
    assert re.search(r"\| +numpy$", result.stderr, re.MULTILINE)
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_json_holds_the_report_and_the_advice(model):
    result = json.loads(litesplit("partition", model, "--json", "--target", "gpu-classic").stdout)
    assert result["subgraphs"][0]["ops_to_replace"] == [2, 3, 4, 5]
    assert result["advice"][0]["after"]["work_percent"] == 100


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--fail-under 50", 1),
        ("--fail-under 50 --max-delegated-partitions 2", 0),
        ("--whole --max-delegated-partitions 2", 1),
        ("--whole --target torch", 0),
        ("--max-partitions 1", 1),
        ("--max-partitions 2", 0),
    ],
)
def test_the_gate(model, flags, status):
    assert bool(litesplit("partition", model, *flags.split(), status=status).stderr) == bool(status)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (merging_rows(9), "fails_to_build: The accelerator claims node 0"),
        (wrong_at_node_1(), "Node 1 (ADD) gives wrong"),
    ],
    ids=["does not compile", "wrong"],
)
def test_a_model_that_the_gpu_takes_and_fails_on_does_not_pass_as_whole(tmp_path, content, cause):
    assert cause in litesplit("partition", saved(tmp_path / "m", content), "--whole", status=1).stderr


@pytest.mark.long
def test_timing_an_endless_loop_ends_at_the_timeout(tmp_path):
    done = litesplit("partition", saved(tmp_path / "m", endless()), "--target", "auto", "--timeout", 2, status=1)
    assert "did not finish in 2 s" in done.stderr


def test_a_bad_or_missing_file_has_an_exit_code_of_its_own(tmp_path):
    assert "not a TFLite model" in litesplit("partition", saved(tmp_path / "m", b"no model"), status=3).stderr
    assert "No such file" in litesplit("partition", tmp_path / "none", status=3).stderr


def test_names_from_the_file_reach_the_terminal_as_text(tmp_path):
    printed = litesplit("partition", saved(tmp_path / "m", one_node("[red]\x1b[2J"))).stdout
    assert "[red]\\x1b[2J" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("flags", "cause"), [("--device cuda:99", "NVIDIA GPU"), ("--device cpu --host 0.0.0.0", "--allow-open-access")]
)
def test_a_server_that_cannot_start_says_why(flags, cause, tmp_path):
    assert cause in litesplit("serve", "--port", 0, "--store", tmp_path, *flags.split(), status=1).stderr


def test_an_overflow_on_the_users_input_is_warned_of_once_for_its_kind_and_fails_the_gate(tmp_path):
    net = GraphBuilder()
    x = net.input((1, 2), name="x")
    model = saved(tmp_path / "m.tflite", packed(net.graph(*(net.op("SQUARE", x) for _ in range(4)))))
    assert "Give a real input" in " ".join(litesplit("partition", model, "--whole").stdout.split())
    done = litesplit("partition", model, saved(tmp_path / "x.npy", npy(np.full((1, 2), 300.0))), "--whole", status=1)
    printed = " ".join(done.stdout.split())
    assert (
        printed.count("Warning") == 1 and "reaches 9e+04" in printed and "The same holds for 3 more (1-3)." in printed
    )
    assert "overflows_in_fp16" in done.stderr and "its largest buffer has 16 bytes" in printed


@pytest.mark.parametrize(("target", "is_shown"), [("ml-drift", False), ("litert-gpu", True), ("auto", True)])
def test_limits_are_shown_only_where_they_can_be_changed(tmp_path, target, is_shown):
    net = GraphBuilder()
    x = net.op("TANH", net.op("MATRIX_DIAG", net.op("TANH", net.input((1, 2))), shape=(1, 2, 2)))
    model = saved(tmp_path / "m.tflite", packed(net.graph(net.op("TANH", net.op("FlexErf", x)))))
    assert ("By partition limit" in litesplit("partition", model, "--target", target).stdout) == is_shown
