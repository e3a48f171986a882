"""The child process that holds LiteRT's GPU accelerator."""

import numpy as np
import pytest

from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.mobile.verify.accelerator.driver import install_command
from litesplit.engine.mobile.verify.accelerator.jobs import Hardware
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.errors import NoVulkan
from tests import graphs


def call(**inputs):
    return [SignatureCall("default", {name: np.asarray(values, np.float32) for name, values in inputs.items()})]


def test_float32_keeps_what_fp16_rounds(vulkan):
    calls = call(x=[[1.0001, 3]])
    exact, half = (vulkan.run(graphs.scaler(), calls, Hardware.GPU_ONLY, fp16=fp16) for fp16 in (False, True))
    assert exact.outputs[0]["y"].tolist() == [[np.float32(2.0002), 6]]
    assert half.outputs[0]["y"].tolist() == [[2, 6]]


def test_a_split_model_compiles_only_with_the_cpu(vulkan):
    content = graphs.one_node("L2_NORMALIZATION")
    assert not vulkan.run(content, hardware=Hardware.GPU_ONLY).compiles
    assert vulkan.run(content, call(x=[[3, 4]])).outputs[0]["y"][0] == pytest.approx([0.6, 0.8])
    assert vulkan.claims(graphs.interrupted(), 6) == [[2, 3, 4, 5]]


def test_without_a_driver_the_error_ends_in_the_line_that_installs_one(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    with Accelerator() as accelerator, pytest.raises(NoVulkan, match="unset VK_DRIVER_FILES; ") as caught:
        accelerator.run(graphs.scaler())
    assert str(caught.value).endswith(install_command())
