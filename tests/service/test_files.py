import io

import numpy as np
import pytest
from PIL import Image

from litesplit.engine.tflite.builder import affine
from tests.files import npy, picture, recording, zipped
from tests.graphs import GraphBuilder, echo, packed, scaler
from tests.service.client import ok, refused
from tests.shared_models import named, needs_models, photo

PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14
GREY = PIXELS[..., :1].repeat(3, -1)


def seen(api, model, *contents, **fields):
    return np.array(ok(api.send(api.upload(model), *contents, **fields))["outputs"]["y"]["data"])


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture(np.rot90(PIXELS), exif=exif)


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        pytest.param(picture(PIXELS), PIXELS, id="png"),
        pytest.param(picture(PIXELS, "BMP"), PIXELS, id="bmp"),
        pytest.param(rotated(), PIXELS, id="rotated"),
        pytest.param(picture(PIXELS[..., 0]), GREY, id="grey"),
        pytest.param(picture(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)), GREY, id="16 bits"),
        pytest.param(picture(Image.fromarray(PIXELS).quantize()), PIXELS, id="palette"),
        pytest.param(picture(np.dstack([PIXELS, np.full((2, 3), 255)])), PIXELS, id="alpha"),
        pytest.param(picture(np.full((40, 50, 3), 9)), np.full_like(PIXELS, 9), id="resized"),
        pytest.param(npy(np.asfortranarray(PIXELS.astype(">i8"))), PIXELS, id="npy"),
    ],
)
def test_every_form_of_a_picture_gives_its_pixels(api, content, wanted):
    assert np.array_equal(seen(api, echo("uint8", (1, 2, 3, 3)), content), wanted[None])


def test_channels_may_come_first_and_each_have_a_scale(api):
    pixels = np.arange(60).reshape(4, 5, 3)
    got = seen(api, echo("float32", (1, 3, 4, 5)), picture(pixels), mean="[1, 2, 3]", std="2")
    assert np.array_equal(got[0], ((pixels - [1, 2, 3]) / 2).transpose(2, 0, 1))


def test_pixels_are_quantised_and_scores_dequantised(api):
    net = GraphBuilder()
    x = net.input((1, 2, 3, 3), "int8", name="x", quantization=affine(0.5, -100))
    model = packed(net.graph(net.op("RESHAPE", x, net.constant([18], "int32"), shape=(18,), name="y")))
    reply = ok(api.send(api.upload(model), picture(PIXELS), mean=0, std=14, top_k=1))
    assert reply["outputs"]["y"]["data"] == list(range(-100, -64, 2))
    assert reply["top"] == {"y": [{"index": 17, "label": None, "score": 17}]}


def test_several_files_are_a_batch(api):
    assert seen(api, scaler(), npy([[1.0, 2]]), npy([3.0, 4])).tolist() == [[[2, 4]], [[6, 8]]]


def test_each_input_takes_the_file_of_its_name(api):
    net = GraphBuilder()
    model = api.upload(packed(net.graph(net.op("SUB", net.input((1,), name="a"), net.input((1,), name="b"), name="y"))))
    assert ok(api.send(model, npy([1]), field="b", inputs='{"a": [5]}'))["outputs"]["y"]["data"] == [4]
    refused(api.send(model, npy([1])), 422, "input_mismatch", "['a', 'b']", "['file']")


def test_an_npz_has_an_array_for_each_input(api):
    net = GraphBuilder()
    model = api.upload(packed(net.graph(net.op("SUB", net.input((1,), name="a"), net.input((1,), name="b"), name="y"))))
    both, one = zipped({"b.npy": npy([1]), "a.npy": npy([7])}), zipped({"arr_0.npy": npy([2])})
    assert ok(api.send(model, both, both))["outputs"]["y"]["data"] == [[6], [6]]
    assert ok(api.send(model, one, inputs='{"a": [5]}'))["outputs"]["y"]["data"] == [3]
    refused(api.send(model, one), 422, "input_mismatch", "['a', 'b']", "['arr_0']")
    assert seen(api, scaler(), zipped({"arr_0.npy": npy([[1.0, 2]])})).tolist() == [[2, 4]]


