"""A task, a layout or a scale comes from the file or the user. Where neither tells, the error names the setting."""

import json
from dataclasses import replace

import numpy as np
import pytest

import litesplit
from litesplit import Keypoint
from litesplit.engine.tflite.builder import GraphBuilder, affine
from tests.files import WIDE_GAMUT, npy, picture, recording, zipped
from tests.graphs import packed
from tests.python.test_predict import GREEN, UNIT_RANGE, WIDE, boxes, load, only, opened, refusal
from tests.shared_models import named, needs_models, photo
from tests.task_models import (
    AXIS_LABELS,
    WORDS,
    answering,
    channel_means,
    colours,
    constants,
    described,
    file,
    loudness,
    passing,
    pixels,
    regex_embedder,
    ssd,
    two_boxes,
    word_lookups,
)

SQUARE = np.zeros((128, 128, 3), np.uint8)
SOUND = recording([9000] * 8000)
LOGITS = [[2, 0, -1]]


def error(content, given=WIDE, **settings):
    (result,) = load(content).predict(given, **settings).results
    return result.error


def scores(result):
    return [each.score for each in result.classes]


def ending_in(*ops, values=LOGITS):
    net = GraphBuilder()
    (y,) = constants(net, (1, 8, 8, 3), [values])
    for op in ops:
        y = op(net, y) if callable(op) else net.op(op, y, **{"beta": 1.0} if op == "SOFTMAX" else {})
    return described(net.graph(y), [pixels()], [{6: [file("l", AXIS_LABELS)]}], {"l": "a\nb\nc"})


def test_a_threshold_on_logits_needs_their_activation():
    assert scores(only(ending_in())) == [2, 0, -1]
    assert "set scores to sigmoid or softmax" in refusal(ending_in(), threshold=0.25)
    assert scores(only(ending_in(), threshold=0.25, scores="raw")) == [2]
    assert scores(only(ending_in(), threshold=0.25, scores="sigmoid")) == pytest.approx([0.881, 0.5, 0.269], abs=1e-3)
    assert scores(only(ending_in(), threshold=0.1, scores="softmax")) == pytest.approx([0.844, 0.114], abs=1e-3)


def spelt_softmax(net, y):
    powers = net.op("EXP", y)
    return net.op("DIV", powers, net.op("SUM", powers, net.constant([1], "int32"), shape=(1, 1), keep_dims=True))


def mean_of_frames(net, y):
    return net.op("MEAN", y, net.constant([0], "int32"), keep_dims=True)


@pytest.mark.parametrize(
    "ops", [["SOFTMAX"], ["LOG_SOFTMAX"], ["LOG_SOFTMAX", "EXP"], [spelt_softmax], ["SOFTMAX", mean_of_frames]]
)
@pytest.mark.parametrize("given", [None, "softmax"])
def test_probabilities_take_a_threshold_and_no_second_activation(ops, given):
    assert scores(only(ending_in(*ops), threshold=0.1, scores=given)) == pytest.approx([0.844, 0.114], abs=1e-3)


def test_codes_that_span_0_to_1_take_a_threshold():
    def quantised(scale):
        return ending_in(lambda net, y: net.op("QUANTIZE", y, dtype="uint8", quantization=affine(scale)))

    assert scores(only(quantised(1 / 256), threshold=0.5)) == [255 / 256]
    assert "set scores" in refusal(quantised(1 / 16), threshold=0.5)


def test_probabilities_that_are_scaled_are_none():
    percent = ending_in("SOFTMAX", lambda net, y: net.op("MUL", y, net.constant(100)))
    assert "set scores" in refusal(percent, threshold=0.5)


def test_a_missing_rate_is_asked_for_and_none_is_suggested():
    message = refusal(loudness(), SOUND)
    assert "set sample_rate" in message and not any(map(str.isdigit, message))


def exported(rows, size=64, names=("cup", "key"), graph=None, **fields):
    metadata = {"task": "detect", "names": dict(enumerate(names))} | fields
    return zipped({"metadata.json": json.dumps(metadata)}, packed(graph or answering([rows], shape=(1, size, size, 3))))


