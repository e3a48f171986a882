"""What macOS and Windows need, as far as Linux can show it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from litesplit.cli.main import cli
from litesplit.engine.tflite.builder import GraphBuilder
from tests.cli.command import saved
from tests.files import picture
from tests.graphs import packed
from tools.local_server import ROOT
from tools.platforms import requirements_on

PROGRAM = """
import os, sys
import litesplit
from litesplit.cli.main import cli

assert not hasattr(os, "fork")
for command in sys.argv[1:]:
    assert not cli(command.split(), standalone_mode=False), command
pixels = [[[[1, 4, 16]] * 2] * 2]
assert litesplit.load("m.tflite", "torch", strict=True).run(pixels)["\\u732b"].tolist() == [[[[16, 4, 1]] * 2] * 2]
litesplit.Interpreter("m.tflite", target="torch").allocate_tensors()
"""


def test_the_commands_and_the_package_need_no_fork_resource_or_utf_8(tmp_path):
    net = GraphBuilder()
    x = net.input((1, 2, 2, 3))
    reversed_ = net.op("REVERSE_V2", x, net.constant([3], "int32"))
    saved(tmp_path / "m.tflite", packed(net.graph(net.op("SQUARE", net.op("SQRT", reversed_), name="猫"))))
    saved(tmp_path / "猫.png", picture(np.full((2, 2, 3), (1, 4, 16))))
    saved(tmp_path / "猫.tflite", (tmp_path / "m.tflite").read_bytes())
    commands = (
        "partition 猫.tflite",
        "partition m.tflite --target litert-gpu --json",
        "fix m.tflite -o 猫-fixed.tflite --target litert-gpu --no-verify",
        "predict m.tflite 猫.png --mean 0 --std 1 --task segmentation -o out.jsonl",
        "run m.tflite 猫.png --mean 0 --std 1 -o results",
    )
    path = os.pathsep.join([str(Path(__file__).with_name("without_posix")), str(ROOT)])
    # On Windows, output that goes to a file or a pipe is in such a code page.
    environment = os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-c", PROGRAM, *commands]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode("cp1252")
    (report,) = (json.loads(line) for line in result.stdout.splitlines() if line.startswith(b"{"))
    assert report["summary"]["delegate_applies"] and report["advice"][0]["fixable"]
    predicted = json.loads((tmp_path / "out.jsonl").read_bytes())
    assert (predicted["input"], predicted["classes"]) == ("猫.png", [{"index": 0, "label": None, "share": 1}])
    assert np.load(tmp_path / "results" / "猫.png.npz")["猫"].ravel().tolist() == [16, 4, 1] * 4


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_serve_says_that_it_needs_linux(platform, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", platform)
    result = CliRunner().invoke(cli, ["serve", "--port", "0", "--store", str(tmp_path)])
    assert result.exit_code == 1 and "needs Linux" in result.stderr


def test_only_linux_installs_uvloop():
    linux, mac, windows = (set(requirements_on(platform)) for platform in ("linux", "darwin", "win32"))
    assert linux - mac == linux - windows == {"uvloop>=0.21"}
