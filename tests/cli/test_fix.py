import io
import json
import zipfile

import pytest

from litesplit import load
from tests.cli.command import litesplit, saved
from tests.graphs import interrupted, nonzero, scaler


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_it_writes_a_whole_model_and_says_what_it_did(tmp_path):
    model, output = saved(tmp_path / "m.tflite", interrupted()), tmp_path / "new" / "fixed.tflite"
    printed = " ".join(litesplit("fix", model, "-o", output, "--no-verify").stdout.split())
    assert "on ml-drift: whole. Before: 4 nodes on the GPU and 2 on the CPU." in printed
    assert "spell_out_l2_normalization" in printed
    assert load(output).partitions(target="ml-drift").summary.whole
    assert model.read_bytes() == interrupted()


def test_what_stays_split_exits_with_1_and_is_still_written(tmp_path):
    model, output = saved(tmp_path / "m.tflite", nonzero()), tmp_path / "out.tflite"
    report = json.loads(litesplit("fix", model, "-o", output, "--json", status=1).stdout)
    assert (report["whole"], report["left"][0]["op"], output.read_bytes()) == (False, "WHERE", nonzero())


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