def filled(count, *rows):
    return np.pad(np.array(rows, float), ((0, count - len(rows)), (0, 0)))


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (ending_in(values=[[1, np.nan, 0]]), None),
        (packed(answering([[1, np.nan]])), "embedding"),
        (packed(answering([[1, np.inf]])), "embedding"),
        (packed(answering(np.full((1, 8, 8, 2), np.nan))), "segmentation"),
        (packed(answering(np.full((1, 8, 8, 3), np.nan))), "image"),
        (packed(answering(np.full((1, 1, 17, 3), np.nan))), None),
        (exported(filled(84, [0.5, 0.5, 0.1, 0.1, 0, np.nan]).T), None),
        (exported(filled(84, [np.nan, 0.5, 0.1, 0.1, 0, 0.9]).T), None),
    ],
    ids=range(8),
)
def test_nan_is_an_error_and_not_an_empty_result(model, task):
    assert "NaN" in error(model, task=task, **UNIT_RANGE)


DETR = [0.5, 0.5, 0.25, 0.5]


@pytest.mark.parametrize(
    "model",
    [
        exported(filled(30, [*DETR, 0.9, 1], [*DETR, 0.8, 1]), head="RTDETRDecoder", end2end=False),
        exported(filled(30, [*DETR, 0, 0.9, 0], [*DETR, 0, 0.8, 0]), names=["", "key", ""], description="rt-detr-l"),
    ],
    ids=["picked", "older"],
)
def test_rt_detr_gives_centres_on_a_stretched_picture_and_needs_no_suppression(model):
    assert boxes(only(model)) == [("key", 0.9, 75, 25, 50, 50), ("key", 0.8, 75, 25, 50, 50)]


@pytest.mark.parametrize("names", [["cup"], ["cup", "key"]])
@pytest.mark.parametrize(
    "stated", [{"end2end": True}, {"end2end": False, "args": {"nms": True}}, {"head": "v10Detect"}]
)
@pytest.mark.parametrize("unit", [1, 96])
def test_a_head_that_has_picked_its_boxes_is_believed_though_it_has_one_for_each_cell(names, stated, unit):
    rows = filled(189, [*np.array([0.25, 0.5, 0.5, 0.75]) * unit, 0.9, 0])
    assert boxes(only(exported(rows, 96, names, **stated), SQUARE)) == [("cup", 0.9, 32, 64, 32, 32)]


def test_an_older_export_that_fits_two_layouts_is_refused():
    assert refusal(exported(filled(189, [0.25, 0.5, 0.5, 0.75, 0.9, 0]), 96)).startswith("unknown_task")


def test_an_export_of_another_task_is_not_read_by_its_shape():
    depth = exported(None, graph=passing((1, 8, 8, 1), op="LOGISTIC"), task="depth")
    assert "set task" in refusal(depth, **UNIT_RANGE)


def test_keypoints_have_the_names_of_their_class():
    rows = filled(84, [0.5, 0.5, 0.5, 0.5, 0, 0.9, 0.25, 0.5, 0.75, 1]).T
    model = exported(rows, task="pose", kpt_shape=[2, 2], kpt_names={0: ["rim", "base"], 1: ["bow", "tip"]})
    (found,) = only(model, SQUARE).detections
    assert found.keypoints == [Keypoint("bow", 32, 64, None), Keypoint("tip", 96, 128, None)]


def bare_yolo(extra, then=lambda net, y: y):
    """One class, whose score is a sigmoid, and so many further rows."""
    net = GraphBuilder()
    rows = filled(84, [0.5, 0.5, 0.25, 0.5, 11, *np.resize([0.25, 0.5, 0.875], extra)]).T[None]
    box, logit, rest = constants(net, (1, 64, 64, 3), [rows[:, :4], rows[:, 4:5] - 9, rows[:, 5:] if extra else 0])
    y = net.op("CONCATENATION", box, net.op("LOGISTIC", logit), axis=1, shape=(1, 5, 84))
    y = net.op("CONCATENATION", y, rest, axis=1, shape=rows.shape) if extra else y
    return packed(net.graph(then(net, y)))


