"""A file is the same tensor for a prediction, for raw outputs, and for a verification."""

import json

import numpy as np
import pytest
from PIL import Image

from litesplit.config import Limits
from litesplit.engine.media.formats import File
from litesplit.engine.mobile.files import decoded_calls
from litesplit.engine.tasks.preprocess.files import as_all_inputs, decode_inputs
from litesplit.engine.tasks.preprocess.preprocessor import Preprocessor
from litesplit.engine.tasks.settings import Files, Settings, Task
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import InputMismatch, UnreadableFile
from tests.files import npy, picture, recording, zipped
from tests.graphs import echo, packed
from tests.task_models import AXIS_LABELS, answering, described, file, loudness, passing, pixels, regex_embedder

LIMITS = Limits()
RAMP = np.uint8([[0, 0, 0, 80, 200, 100, 100, 0]] * 4)
LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def detected(content):
    model = read_model(content)
    return TaskDetection(model, model.entry_points[0], read_metadata(model))


def quantised(scale, zero, mean, std):
    net = GraphBuilder()
    x = net.input((1, 16, 16, 1), "uint8", quantization=affine(scale, zero))
    return described(net.graph(net.op("DEQUANTIZE", x, dtype="float32")), [pixels(mean, std)], [{}])


def ultralytics():
    names = {"metadata.json": json.dumps({"task": "detect", "names": {"0": "cat", "1": "dog"}})}
    return zipped(names, packed(answering(np.zeros((1, 6, 21)), shape=(1, 32, 32, 3))))


def segmenter():
    return described(passing((1, 4, 4, 4)), [pixels()], [{6: [file("l", AXIS_LABELS)]}], {"l": "a\nb\nc\nd"})


def letterboxed():
    values = np.full((1, 32, 32, 3), 114, np.float32)
    values[:, 8:24] = 51
    return values / np.float32(255)


GREY = echo("uint8", (1, 2, 2, 1))
# A model, a file, the settings, and the input's values for each sample.
CASES = {
    "no smoothing": (GREY, picture(RAMP), {}, [[0, 100] * 2]),
    "smoothing": (GREY, picture(RAMP), {"antialias": True}, [[39, 94] * 2]),
    "corners": (GREY, picture(RAMP), {"half_pixel": False}, [[0, 200] * 2]),
    "a scaling that is meant to change nothing": (quantised(1 / 128, 128, 127.5, 127.5), picture(LEVELS), {}, [LEVELS]),
    "a uint8 input's own scaling": (quantised(0.0187, 114, 116.0, 57.0), picture(LEVELS), {}, [LEVELS]),
    "the task's defaults": (ultralytics(), picture(np.full((20, 40, 3), 51)), {}, [letterboxed()]),
    "a mask channel": (segmenter(), picture(Image.new("RGBA", (4, 4), "red")), {}, [[1, 0, 0, 0] * 16]),
    "windows": (loudness(16000), recording([16384] * 5000), {}, [[0.5] * 4000, [0.5] * 1000 + [0] * 3000]),
    "pieces": (
        echo("float32", (1, -1)),
        recording([16384] * 6, rate=4),
        {"sample_rate": 4, "hop": 1},
        [[0.5] * 4, [0.5, 0.5, 0, 0]],
    ),
    "an array": (echo("float32", (1, 2)), zipped({"any.npy": npy(np.float32([[1, 2]]))}), {}, [[1, 2]]),
}


@pytest.mark.parametrize(("content", "given", "settings", "wanted"), CASES.values(), ids=CASES)
def test_a_file_is_the_same_tensor_by_every_way_in(content, given, settings, wanted):
    model, sent, settings = detected(content), File("f", given), Settings(**settings)
    (name,) = (port.name for port in model.ports.inputs)
    files = as_all_inputs(sent, [name], settings)
    ways = {
        "predict": [each.inputs[name] for each in Preprocessor(model, LIMITS, settings).for_task("f", sent, {})],
        "infer": decode_inputs(model, files, LIMITS)[name],
        "saved": decode_inputs(model, {name: Files([sent], saved=settings)}, LIMITS)[name],
        "verify": [call.inputs[name] for call in decoded_calls(read_model(content), None, files, LIMITS)],
    }
    for way, got in ways.items():
        assert np.reshape(got, (len(wanted), -1)).tolist() == np.reshape(wanted, (len(wanted), -1)).tolist(), way


def test_a_request_overrules_saved_settings_and_only_its_own_must_apply():
    saved, model = Settings(antialias=True, hop=1), detected(GREY)
    files = Files([File("f", picture(RAMP))], Settings(antialias=False), saved)
    assert decode_inputs(model, {"x": files}, LIMITS)["x"].ravel().tolist() == [0, 100] * 2
    with pytest.raises(InputMismatch, match="only to recordings"):
        decode_inputs(model, {"x": files._replace(settings=saved)}, LIMITS)


def test_a_saved_task_that_does_not_fit_leaves_raw_outputs_alone():
    files = Files([File("f", picture(RAMP))], saved=Settings(task=Task.DETECTION))
    assert decode_inputs(detected(GREY), {"x": files}, LIMITS)["x"].ravel().tolist() == [0, 100] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_is_read_in_utf_8_or_as_its_mark_says(encoding):
    preprocessor = Preprocessor(detected(regex_embedder()), LIMITS)
    (prepared,) = preprocessor.for_task("f", File("f", "good é it's".encode(encoding)), {})
    assert prepared.inputs["ids"].tolist() == [[1, 3, 4, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_a_text_in_another_encoding_is_refused(encoding):
    preprocessor = Preprocessor(detected(regex_embedder()), LIMITS)
    with pytest.raises(UnreadableFile, match=r"'f\.txt'.*save the file in"):
        list(preprocessor.for_task("f", File("f.txt", "good\ncafé au lait".encode(encoding)), {}))
