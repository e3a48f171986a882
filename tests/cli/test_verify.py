import json

import numpy as np
import pytest

from tests import graphs
from tests.cli.command import litesplit, saved
from tests.files import npy


@pytest.mark.vulkan
def test_a_wrong_model_fails_with_its_node_and_the_caveat(tmp_path):
    text = litesplit("verify", saved(tmp_path / "m", graphs.wrong_at_node_1()), status=1).stdout
    assert "first wrong node is 1 (ADD)" in text and "not your phone" in " ".join(text.split())


@pytest.mark.vulkan
def test_the_users_input_is_the_one_that_runs(tmp_path):
    model, sample = saved(tmp_path / "m", graphs.overflowing()), saved(tmp_path / "x", npy(np.full((1, 2), -290.0)))
    result = json.loads(litesplit("verify", model, sample, "--precision", "fp16", "--json").stdout)
    assert (result["agrees"], result["whole"], result["samples"]) == (True, True, 1)


def test_without_a_driver_it_exits_with_4_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    (line,) = litesplit("verify", saved(tmp_path / "m", graphs.scaler()), status=4).stderr.splitlines()
    assert "micromamba create" in line


@pytest.mark.vulkan
def test_an_overflow_in_fp16_is_found_unasked(tmp_path):
    model = saved(tmp_path / "m", graphs.overflowing())
    text = " ".join(litesplit("verify", model, status=1).stdout.split())
    assert "In float32 it agrees" in text and "The cause is overflow" in text
    litesplit("verify", model, "--precision", "exact")
