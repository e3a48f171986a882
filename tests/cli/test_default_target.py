"""What the commands run with no `--target`, and what results that were begun under another go on with."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.target import with_target
from litesplit.bulk.upgrade import stored_rows_manifest
from litesplit.config import Limits
from litesplit.engine.options import Kernels, RunOptions
from litesplit.engine.runtime import autotune
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tasks.settings import Settings
from tests.cli.command import saved
from tests.cli.in_process import in_process
from tests.cli.test_spellings import RED, paint, predict, run
from tests.engine.test_tuning import spoil_torch
from tests.files import npy
from tests.graphs import scaler

RUN = "run", "model", "in", "-o", "out"
PREDICT = "predict", "model", "in", "--task", "embedding", "-o", "out"
each_command = pytest.mark.parametrize("command", [RUN, PREDICT], ids=lambda command: command[0])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(Path("model"), scaler())
    Path("in").mkdir()
    add_input(0)


@pytest.fixture
def plans(monkeypatch):
    """The target and precision of each plan that has been built."""
    built, assemble = [], ModelRunner.assemble

    def watched(runner, signature, target_options, precision, *rest, **named):
        built.append((target_options.target, precision))
        return assemble(runner, signature, target_options, precision, *rest, **named)

    monkeypatch.setattr(ModelRunner, "assemble", watched)
    return built


def add_input(number):
    saved(Path(f"in/{number}.npy"), npy(np.float32([[number, 1]])))


@pytest.mark.parametrize("command", [RUN, PREDICT], ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("flags", "plan"),
    [
        ((), ("auto", "fast")),
        (("--precision", "exact"), ("auto", "exact")),
        (("--precision", "fp16"), ("torch", "fp16")),
    ],
)
def test_with_no_gpu_it_is_auto_unless_only_torch_will_do(command, flags, plan, plans):
    in_process(*command, *flags)
    assert set(plans) == {plan}


@each_command
@pytest.mark.parametrize("plan", [("torch", "exact"), ("torch", "fast"), ("cpu", "exact")])
def test_results_go_on_with_the_target_and_precision_that_began_them(command, plan, plans):
    in_process(*command, "--target", plan[0], "--precision", plan[1])
    add_input(1)
    plans.clear()
    errors = in_process(*command).stderr
    assert "1 done, 1 already done" in errors and f"--target {plan[0]} --precision {plan[1]}" in errors
    assert set(plans) == {plan}
    for other in ("--target", "auto"), ("--precision", "fp16"):
        assert "other settings" in in_process(*command, *other, status=1).stderr


@pytest.mark.parametrize("command", [run, predict])
def test_a_releases_results_go_on_under_its_default(command, plans, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released_project"), "project"))
    for count in 3, 4:
        paint(f"card/day1/DCIM/{count + 1}.png", RED)
        assert f"1 done, {count} already done" in command("card/day1/DCIM")
    assert set(plans) == {("torch", "exact")}


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_file_that_starts_afresh_takes_the_default(is_deleted):
    in_process(*PREDICT, "--target", "torch")
    if is_deleted:
        Path("out").unlink()
    in_process(*PREDICT, *([] if is_deleted else ["--overwrite"]))
    assert stored_rows_manifest(Path("out"))["target"] == "auto"


def test_the_plans_are_timed_once_for_a_model_while_the_cache_holds(monkeypatch):
    monkeypatch.setattr(autotune, "tune", tune := mock.Mock(wraps=autotune.tune))

    def timings_after(*flags):
        in_process(*PREDICT, "--overwrite", *flags)
        return tune.call_count

    assert [timings_after(), timings_after()] == [1, 1]
    (kept,) = Path(os.environ["LITESPLIT_CACHE"], "timings").iterdir()
    kept.write_text("{")
    assert [timings_after(), timings_after(), timings_after("--precision", "exact")] == [2, 2, 3]
    saved(Path("model"), scaler(3))
    assert timings_after() == 4
    monkeypatch.setenv("LITESPLIT_CACHE", "model")
    assert [timings_after(), timings_after()] == [5, 6]


def test_a_timing_with_a_note_is_not_kept(monkeypatch):
    with monkeypatch.context() as patch:
        spoil_torch(patch, 2)
        assert "left out a plan" in in_process(*PREDICT).stderr
    assert "left out a plan" not in in_process(*PREDICT, "--overwrite").stderr


def test_a_damaged_target_in_a_manifest_is_refused():
    in_process(*RUN)
    manifest = Path("out/litesplit-run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"target": ["x"]}))
    assert "other settings" in in_process(*RUN, status=1).stderr


@pytest.mark.parametrize(
    ("gpus", "device", "target"), [((0, 0), "auto", "auto"), ((0, 1), "auto", "torch"), ((0, 1), "cpu", "auto")]
)
def test_on_a_cluster_its_devices_decide(gpus, device, target, monkeypatch):
    ray = pytest.importorskip("ray")
    nodes = [{"NodeID": f"{n + 1:056x}", "Alive": True, "Resources": {"CPU": 2, "GPU": x}} for n, x in enumerate(gpus)]
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    job = BulkJob(model=scaler(), options=RunOptions(), has_target=False, settings=Settings(), limits=Limits())
    compute = ComputeOptions(device=device, kernels=Kernels.AUTO, threads=None, ray_address="127.0.0.1:6379")
    assert with_target(job, compute, None, mock.Mock()).options.target_options.target == target