def test_windows_overlap_by_hop(api):
    steps = recording(np.arange(6) * 4096, 10)
    assert (8 * seen(api, echo("float32", (4,)), steps, hop=0.2)).tolist() == [[0, 1, 2, 3], [2, 3, 4, 5]]
    assert (8 * seen(api, echo("float32", (-1,)), steps, hop=0.4)).tolist() == [[0, 1, 2, 3], [4, 5, 0, 0]]


def test_a_recording_is_mixed_down_and_cut_into_windows(api):
    stereo = [[0, 16384]] * 4 + [[-16384, -16384]]
    assert seen(api, echo("float32", (4,)), recording(stereo)).tolist() == [[0.25] * 4, [-0.5, 0, 0, 0]]


def test_a_recording_is_resampled(api):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate) / 2

    got = seen(api, echo("float32", (1, -1)), recording(32768 * tone(44100), 44100), sample_rate=16000)
    np.testing.assert_allclose(got[0, 100:-100], tone(16000)[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("content", "fields", "status", "code", "mentioned"),
    [
        (picture(PIXELS), {}, 422, "input_mismatch", "give mean and std"),
        (picture(PIXELS), {"mean": 0}, 422, "input_mismatch", "give both"),
        (picture(PIXELS), {"mean": 0.5, "std": 0.2}, 400, "malformed_request", "pixels run from 0 to 255"),
        (picture(PIXELS), {"topk": 3}, 400, "malformed_request", "'topk'"),
        (picture(PIXELS)[:-30], {}, 422, "unreadable_file", "mon été 1.bin"),
        (npy(np.array([{}]), allow_pickle=True), {}, 422, "unreadable_file", "pickled"),
        (recording([1, 2]), {}, 422, "input_mismatch", "no waveform"),
        (b"", {}, 422, "unreadable_file", "JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_says_why(api, content, fields, status, code, mentioned):
    refused(api.send(api.upload(echo("float32", (1, 2, 3, 3))), content, **fields), status, code, mentioned)


@needs_models
@pytest.mark.parametrize(
    ("model", "label"), [("mobilenet_v1_025_224_f32", "military uniform"), ("ssd_mobilenet_v1_uint8", "person")]
)
def test_a_photo_needs_nothing_but_the_models_own_metadata(api, model, label):
    for content in photo(), picture(Image.open(io.BytesIO(photo())), "JPEG", quality=95):
        top = ok(api.send(api.upload(named(model)), content, top_k=3))["top"]
        assert label in [entry["label"] for entries in top.values() for entry in entries]


def test_a_bundle_registers_each_model_in_it(api):
    inner = zipped({"../../same.tflite": scaler(21), "notes.txt": "text"})
    bundle = b"\0\0" + zipped({"same.tflite": scaler(22), "inner.task": inner})
    models = ok(api.http.post("/models", files={"file": bundle}, data={"name": "kit"}))["models"]
    assert [(model["path"], model["names"]) for model in models] == [
        ("same.tflite", ["kit.same"]),
        ("inner.task/../../same.tflite", ["kit.inner.same"]),
    ]
    assert api.answer("kit.inner.same", {"x": [[1, 1]]}) == [[21, 21]]


def test_a_bundle_with_a_bad_model_registers_none(api):
    bundle = zipped({"good.tflite": scaler(23), "cut.tflite": scaler()[:100]})
    refused(api.http.post("/models?name=bad", content=bundle), 422, "invalid_model", "cut.tflite")
    refused(api.http.get("/models/bad.good"), 404, "unknown_model")


@needs_models
def test_a_mediapipe_task_is_a_bundle(api):
    models = ok(api.http.post("/models", content=named("gesture_recognizer_custom")))["models"]
    assert [model["runnable"] for model in models] == [True] * 3


@pytest.mark.parametrize(
    ("shape", "contents", "fields", "mentioned"),
    [
        ((1, 2, 3, 3), [npy(PIXELS)], {"mean": 0, "std": 255}, "only to images"),
        ((1, 2, 3, 3), [picture(PIXELS), npy(PIXELS)], {"mean": 0, "std": 255}, "only to images"),
        ((2,), [recording([1, 2])], {"mean": 0, "std": 255}, "only to images"),
        ((2,), [npy([1, 2])], {"sample_rate": 8000}, "only to recordings"),
        ((1, 2, 3, 3), [picture(PIXELS)], {"mean": 0, "std": 255, "sample_rate": 8000}, "only to recordings"),
    ],
    ids=range(5),
)
def test_a_setting_that_would_have_no_effect_is_refused(api, shape, contents, fields, mentioned):
    refused(api.send(api.upload(echo("float32", shape)), *contents, **fields), 422, "input_mismatch", mentioned)


def test_a_setting_for_files_is_refused_in_a_form_with_none(api):
    fields = {"model_id": api.upload(scaler()), "inputs": '{"x": [[1, 2]]}', "mean": "0", "std": "2"}
    reply = api.http.post("/infer", files={name: (None, value) for name, value in fields.items()})
    refused(reply, 400, "malformed_request", "the form has none")


def test_a_setting_may_be_for_one_of_several_inputs(api):
    net = GraphBuilder()
    total = net.op("ADD", net.input((1, 2, 3, 3), name="a"), net.input((1,), name="b"), name="y")
    fields = {"model_id": api.upload(packed(net.graph(total))), "mean": 0, "std": 2}
    reply = api.http.post("/infer", data=fields, files={"a": picture(PIXELS), "b": npy([4])})
    assert np.array_equal(ok(reply)["outputs"]["y"]["data"][0], PIXELS / 2 + 4)


def ranked(api, model, x, key="label"):
    top = ok(api.infer(api.upload(model), {"x": x}, top_k=1))["top"]["y"]
    return [[entry[key] for entry in row] if isinstance(row, list) else row[key] for row in top]


def test_each_row_of_a_dynamic_batch_is_ranked_alone(api):
    model, rows = zipped({"meta.txt": "{'names': ['a', 'b', 'c']}"}, scaler(shape=(-1, 3))), [[1, 2, 3], [9, 8, 7]]
    assert ranked(api, model, rows) == [["c"], ["a"]]
    assert ranked(api, model, rows, "index") == [[2], [0]]
    assert ranked(api, model, rows[:1]) == ["c"]
    assert ranked(api, model, [rows, rows[::-1]]) == [["c"], ["a"], ["a"], ["c"]]
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 3], "data": rows}],
        "outputs": [{"name": "y", "parameters": {"classification": 1}}],
    }
    (output,) = ok(api.http.post(f"/v2/models/{api.upload(model)}/infer", json=body))["outputs"]
    assert (output["shape"], output["data"]) == ([2, 1], ["6.000000:2:c", "18.000000:0:a"])