def sliced_and_joined(net, y):
    start, stop, steps = (net.constant(each, "int32") for each in ([0, 0, 0], [1, 4, 84], [1, 1, 1]))
    box = net.op("STRIDED_SLICE", y, start, stop, steps, shape=(1, 4, 84), begin_mask=7)
    rest = net.op("SLICE", y, net.constant([0, 4, 0], "int32"), net.constant([1, 52, 84], "int32"), shape=(1, 52, 84))
    return net.op("CONCATENATION", net.op("MUL", box, net.constant(64)), rest, axis=1, shape=(1, 56, 84))


def scaled_by_row(net, y):
    return net.op("MUL", y, net.constant(np.reshape([64] * 4 + [1] * 52, (1, 56, 1))))


@pytest.mark.parametrize("then", [lambda net, y: y, sliced_and_joined, scaled_by_row])
def test_the_graph_shows_which_rows_of_a_yolo_with_no_metadata_are_scores(then):
    (found,) = only(bare_yolo(51, then), SQUARE).detections
    assert (found.index, round(found.score, 2), found.box) == (0, 0.88, (48, 32, 32, 64))
    assert found.keypoints == [Keypoint(None, 32, 64, 0.875)] * 17


def test_rows_of_a_yolo_that_the_graph_does_not_explain_are_not_guessed():
    assert only(bare_yolo(0), SQUARE).detections[0].keypoints is None
    assert "as its angle" in refusal(bare_yolo(1))
    assert "may be keypoints" in refusal(bare_yolo(12), labels=["hand"])
    assert boxes(only(bare_yolo(12), SQUARE, task="detection")) == [(None, 0.88, 48, 32, 32, 64)]
    unexplained = packed(answering([filled(84, [0.5, 0.5, 0.5, 0.5, 0.9, 40]).T], shape=(1, 64, 64, 3)))
    assert "does not show which are scores" in refusal(unexplained)
    assert "no probabilities" in error(unexplained, task="detection")


@pytest.mark.parametrize("each", [2, 3])
def test_an_ssd_with_several_classes_for_a_box_keeps_every_object(each):
    model = packed(ssd([[0, 0.6, 0.55], [0, 0.1, 0.9]], max_classes_per_detection=each))
    found = only(model, **UNIT_RANGE).detections
    assert [(x.index, round(x.score, 2), x.box[0]) for x in found] == [(1, 0.9, 50), (0, 0.6, 0), (1, 0.55, 0)]


def test_a_detector_has_a_default_threshold():
    model = load(packed(ssd([[0, 0.4, 0], [0, 0, 0.9]])))
    found = model.predict(WIDE, **UNIT_RANGE)
    assert (found.settings.threshold, found.sources["threshold"], len(found.results[0].detections)) == (
        0.5,
        "default",
        1,
    )
    assert len(model.predict(WIDE, threshold=0.2, **UNIT_RANGE).results[0].detections) == 2


def test_a_threshold_that_the_operator_states_takes_the_defaults_place():
    assert len(only(packed(ssd([[0, 0.4, 0], [0, 0, 0.9]], threshold=0.3)), **UNIT_RANGE).detections) == 2


def test_an_ssd_whose_scores_are_logits_asks_for_their_activation():
    model = packed(ssd([[0, 0, 0], [0, 0, 2]]))
    assert "set scores to sigmoid" in error(model, **UNIT_RANGE)
    assert boxes(only(model, scores="sigmoid", **UNIT_RANGE)) == [(None, 0.88, 50, 25, 100, 50)]


