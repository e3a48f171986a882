"""On a GPU, pictures are resized and normalised there. The same code runs on torch's CPU device."""

import numpy as np
import pytest
import torch
from PIL import Image

from litesplit.engine.options import Kernels, Resize
from litesplit.engine.results.predictions import Settings, Task
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tasks.device_pixels import resized_on_device
from litesplit.engine.tasks.inputs import Picture
from litesplit.engine.tasks.picture_input import Unresized
from litesplit.engine.tasks.predictor import Predictor
from litesplit.engine.tasks.resizing import place, resized
from litesplit.engine.tflite.reader import read_model
from tests.engine.stand_ins import LittleSharedMemory
from tests.graphs import scaler


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("resize", Resize)
@pytest.mark.parametrize("shape", [(1, 12, 16, 3), (1, 3, 12, 16)])
def test_the_device_gives_the_hosts_input_to_within_one_level(device, antialias, resize, shape):
    runner = ModelRunner(read_model(scaler(1.0, shape)), open_device(device, Kernels.TORCH), strict=True)
    settings = Settings(Task.IMAGE, mean=(10, 100, 200), std=(2, 2, 2), resize=resize, antialias=antialias)
    predictor, rng = Predictor(runner, settings=settings), np.random.default_rng(0)
    assert predictor.resizes_on_device == (device != "cpu")
    pictures = [Picture(rng.integers(0, 256, size, np.uint8)) for size in ((37, 91, 3), (50, 21, 3), (5, 7))]
    outputs = []
    for predictor.resizes_on_device in False, True:
        batch = [predictor.prepare("noise", picture) for picture in pictures]
        assert all(isinstance(each.inputs["x"], Unresized) == predictor.resizes_on_device for each in batch)
        outputs.append(np.stack([each.outputs["y"] for each in predictor.run(batch)]))
    assert np.abs(outputs[0] - outputs[1]).max() <= 0.5 < outputs[0].std()


@pytest.mark.parametrize("resize", Resize)
@pytest.mark.parametrize("size", [(384, 256), (570, 380), (1201, 803), (30_011, 3), (2, 9_001)])
def test_a_picture_is_reduced_by_any_factor(size, resize, device):
    rng, placement = np.random.default_rng(0), place(size, (6, 4), resize)
    # Noise alone would average out to grey, under any filter.
    pixels = np.array(
        Image.fromarray(rng.integers(0, 256, (9, 13, 3), np.uint8)).resize(size, Image.Resampling.NEAREST)
    )
    with LittleSharedMemory():
        got = resized_on_device(torch.from_numpy(pixels).to(device.torch_device), placement, True, 7)
    wanted = resized(Image.fromarray(pixels), placement, True, 7)
    assert np.abs(got.cpu().numpy().astype(int) - wanted).max() <= 1