def test_an_axis_that_is_no_batch_is_ranked_whole(api):
    net = GraphBuilder()
    summed = net.op("SUM", net.input((-1, 2), name="x"), net.constant([0], "int32"), shape=(2,), name="y")
    assert ranked(api, packed(net.graph(summed)), [[1, 2], [3, 4]], "index") == [1]
    assert ranked(api, scaler(shape=(-1,)), [1, 3, 2], "index") == [1]


def test_a_detectors_classes_are_its_rows_after_the_box(api):
    model = zipped({"metadata.json": '{"task": "detect", "names": {"0": "a", "1": "b"}}'}, scaler(shape=(1, 6, 2)))
    assert [ranked(api, model, np.eye(12)[index].reshape(1, 6, 2).tolist()) for index in (1, 9, 10)] == [
        [None],
        ["a"],
        ["b"],
    ]


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({}, [[0, 100]] * 2),
        ({"antialias": "true"}, [[39, 94]] * 2),
        ({"half_pixel": "false"}, [[0, 200]] * 2),
        ({"resize": "letterbox"}, [[0, 100], [0, 0]]),
        ({"resize": "crop"}, [[40, 150]] * 2),
    ],
)
def test_a_picture_is_fitted_as_asked(api, fields, wanted):
    content = picture([[0, 0, 0, 80, 200, 100, 100, 0]] * 4)
    got = seen(api, echo("uint8", (1, 2, 2, 1)), content, **fields)[0, ..., 0]
    assert got.tolist() == wanted


def test_a_way_of_fitting_needs_a_picture(api):
    model = api.upload(scaler())
    refused(api.send(model, npy([[1.0, 2]]), resize="crop"), 422, "input_mismatch", "resize", "only to images")
    refused(api.send(model, picture(PIXELS), resize="pad"), 400, "malformed_request", "letterbox")