def convolved(channels, *then):
    """Each channel is the picture's green less a half, times 8, and all but the last are negated."""
    net = GraphBuilder()
    signs = np.array([-1] * (channels - 1) + [1])
    weights, bias = net.constant(np.outer(signs, [0, 8, 0]).reshape(-1, 1, 1, 3)), net.constant(-4 * signs)
    y = net.op("CONV_2D", net.input((1, 4, 4, 3)), weights, bias, shape=(1, 4, 4, channels), stride_w=1, stride_h=1)
    for step in then:
        if isinstance(step, tuple):
            y = net.op("RESHAPE", y, net.constant(step, "int32"), shape=step)
        else:
            y = net.op(step, y, **{"beta": 1.0} if step == "SOFTMAX" else {})
    return packed(net.graph(y))


HALF_GREEN = np.uint8([[[0, 255, 0]] * 2 + [[0, 0, 0]] * 2] * 4)


@pytest.mark.parametrize(
    "model",
    [
        convolved(1, "LOGISTIC", (1, 16)),
        convolved(1, (1, 16, 1), "LOGISTIC"),
        convolved(1, "LOGISTIC", (4, 4)),
        convolved(2, (1, 16, 2), "SOFTMAX"),
    ],
    ids=range(4),
)
def test_a_flattened_mask_is_a_mask(model):
    assert opened(only(model, HALF_GREEN, **UNIT_RANGE).mask).tolist() == [[1, 1, 0, 0]] * 4


def test_a_choice_among_a_maps_cells_is_a_class():
    assert load(convolved(1, (1, 16), "SOFTMAX")).info.task == "classification"


def test_a_score_for_each_pixel_that_no_map_explains_needs_its_task():
    net = GraphBuilder()
    model = packed(net.graph(net.op("LOGISTIC", *constants(net, (1, 4, 4, 3), [[[9, -9] * 8]]))))
    assert "set task to segmentation" in refusal(model, **UNIT_RANGE)
    assert opened(only(model, task="segmentation", **UNIT_RANGE).mask).tolist() == [[1, 0, 1, 0]] * 4


