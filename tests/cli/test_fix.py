import io
import json
import signal
import subprocess
import zipfile

import pytest

from litesplit import load
from tests.cli.command import litesplit, saved
from tests.graphs import endless, interrupted, nonzero, scaler
from tests.processes import assert_none_outlives, busy
from tools.local_server import LITESPLIT, ROOT


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_it_writes_a_whole_model_and_says_what_it_did(tmp_path):
    model, output = saved(tmp_path / "m.tflite", interrupted()), tmp_path / "new" / "fixed.tflite"
    printed = " ".join(litesplit("fix", model, "-o", output, "--no-verify").stdout.split())
    assert "whole by the target's rules, and NOT RUN there. Before: 4 nodes on the GPU and 2 on the CPU." in printed
    assert "spell_out_l2_normalization" in printed
    assert load(output).partitions(target="ml-drift").summary.whole
    assert model.read_bytes() == interrupted()


@pytest.mark.parametrize(
    "way", ["--no-verify", *(pytest.param(way, marks=pytest.mark.long) for way in ("--target=litert-gpu", "no driver"))]
)
def test_a_file_that_no_accelerator_ran_is_said_to_be_so(tmp_path, monkeypatch, way):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "absent.json"))
    flags = [way] * way.startswith("--")
    done = litesplit("fix", saved(tmp_path / "m.tflite", scaler()), "-o", tmp_path / "out.tflite", "--json", *flags)
    report = json.loads(done.stdout)
    note, on_inputs = report["notes"]
    assert "Give a real input" in on_inputs
    assert (report["verified_on_accelerator"], "was not run on" in note, note in done.stderr) == (None, True, True)


def test_what_stays_split_exits_with_1_and_is_still_written(tmp_path):
    model, output = saved(tmp_path / "m.tflite", nonzero()), tmp_path / "out.tflite"
    output.symlink_to(saved(tmp_path / "private", b""))
    output.chmod(0o600)
    report = json.loads(litesplit("fix", model, "-o", output, "--json", status=1).stdout)
    assert (output.is_symlink(), output.stat().st_mode & 0o777) == (True, 0o600)
    assert (report["whole"], report["left"][0]["op"], output.read_bytes()) == (False, "WHERE", nonzero())


@pytest.mark.parametrize(("content", "seconds"), [(scaler(), 0.001), (endless(), 1)], ids=["whole", "endless"])
def test_out_of_time_it_exits_with_1_and_writes_the_original(tmp_path, content, seconds):
    model, output = saved(tmp_path / "m.tflite", content), tmp_path / "out.tflite"
    done = litesplit("fix", model, "-o", output, "--timeout", seconds, "--json", status=1)
    report = json.loads(done.stdout)
    assert (report["right"], report["timed_out"], output.read_bytes()) == (False, True, content)
    assert "did not end in time" in done.stderr


def fixing_for_ever(folder):
    command = [*LITESPLIT, "fix", saved(folder / "m.tflite", endless()), "-o", folder / "out.tflite"]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.long
def test_a_crash_of_litert_is_reported(tmp_path):
    with fixing_for_ever(tmp_path) as command:
        busy(command.pid, "litesplit.engine.mobile.fix.fix").send_signal(signal.SIGKILL)
        printed = " ".join(command.communicate()[0].split())
    assert command.returncode in (1, 3) and "LiteRT ended with signal SIGKILL" in printed


def test_no_child_outlives_the_command(tmp_path):
    with fixing_for_ever(tmp_path) as command:
        busy(command.pid, "litesplit.engine.mobile.fix.fix")
        assert_none_outlives(command.pid)


@pytest.mark.parametrize("shape", ["x=3,2", " x = [3, 2] ", "x=3x2"])
def test_a_shape_is_read_as_people_type_it(tmp_path, shape):
    model, output = saved(tmp_path / "m.tflite", scaler(shape=(-1, 2))), tmp_path / "out.tflite"
    litesplit("fix", model, "-o", output, "--no-verify", "--shape", shape)
    assert load(output).signatures[0].inputs[0].shape == (3, 2)


def test_the_input_is_never_overwritten(tmp_path):
    model = saved(tmp_path / "m.tflite", interrupted())
    (tmp_path / "link.tflite").symlink_to(model)
    assert "Invalid value" in litesplit("fix", model, "-o", tmp_path / "link.tflite", status=2).stderr
    assert model.read_bytes() == interrupted()


def test_a_task_comes_back_as_a_task(tmp_path):
    members = {"a.txt": b"odd", "whole.tflite": scaler(), "inner.task": zipped({"split.tflite": interrupted()})}
    model, output = saved(tmp_path / "m.task", b"\0\0" + zipped(members)), tmp_path / "out.task"
    report = json.loads(litesplit("fix", model, "-o", output, "--no-verify", "--json").stdout)
    assert [(each["path"], bool(each["rewrites"])) for each in report["models"]] == [
        ("whole.tflite", False),
        ("inner.task/split.tflite", True),
    ]
    with zipfile.ZipFile(output) as outer, zipfile.ZipFile(io.BytesIO(outer.read("inner.task"))) as inner:
        assert (outer.namelist(), outer.read("a.txt"), outer.read("whole.tflite")) == (list(members), b"odd", scaler())
        assert load(fixed := inner.read("split.tflite")).partitions(target="ml-drift").summary.whole
    assert output.read_bytes().index(fixed) % 16 == output.read_bytes().index(scaler()) % 16 == 0
