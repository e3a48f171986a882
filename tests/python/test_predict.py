import io
import json
from dataclasses import astuple

import numpy as np
import pytest
import torch
from PIL import Image

import litesplit
from tests.files import npy, picture, recording, zipped
from tests.graphs import packed, scaler
from tests.shared_models import named, needs_models, photo
from tests.task_models import (
    AXIS_LABELS,
    CALIBRATION,
    VOCABULARY,
    Byte,
    answering,
    channel_means,
    colours,
    described,
    file,
    loudness,
    passing,
    pixels,
    regex_embedder,
    token_ids,
    two_boxes,
    unit,
)

RED, GREEN, BLUE = (np.full((6, 10, 3), colour, np.uint8) for colour in np.eye(3) * 255)
WIDE = np.zeros((100, 200, 3), np.uint8)
UNIT_RANGE = {"mean": 0, "std": 255}


def load(content):
    return litesplit.load(content, "torch", device="cpu", strict=True)


def only(content, given=WIDE, **settings):
    found = load(content).predict(given, **settings)
    assert found.partitions[0].backend == "torch"
    (result,) = found.results
    assert result.error is None
    return result


def refusal(content, given=WIDE, **settings):
    with pytest.raises(litesplit.Error) as raised:
        load(content).predict(given, **settings)
    return f"{raised.value.code}: {raised.value}"


def boxes(result):
    return [(each.label, round(each.score, 2), *each.box) for each in result.detections]


def opened(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def test_a_picture_comes_in_any_form_and_a_bad_one_stops_no_other(tmp_path):
    (path := tmp_path / "été 1.png").write_bytes(picture(RED))
    good = [path, str(path), picture(GREEN), io.BytesIO(picture(BLUE)), Image.fromarray(GREEN), torch.tensor(BLUE)]
    bad = [tmp_path / "absent.png", tmp_path, b"", picture(RED)[:50], 7, np.zeros((0, 4, 3), np.uint8), npy([1])]
    results = load(colours()).predict(iter([*bad, *good]), top_k=1).results
    assert [each.code for each in results[:7]] == ["unreadable_file"] * 4 + ["input_mismatch"] * 3
    assert [each.classes[0].label for each in results[7:]] == ["red", "red", "green", "blue", "green", "blue"]
    assert [each.input for each in results[6:10]] == ["6", str(path), str(path), "9"]


def test_a_model_tells_its_task_and_metadata():
    info = load(colours()).info
    assert (info.task, info.takes) == ("classification", "image")
    assert astuple(info.metadata) == ("Colours", None, None, "Zoë", "MIT", [0], [255], None, ("red", "green", "blue"))


def test_an_untold_task_is_asked_for_and_labels_tell_it():
    model = packed(channel_means("ABS"))
    assert "set task to classification or embedding" in refusal(model, **UNIT_RANGE)
    assert refusal(model, task="detection", **UNIT_RANGE).startswith("unknown_task")
    assert only(model, GREEN, task="embedding", **UNIT_RANGE).embedding == [0, 1, 0]
    assert only(model, GREEN, labels=list("rgb"), **UNIT_RANGE).classes[0] == litesplit.Category(1, "g", 1)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, "invalid_settings: Input 'image' is float32"),
        ({"mean": 0}, "invalid_settings: Only one of mean and std"),
        ({"mean": [0, 0], "std": 1}, "invalid_settings: Input 'image' has 3 channel"),
        ({"mean": 0.5, "std": 0.5}, "pixels run from 0 to 255"),
        ({"top_k": 0}, "malformed_request: The setting top_k is 0"),
        ({"labels": b"r\n\ng\nb\n", **UNIT_RANGE}, "remove line 2"),
        ({"labels": "absent.txt"}, "unreadable_file"),
    ],
)
def test_settings_that_cannot_be_right_are_refused(settings, wanted):
    assert wanted in refusal(packed(channel_means()), **settings)


def test_labels_are_read_as_windows_saves_them(tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeff2 bleu\r\n0 rouge\r\n1 vert clair\r\n\r\n".encode())
    assert only(colours(), GREEN, labels=tmp_path / "labels.txt").classes[0].label == "vert clair"


def test_scores_are_calibrated_and_held_to_the_threshold():
    units = [unit(2, {0: Byte(1), 1: 0.125}), unit(3, {0: 0.2})]
    output = {4: units, 6: [file("labels.txt", AXIS_LABELS), file("fit.txt", CALIBRATION)]}
    files = {"labels.txt": "a\nb\nc\nd", "fit.txt": "0.9,1,0\n\n1,2,0,0.1\n1,1,0,0.6"}
    model = described(answering([[0.5] * 4]), [pixels()], [output], files)
    # With the logarithm as its transformation, the sigmoid of x is x**slope / (1 + x**slope).
    scores = {each.label: each.score for each in only(model, threshold=0).classes}
    assert scores == pytest.approx({"a": 0.3, "c": 0.2, "b": 0.125, "d": 0.125})
    assert {"b", "d"}.isdisjoint(each.label for each in only(model).classes)


def test_each_head_has_its_own_labels():
    heads = [{0: name, 6: [file(name, AXIS_LABELS)]} for name in ("kind", "size")]
    model = described(answering([[0.25, 0.5]], [[0.75, 0]]), [pixels()], heads, {"kind": "a\nb", "size": "s\nm"})
    assert [astuple(each) for each in only(model, top_k=1).classes] == [(0, "s", 0.75, "size"), (1, "b", 0.5, "kind")]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)], ids=["TensorFlow 1", "TensorFlow 2"])