def test_a_mask_from_logits_needs_their_activation():
    assert "set scores" in refusal(convolved(1), task="segmentation", **UNIT_RANGE)
    assert "stands alone" in refusal(convolved(1), task="segmentation", scores="softmax", **UNIT_RANGE)
    found = only(convolved(1), HALF_GREEN // 255 * 140, task="segmentation", scores="sigmoid", **UNIT_RANGE)
    assert opened(found.mask).tolist() == [[1, 1, 0, 0]] * 4


def test_three_channels_from_a_bare_convolution_may_be_classes_or_colours():
    assert "set task to segmentation or image" in refusal(convolved(3), **UNIT_RANGE)
    assert load(convolved(3, "TANH")).info.task == "image"


def test_a_picture_that_comes_out_far_from_the_inputs_range_is_not_shown_as_white():
    assert "unlike the input's pixels" in error(packed(answering(np.full((1, 8, 8, 3), 90))), **UNIT_RANGE)
    assert opened(only(packed(answering(np.full((1, 8, 8, 3), 90))), mean=0, std=1).image).max() == 90


def test_a_softmax_over_letters_is_no_mask():
    net = GraphBuilder()
    (letters,) = constants(net, (1, 16, 8, 1), [np.zeros((1, 8, 4))])
    assert load(packed(net.graph(net.op("SOFTMAX", letters, beta=1.0)))).info.task is None


@pytest.mark.parametrize("labelled", [0, 1, None])
def test_landmarks_beside_flags_are_no_classes_and_no_embedding(labelled):
    net = GraphBuilder()
    points, flag = constants(net, (1, 8, 8, 3), [np.full((1, 63), 162), [[3]]])
    roles = [{6: [file("l", AXIS_LABELS)]} if position == labelled else {} for position in range(2)]
    model = described(net.graph(points, net.op("LOGISTIC", flag)), [pixels()], roles, {"l": "hand", "other": ""})
    assert refusal(model).startswith("unknown_task")


def test_points_in_pixels_are_not_read_as_movenets():
    assert "no fractions" in error(packed(answering(np.full((1, 1, 17, 3), 90))), **UNIT_RANGE)


def test_the_scores_of_keypoints_take_no_softmax():
    assert "stands alone" in refusal(packed(answering(np.zeros((1, 1, 17, 3)))), scores="softmax")


def test_three_values_from_one_layer_are_not_taken_for_a_point_and_its_score():
    net = GraphBuilder()
    (points,) = constants(net, (1, 8, 8, 3), [np.zeros((1, 17, 3))])
    assert "set task to keypoints" in refusal(packed(net.graph(net.op("LOGISTIC", points))), **UNIT_RANGE)


def of_features(length, *grid, **quantised):
    net = GraphBuilder()
    x = net.input((1, length), "int8" if quantised else "float32", **quantised)
    x = net.op("DEQUANTIZE", x, dtype="float32") if quantised else x
    if grid:
        x = net.op("RESHAPE", x, net.constant((1, *grid), "int32"), shape=(1, *grid))
    width = grid[-1] if grid else length
    if len(grid) == 3:
        weights, bias = net.constant(np.ones((width, 1, 1, width))), net.constant(np.zeros(width))
        x = net.op("CONV_2D", x, weights, bias, stride_w=1, stride_h=1)
    y = net.op("FULLY_CONNECTED", x, net.constant(np.zeros((2, width))), shape=(length // width, 2))
    y = net.op("MEAN", y, net.constant([0], "int32"), shape=(1, 2), keep_dims=True)
    return packed(net.graph(net.op("SOFTMAX", y, beta=1.0)))


@pytest.mark.parametrize(
    ("model", "length"),
    [
        (of_features(3960, 99, 40, 1), 3960),
        (of_features(3960, 1, 99, 40), 3960),
        (of_features(128), 128),
        (of_features(4000, quantization=affine(0.1, -128)), 4000),
    ],
    ids=["a grid", "frames of features", "a short vector", "no negative values"],
)
def test_a_model_of_features_is_fed_no_samples(model, length):
    assert load(model).info.takes == "array"
    assert "spectrogram" in error(model, SOUND, sample_rate=16000)
    assert len(only(model, npy(np.zeros((1, length), np.int8))).classes) == 2


@pytest.mark.parametrize("frames", [(), (50, 160), (1, 8000, 1)], ids=["whole", "in frames", "sliding"])
def test_a_long_vector_may_be_a_waveform(frames):
    assert scores(only(of_features(8000, *frames), SOUND, sample_rate=16000)) == [0.5, 0.5]


def test_an_int8_input_whose_range_is_not_that_of_pixels_needs_a_scaling():
    net = GraphBuilder()
    x = net.op("DEQUANTIZE", net.input((1, 49, 10, 1), "int8", quantization=affine(0.58, 83)), dtype="float32")
    model = packed(net.graph(net.op("MEAN", x, net.constant([1, 3], "int32"), shape=(1, 10))))
    assert "no usual range of pixels" in refusal(model)
    assert only(model, mean=58, std=1).embedding == pytest.approx([-58] * 10)


def with_stored_shape(graph, shape, signature=None):
    tensors = list(graph.tensors)
    tensors[graph.outputs[0]] = replace(
        tensors[graph.outputs[0]], shape=shape, shape_signature=signature, has_rank=False
    )
    return litesplit.load(packed(replace(graph, tensors=tuple(tensors))), "cpu")


@pytest.mark.parametrize("stored", [[()], [(1, 1), (-1, -1)], [(1, 1)]], ids=["none", "open", "stale"])
def test_an_output_whose_shape_is_not_stored_is_read_by_the_task_that_is_given(stored):
    model = with_stored_shape(channel_means(), *stored)
    (result,) = model.predict(GREEN, task="classification", threshold=0.3, **UNIT_RANGE).results
    assert [each.index for each in result.classes] == [1]
    assert len(model.predict(GREEN, task="embedding", **UNIT_RANGE).results[0].embedding) == 3


def test_an_output_whose_shape_is_not_stored_is_checked_once_it_is_known():
    model = with_stored_shape(passing((1, 4, 4, 3)), ())
    with pytest.raises(litesplit.Error, match=r"set task.*does not store their shapes"):
        model.predict(GREEN, **UNIT_RANGE)

    def result(**settings):
        return model.predict(GREEN, **settings, **UNIT_RANGE).results[0]

    assert result(task="segmentation", labels=list("rgb")).classes[0].label == "g"
    assert "has 3 classes" in result(task="segmentation", labels=list("rg")).error
    assert result(task="classification").code == "unknown_task"


def blazeface(shows_its_maps):
    """Two anchors in each of 4 by 4 cells, and then four in each of 2 by 2. Two overlap in the second small cell."""
    rows, logits = np.zeros((48, 6)), np.full((48, 1), -9.0)
    rows[[2, 3, 44]] = [0, 0, 8, 8, 2, -2], [1, 0, 8, 8, 3, -2], [-4, 0, 16, 8, 0, 0]
    logits[[2, 3, 44], 0] = np.log([9, 1.5, 3])
    net = GraphBuilder()
    if not shows_its_maps:
        return packed(answering([logits], [rows], shape=(1, 32, 32, 3)))
    *maps, scored = constants(
        net, (1, 32, 32, 3), [rows[:32].reshape(1, 4, 4, 12), rows[32:].reshape(1, 2, 2, 24), [logits]]
    )
    shapes = (1, 32, 6), (1, 16, 6)
    flat = [net.op("RESHAPE", x, net.constant(to, "int32"), shape=to) for x, to in zip(maps, shapes, strict=True)]
    return packed(net.graph(net.op("CONCATENATION", *flat, axis=1, shape=(1, 48, 6)), scored))


@pytest.mark.parametrize(("shows", "settings"), [(True, {"task": "detection"}), (False, {"anchors": [8, 16, 16]})])
def test_a_blazeface_is_decoded_once_the_user_says_that_it_is_one(shows, settings):
    assert "set task to detection" in refusal(blazeface(shows), labels=["face"], **UNIT_RANGE)
    found = load(blazeface(shows)).predict(SQUARE, **settings, **UNIT_RANGE)
    assert found.settings.anchors == (8, 16, 16)
    # The first is the mean of two by their scores, 0.9 and 0.6.
    assert boxes(found.results[0]) == [(None, 0.9, 33, 0, 32, 32), (None, 0.75, 48, 80, 64, 32)]
    assert found.results[0].detections[0].keypoints[0] == Keypoint(None, 57.6, 8, None)


def test_anchors_that_are_unknown_or_do_not_fit_are_asked_for():
    assert "set anchors" in refusal(blazeface(False), task="detection", **UNIT_RANGE)
    assert "20 cells, but the model has 48" in refusal(blazeface(True), anchors=[8, 16], **UNIT_RANGE)


def embeddings(model, text, **settings):
    return [each.embedding for each in load(model).predict(text=text, task="embedding", **settings).results]


def test_a_vocabulary_in_a_file_of_its_own_is_asked_for_and_used(tmp_path):
    model = word_lookups("ids")
    assert load(model).info.takes == "text"
    assert "as vocabulary" in refusal(model, "good", task="embedding")
    (tmp_path / "words.txt").write_bytes(WORDS)
    assert embeddings(model, "It's GOOD, café?", vocabulary=tmp_path / "words.txt") == [[1, 4, 3, 2, 0, 0]]
    assert embeddings(model, "Good good", vocabulary=["<PAD>", "<UNKNOWN>", "Good"]) == [[2, 1, 0, 0, 0, 0]]
    (tmp_path / "ids.npy").write_bytes(npy([[1, 2, 3, 4, 5, 6]]))
    assert only(model, str(tmp_path / "ids.npy"), task="embedding").embedding == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("names", [("a_mask", "b_segments", "ids"), ("ids", "mask"), ("ids",)], ids=len)
def test_berts_vocabulary_fills_the_inputs_that_the_model_has(names):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cafe", "##s"]
    wanted = {"ids": [2, 4, 5, 3, 0, 0], "mask": [1, 1, 1, 1, 0, 0], "segments": [0] * 6}
    rows = [value for name in names for value in wanted[name.rpartition("_")[2]]]
    assert embeddings(word_lookups(*names), "CAFÉS", vocabulary=words) == [rows]


@pytest.mark.parametrize(
    ("words", "wanted"), [(["a", "b"], "neither <PAD>"), (["<PAD>", "<UNKNOWN>", *"abcdefghij"], "the model knows 10")]
)
def test_a_vocabulary_that_cannot_be_the_models_is_refused(words, wanted):
    assert wanted in refusal(word_lookups("ids"), "a", task="embedding", vocabulary=words)


def test_a_text_that_is_cut_says_so():
    results = load(regex_embedder()).predict(["good " * 7, "good " * 8]).results
    assert [each.truncated for each in results] == [None, True]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    results = load(word_lookups("ids")).predict(["a " * 4, "a " * 5], task="embedding", vocabulary=words).results
    assert [each.truncated for each in results] == [None, True]


def test_each_line_has_a_result_under_its_number():
    results = load(regex_embedder()).predict("good\r\n\r\nit's\x0cgood\rx\n".encode("utf-16"), lines=True).results
    found = [(each.line, each.text, each.embedding[1]) for each in results]
    assert found == [(1, "good", 3), (2, "", 0), (3, "it's\x0cgood", 4), (4, "x", 2)]


def test_only_the_settings_that_were_applied_are_listed():
    array = npy(np.zeros((1, 4, 4, 3), np.float32))
    found = load(colours()).predict([array, b"damaged"], resize="crop")
    assert (found.settings.given(), found.unused) == ({"top_k": 5}, ["resize"])
    assert found.sources.keys() == {"task", "top_k", "labels"}
    assert load(colours()).predict([array, GREEN]).settings.mean == (0,)


def test_a_profile_is_applied_to_the_picture_and_not_to_its_padding():
    model, grey = packed(passing((1, 4, 4, 3))), np.full((8, 16, 3), 100)
    found = only(model, picture(grey, icc_profile=WIDE_GAMUT), resize="letterbox", **UNIT_RANGE)
    # ProPhoto's 100 is 0.185 of white, which in sRGB is 119.
    assert opened(found.image)[:, 0, 1].tolist() == [0, 119, 119, 0]


def test_boxes_lie_on_a_very_large_jpeg_as_it_was_sent(monkeypatch):
    monkeypatch.setattr("litesplit.engine.media.image._LARGE_PIXELS", 500)
    assert boxes(only(two_boxes(), picture(WIDE, "JPEG"), resize="crop", top_k=1)) == [("dog", 0.9, 75, 25, 50, 50)]
    stripes = np.zeros((96, 192, 3), np.uint8)
    stripes[:, 96:] = 255
    found = only(packed(passing((1, 4, 4, 3))), picture(stripes, "JPEG"), resize="crop", **UNIT_RANGE)
    assert opened(found.image)[0, :, 0].tolist() == [0, 0, 255, 255]


@needs_models
def test_a_real_blazeface_gives_mediapipes_box():
    """The figures are those of MediaPipe 1.5's FaceDetector."""
    model = litesplit.load(named("blazeface_full_sparse"), "cpu")
    (face,) = model.predict(photo(), task="detection", mean=127.5, std=127.5, half_pixel=False).results[0].detections
    assert face.score == pytest.approx(0.877, abs=0.01) and face.box == pytest.approx((166, 130, 199, 199), abs=1)


@needs_models
@pytest.mark.parametrize("name", ["micro_speech_int8", "kws_dscnn_int16x8", "keyword_svdf_int8", "movie_review_f32"])
def test_a_real_model_of_features_or_tokens_takes_no_recording(name):
    (result,) = litesplit.load(named(name), "cpu").predict(SOUND, task="classification", sample_rate=16000).results
    assert result.code == "input_mismatch" and ("spectrogram" in result.error or "send a text" in result.error)
