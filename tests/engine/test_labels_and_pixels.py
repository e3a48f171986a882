import json

import numpy as np
import pytest
from PIL import Image

from litesplit.cli.local import read_sample
from litesplit.engine.media.image import as_picture
from litesplit.engine.options import RunOptions
from litesplit.engine.tasks.ports import Port
from litesplit.engine.tasks.preprocess.image import PictureInput, stated_scaling
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.metadata import TensorMetadata, read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import InputMismatch
from tests.files import zipped
from tests.graphs import scaler

IMAGENET = [123.7, 116.3, 103.5], [58.4, 57.1, 57.4]


@pytest.mark.parametrize(
    ("dtype", "quantization", "scaling", "is_given", "is_raw"),
    [
        ("uint8", affine(1 / 255), ([0], [1]), False, True),
        ("uint8", affine(1 / 128, 128), ([0] * 3, [1] * 3), False, True),
        ("uint8", affine(0.95), ([0], [1]), False, True),
        ("uint8", None, ([127.5], [127.5]), False, True),
        ("uint8", affine(1 / 255), ([127.5], [127.5]), False, True),
        ("int8", affine(1 / 255, -128), ([0], [1]), False, True),
        ("uint8", affine(1 / 255), ([0], [1]), True, True),
        ("uint8", affine(2), ([0], [1]), True, False),
        ("uint8", affine(1 / 128, 128), ([127.5], [127.5]), False, True),
        ("uint8", affine(1 / 128, 128), ([127.5], [127.5]), True, True),
        ("uint8", affine(0.0187, 114), IMAGENET, False, True),
        ("uint8", affine(0.0187, 114), IMAGENET, True, False),
        ("int8", affine(0.5, -128), ([0], [1]), False, False),
        ("float32", None, ([0], [1]), False, False),
    ],
)
def test_pixels_stay_raw_where_the_quantisation_contradicts_the_scaling(dtype, quantization, scaling, is_given, is_raw):
    net = GraphBuilder()
    tensor = net.tensors[net.input((1, 16, 16, 3), dtype, quantization=quantization)]
    port = Port("x", tensor, TensorMetadata() if is_given else TensorMetadata("", *scaling))
    settings = Settings(mean=scaling[0], std=scaling[1]) if is_given else Settings(**stated_scaling(port))
    pixels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    if is_raw:
        wanted = pixels.astype(int) - 128 * (dtype == "int8")
    else:
        wanted = (pixels - np.float32(scaling[0])) / np.float32(scaling[1])
        if quantization:
            codes = wanted / quantization.scale + quantization.zero_point
            wanted = codes.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    got, _ = PictureInput(port, settings)(as_picture(Image.fromarray(pixels)))
    assert got.dtype == dtype
    assert np.array_equal(got[0], wanted)


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        ({"metadata.json": json.dumps({"names": {"1": "été", "0": "a"}}, indent=2)}, ["a", "été"]),
        ({"temp_meta.txt": str({"half": False, "names": {0: "it's", 1: 7}}), "README": "x"}, ["it's", "7"]),
        ({"meta.txt": "\ufeff" + str({"stride": 32, "names": ["a", "\ud800"]})}, ["a", "?"]),
        ({"metadata.json": '{"author": "x"}', "labels.txt": "a\nb"}, ["a", "b"]),
        ({"labels.txt": "{\n}x"}, ["{", "}x"]),
        ({"temp_meta.txt": str({"names": {0: "a", 10**9: "b"}})}, []),
        ({"temp_meta.txt": "{'names': [print('run')]}", "other": ""}, []),
        ({"temp_meta.txt": "{'names': " + "[" * 100_000, "other": ""}, []),
    ],
    ids=range(8),
)
def test_class_names_come_from_an_appended_dictionary(files, labels):
    assert list(read_metadata(read_model(zipped(files, scaler()))).loose_labels) == labels


def test_a_command_with_no_file_refuses_a_setting_for_one():
    with pytest.raises(InputMismatch, match="No file is given"):
        read_sample(None, RunOptions(), None, Settings(mean=0, std=255))