def test_detections_are_read_in_either_order(order):
    assert boxes(only(two_boxes(order))) == [("dog", 0.9, 50, 25, 100, 50), ("cat", 0.6, 0, 0, 100, 25)]


@pytest.mark.parametrize(("resize", "box"), [("letterbox", (50, 0, 100, 100)), ("crop", (75, 25, 50, 50))])
def test_a_box_is_mapped_back_to_the_picture(resize, box):
    assert boxes(only(two_boxes(), resize=resize, threshold=0.7)) == [("dog", 0.9, *box)]


def test_a_box_lies_on_the_picture_after_its_exif_turn():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert boxes(only(two_boxes(), picture(WIDE, "JPEG", exif=exif), top_k=1)) == [("dog", 0.9, 25, 50, 50, 100)]


def test_anchors_in_the_metadata_are_decoded_and_overlaps_dropped():
    anchors = [{0: x, 1: 0.5, 2: 0.25, 3: 0.5} for x in (0.25, 0.26, 0.75)]
    decoding = {0: 2, 1: 3, 2: 4, 6: 2.0, 7: 4.0, 8: 1.0, 9: 1.0, 10: Byte(1), 11: Byte(1)}
    graph = answering([[[0, 0, 0, 0], [0, 0, 0, 0], [1, -1, 0, np.log(2)]]], [[[-9, 2], [-9, 1], [0, -9]]])
    custom = [("DETECTOR_METADATA", {1: {0: {0: anchors}}, 2: decoding})]
    model = described(graph, [pixels()], [{}, {6: [file("l", AXIS_LABELS)]}], {"l": "cat\ndog"}, custom=custom)
    assert boxes(only(model)) == [("dog", 0.88, 25, 25, 50, 50), ("cat", 0.5, 75, 37, 100, 50)]
    assert len(only(model, iou=1).detections) == 3


@pytest.mark.parametrize("unit_length", [1, 32], ids=["fractions", "pixels"])
def test_an_ultralytics_export_is_letterboxed_and_suppressed_within_each_class(unit_length):
    rows = np.zeros((21, 6))
    rows[:4] = [[0.5, 0.5, 0.5, 0.25, *scores] for scores in ([0.9, 0], [0.8, 0], [0, 0.7], [0, 0.2])]
    rows[:, :4] *= unit_length
    names = {"metadata.json": json.dumps({"task": "detect", "names": {"0": "cat", "1": "dog"}})}
    model = zipped(names, packed(answering(rows.T[None], shape=(1, 32, 32, 3))))
    assert boxes(only(model)) == [("cat", 0.9, 50, 25, 100, 50), ("dog", 0.7, 50, 25, 100, 50)]


def test_a_mask_holds_the_best_class_of_each_pixel():
    model = described(passing((1, 4, 4, 3)), [pixels()], [{6: [file("l", AXIS_LABELS)]}], {"l": "r\ng\nb"})
    result = only(model, np.vstack([GREEN[:1, :4], BLUE[:3, :4]]))
    assert opened(result.mask).tolist() == [[1] * 4, *[[2] * 4] * 3]
    assert [astuple(each) for each in result.classes] == [(2, "b", 0.75), (1, "g", 0.25)]


def test_a_mask_from_one_confidence_counts_no_padding():
    model, grey = packed(passing((1, 4, 4, 1), op="LOGISTIC")), np.array([[0, 255, 255, 255]] * 2, np.uint8)
    result = only(model, grey, mean=128, std=1, resize="letterbox")
    assert opened(result.mask).tolist() == [[0] * 4, [0, 1, 1, 1], [0, 1, 1, 1], [0] * 4]
    assert (result.classes[0].label, result.classes[0].share, result.extent) == ("foreground", 0.75, (0, -1, 4, 4))


def test_keypoints_are_named_and_lie_on_the_picture():
    points = np.tile([0.5, 0.25, 0.125], (1, 1, 17, 1))
    points[0, 0, 16] = 0.625, 0.75, 0.5
    (point,) = only(packed(answering(points)), threshold=0.25).keypoints
    assert point == litesplit.Keypoint("right_ankle", 150, 75, 0.5)


def test_a_picture_comes_out_with_a_further_input_applied():
    model, given = packed(passing((1, 6, 10, 3), "shift")), RED // 2
    assert "also takes the input 'shift'" in refusal(model, given, **UNIT_RANGE)
    result = only(model, given, other_inputs={"shift": [10 / 255]}, **UNIT_RANGE)
    assert np.array_equal(opened(result.image), given + 10)


@pytest.mark.parametrize("std", [255.0, 1 / 255], ids=["from pixels", "to pixels"])
def test_an_outputs_scaling_is_read_in_either_direction(std):
    model = described(passing((1, 6, 10, 3)), [pixels()], [pixels(0.0, std)])
    assert np.array_equal(opened(only(model, RED // 2).image), RED // 2)


def test_a_text_goes_through_the_regex_tokenizer():
    results = load(regex_embedder()).predict(["it's good, Good!", "", "good " * 20, picture(RED)]).results
    assert [each.embedding for each in results] == [[1, 4, 3, 2, 0, 0, 0, 0], [1] + [0] * 7, [1] + [3] * 7, None]
    assert "take no picture: send a text" in results[3].error


def test_a_text_goes_through_berts_tokenizer():
    names, words = ("mask", "ids", "segment_ids"), {"v": "[PAD]\n[UNK]\n[CLS]\n[SEP]\ncharm\n##ing\n!\n中\n"}
    tokenizer = unit(4, {0: [file("v", VOCABULARY)]})
    model = described(token_ids(*"abc"), [{0: name} for name in names], [{}], words, [tokenizer])
    short, long = (each.embedding for each in load(model).predict(text=["Charming!中x", "!" * 9]).results)
    assert short == [*[1] * 7, 0, 2, 4, 5, 6, 7, 1, 3, 0, *[0] * 8]
    assert long[8:16] == [2, 6, 6, 6, 6, 6, 6, 3]


def test_a_recording_gives_a_result_for_each_window():
    samples = np.repeat([0.5, -0.5], 8000)
    for given in recording(samples * 32767, 16000), samples[::2]:
        results = load(loudness(8000)).predict(given, hop=0.25, top_k=1).results
        assert [(each.start, each.end) for each in results] == [(0, 0.5), (0.25, 0.75), (0.5, 1)]
        assert [results[i].classes[0].label for i in (0, 2)] == ["up", "down"]
    assert "set sample_rate" in refusal(loudness(), recording(samples))


def test_an_array_is_the_input_itself():
    assert only(scaler(), np.array([1.0, 2]), task="embedding").embedding == [2, 4]


@pytest.mark.parametrize(("half_pixel", "wanted"), [(None, [20, 100]), (False, [0, 80])])
def test_a_picture_is_sampled_at_the_centres_or_the_corners(half_pixel, wanted):
    ramp, model = np.array([[0, 40, 80, 120]] * 4, np.uint8), packed(passing((1, 2, 2, 1)))
    assert opened(only(model, ramp, task="image", half_pixel=half_pixel, **UNIT_RANGE).image).tolist() == [wanted] * 2


@needs_models
def test_a_detector_gives_mediapipes_boxes():
    """The figures are those of MediaPipe 1.5's ObjectDetector."""
    found = only(named("ssd_mobilenet_v1_uint8"), photo(), top_k=3, half_pixel=False).detections
    assert [each.label for each in found] == ["person", "tie", "person"]
    assert [each.score for each in found] == pytest.approx([0.711, 0.668, 0.551], abs=0.02)
    wanted = [[0, 22, 508, 570], [225, 428, 64, 111], [9, 2, 118, 406]]
    assert np.abs(np.array([each.box for each in found]) - wanted).max() <= 10


@needs_models
def test_a_classifier_gives_mediapipes_scores():
    """The figures are those of MediaPipe 1.5's ImageClassifier."""
    found = only(named("mobilenet_v1_025_224_f32"), photo(), top_k=3, half_pixel=False).classes
    wanted = {"military uniform": 0.209, "suit": 0.203, "bow tie": 0.144}
    assert {each.label: each.score for each in found} == pytest.approx(wanted, abs=0.01)


@needs_models
def test_a_style_transfer_gives_a_picture():
    style = {"mobilenet_conv/Conv/BiasAdd": np.zeros((1, 1, 1, 100))}
    (result,) = litesplit.load(named("style_transfer_int8"), "cpu").predict(photo(), other_inputs=style).results
    # With no style at all, LiteRT gives 0.5 everywhere.
    assert opened(result.image).shape == (384, 384, 3) and set(np.unique(opened(result.image))) <= {127, 128}
