"""Rotated boxes, instance masks and semantic masks from files laid out as Ultralytics exports them."""

import math
import tracemalloc
from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from litesplit.engine.tasks.postprocess.detection.instance_masks import masks_of
from litesplit.engine.tasks.resizing import place
from litesplit.engine.tasks.settings import Resize
from litesplit.engine.tflite.builder import GraphBuilder, affine
from tests.graphs import packed
from tests.python.test_no_guesses import SQUARE, error, exported, filled
from tests.python.test_predict import WIDE, boxes, only, opened, refusal
from tests.task_models import answering, constants, passing

INPUT = 1, 64, 64, 3
# So many boxes come from an input of 64 by 64.
CELLS = 84


def rotated(*rows, shape=INPUT, cells=CELLS):
    """Each row is a centre, a size, two scores and an angle."""
    return exported(None, graph=answering([filled(cells, *rows).T], shape=shape), task="obb", end2end=False)


def turned(result):
    return [(each.label, *each.box, round(each.angle, 3)) for each in result.detections]


@pytest.mark.parametrize("unit", [1, 64], ids=["fractions", "pixels"])
def test_a_rotated_box_is_mapped_through_the_letterbox_and_not_clipped(unit):
    model = rotated([*np.array([0.125, 0.5, 0.5, 0.125]) * unit, 0, 0.9, -0.5])
    assert turned(only(model, np.zeros((128, 256, 3), np.uint8))) == [("key", -32, 48, 128, 32, -0.5)]


@pytest.mark.parametrize("stated", [{"end2end": True}, {"end2end": False, "args": {"nms": True}}])
def test_a_head_that_has_picked_its_rotated_boxes_gives_centres_and_needs_no_suppression(stated):
    rows = filled(30, [32, 16, 32, 8, 0.9, 1, 2], [32, 16, 32, 8, 0.8, 1, 2])
    assert turned(only(exported(rows, task="obb", **stated), SQUARE)) == [("key", 32, 24, 64, 16, 2)] * 2


def test_rotated_boxes_compete_by_their_turned_shapes_within_each_class():
    bar, upright = [0.5, 0.5, 0.5, 0.125], [0.5, 0.5, 0.125, 0.5]
    model = rotated([*bar, 0.9, 0, 0], [*bar, 0.8, 0, 1.5], [*upright, 0.7, 0, math.pi / 2], [*bar, 0, 0.6, 0])
    assert [each[:2] for each in boxes(only(model))] == [("cup", 0.9), ("cup", 0.8), ("key", 0.6)]
    assert len(only(model, top_k=2).detections) == 2


@pytest.mark.parametrize("angle", [0, 0.6, -0.6])
@pytest.mark.parametrize(("margin", "count"), [(0.005, 2), (-0.005, 1)])
def test_the_overlap_of_rotated_boxes_is_that_of_their_gaussians_in_pixels(angle, margin, count):
    # Two like Gaussians that lie d apart along an axis of variance v have a Bhattacharyya distance of d² / 8v.
    overlap = 1 - math.sqrt(1 - math.exp(-(8**2) / (8 * 32**2 / 12)))
    size, shift = [32 / 128, 8 / 64], [8 * math.cos(angle) / 128, 8 * math.sin(angle) / 64]
    rows = [0.5, 0.5, *size, 0.9, 0, angle], [*np.add(0.5, shift), *size, 0.8, 0, angle]
    assert len(only(rotated(*rows, shape=(1, 64, 128, 3), cells=168), iou=overlap + margin).detections) == count


def test_a_rotated_box_that_is_dropped_still_drops_the_next():
    # Neighbours overlap by 0.997 or so, and the two ends by 0.33.
    chain = [[0.3 + step / 5000, 0.5, 0.4, 0.1, 0.9 - step / 5000, 0, 0] for step in range(1300)]
    apart = [0.5, 0.1, 0.4, 0.1, 0.3, 0, 0]
    found = only(rotated(*chain, apart, shape=(1, 256, 256, 3), cells=1344))
    assert [each[1] for each in boxes(found)] == [0.9, 0.3]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([0.5, 0.125, 0], (64, 56, 128, 16, 0)),
        ([0.5, 0.125, math.pi / 2], (96, 48, 64, 32, 1.571)),
        # The longer side's direction goes from (1, 1) to (2, 1).
        ([0.5, 0.125, math.pi / 4], (77, 54, 101, 20, 0.464)),
        ([0.125, 0.5, -math.pi / 4], (118, 13, 20, 101, -1.107)),
    ],
)
def test_a_rotated_box_on_a_stretched_picture_keeps_its_direction_and_area(row, expected):
    model = rotated([0.5, 0.5, *row[:2], 0.9, 0, row[2]])
    ((_, *box, angle),) = turned(only(model, np.zeros((128, 256, 3), np.uint8), resize="stretch"))
    assert (box, angle) == (pytest.approx(expected[:4], abs=1), expected[4])


@pytest.mark.parametrize(("angle", "words"), [(np.nan, "NaN"), (np.inf, "infinite")])
def test_an_angle_that_is_no_number_is_an_error(angle, words):
    assert words in error(rotated([0.5, 0.5, 0.5, 0.5, 0.9, 0, angle]))


def bare_rotated(functions):
    """No metadata. The graph takes these functions of the last row."""
    net = GraphBuilder()
    rows = filled(CELLS, [0.5, 0.5, 0.5, 0.125, 11, 0.5]).T[None]
    box, logit, angle = constants(net, INPUT, [rows[:, :4], rows[:, 4:5] - 9, rows[:, 5:]])
    for function in functions:
        box = net.op("ADD", box, net.op("MUL", net.op(function, angle), net.constant(0)))
    return packed(net.graph(net.op("CONCATENATION", box, net.op("LOGISTIC", logit), angle, axis=1, shape=rows.shape)))


def test_without_metadata_an_angle_is_what_the_graph_takes_the_sine_and_cosine_of():
    expected = [(None, 32, 56, 64, 16, 0.5)]
    assert turned(only(bare_rotated(["SIN", "COS"]), SQUARE)) == expected
    assert "as its angle" in refusal(bare_rotated(["COS"]))
    assert turned(only(bare_rotated([]), SQUARE, task="detection")) == expected


def halves(channels=32, side=16):
    """Prototypes of which the first is positive on the left, and the second at the top."""
    prototypes = np.zeros((1, side, side, channels))
    signs = np.repeat([1, -1], side // 2)
    prototypes[0, ..., 0], prototypes[0, ..., 1] = signs, signs[:, None]
    return prototypes


def mixing(*weights, channels=32):
    return np.pad(weights, (0, channels - len(weights)))


def instances(rows, prototypes, shape=INPUT, **fields):
    return exported(None, graph=answering(prototypes, [rows], shape=shape), task="segment", **fields)


def quadrants(rows, height, width):
    return np.kron(rows, np.ones((height // 2, width // 2), int)).tolist()


@pytest.mark.parametrize("channels", [32, 5])
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("is_final", [False, True])
def test_each_instance_has_its_own_mask_over_its_box(channels, channels_first, is_final):
    starts = [[16, 24, 48, 40, 0.9, 0], [16, 24, 48, 40, 0.8, 1]]
    starts = starts if is_final else [[0.5, 0.5, 0.5, 0.25, 0.9, 0], [0.5, 0.5, 0.5, 0.25, 0, 0.8]]
    rows = filled(CELLS, [*starts[0], *mixing(1, channels=channels)], [*starts[1], *mixing(0, -2, channels=channels)])
    prototypes = halves(channels).transpose(0, 3, 1, 2) if channels_first else halves(channels)
    found = only(instances(rows if is_final else rows.T, prototypes, end2end=is_final))
    assert boxes(found) == [("cup", 0.9, 50, 25, 100, 50), ("key", 0.8, 50, 25, 100, 50)]
    cup, key = (opened(each.mask).tolist() for each in found.detections)
    assert cup == quadrants([[1, 0], [1, 0]], 50, 100)
    assert key == quadrants([[0, 0], [1, 1]], 50, 100)


@pytest.mark.parametrize("channels_first", [False, True])
def test_prototypes_as_many_as_their_sides_are_laid_out_like_the_input(channels_first):
    rows = filled(336, [0.5, 0.5, 0.5, 0.5, 0.9, 0, *mixing(1)]).T
    order = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
    model = instances(rows, halves(side=32).transpose(order), np.take([1, 128, 128, 3], order).tolist())
    assert opened(only(model, SQUARE).detections[0].mask).tolist() == quadrants([[1, 0], [1, 0]], 64, 64)


def test_a_quantised_file_with_no_metadata_gives_masks():
    net = GraphBuilder()
    rows = filled(CELLS, [0.5, 0.5, 0.5, 0.5, 11, *mixing(0, 1)]).T[None]
    box, logit, weights, prototypes = constants(net, INPUT, [rows[:, :4], rows[:, 4:5] - 9, rows[:, 5:], halves()])
    head = net.op("CONCATENATION", box, net.op("LOGISTIC", logit), weights, axis=1, shape=rows.shape)
    codes = (net.op("QUANTIZE", each, dtype="int8", quantization=affine(1 / 64, 40)) for each in (head, prototypes))
    (found,) = only(packed(net.graph(*codes)), SQUARE).detections
    assert opened(found.mask).tolist() == quadrants([[1, 1], [0, 0]], 64, 64)


def test_scores_beside_a_map_are_not_taken_for_its_coefficients():
    net = GraphBuilder()
    box, logits, lanes = constants(net, INPUT, [np.full((1, 4, CELLS), 0.5), np.ones((1, 5, CELLS)), halves(2)])
    head = net.op("CONCATENATION", box, net.op("LOGISTIC", logits), axis=1, shape=(1, 9, CELLS))
    assert refusal(packed(net.graph(head, lanes))).startswith("unknown_task")


def test_an_instance_is_clipped_to_the_picture_and_dropped_if_its_mask_is_empty():
    past_the_edge, on_the_right, in_the_padding = [0, 0.5, 0.5, 2], [0.75, 0.5, 0.25, 0.25], [0.25, 0.1, 0.2, 0.1]
    rows = filled(CELLS, *([*box, 0.9, 0, *mixing(1)] for box in (on_the_right, in_the_padding, past_the_edge)))
    (found,) = only(instances(rows.T, halves())).detections
    assert (found.box, opened(found.mask).tolist()) == ((0, 0, 50, 100), [[1] * 50] * 100)


def test_a_mask_is_not_set_where_a_crop_hid_the_picture():
    rows = filled(CELLS, [0, 0.5, 0.5, 1, 0.9, 0, *mixing(1)])
    (found,) = only(instances(rows.T, halves()), resize="crop").detections
    assert (found.box, opened(found.mask).tolist()) == ((25, 0, 50, 100), quadrants([[0, 1], [0, 1]], 100, 50))


def test_nothing_may_be_found():
    assert not only(instances(np.zeros((38, CELLS)), halves())).detections
    assert not only(rotated([0] * 7)).detections
    assert not only(rotated([0] * 7), resize="stretch").detections


def test_nan_among_the_prototypes_is_an_error():
    rows = filled(CELLS, [0.5, 0.5, 0.5, 0.5, 0.9, 0, *mixing(1)])
    assert "NaN among its masks" in error(instances(rows.T, halves() * np.nan))


@pytest.mark.parametrize(
    ("size", "factor", "crop"),
    [
        # The input is 96 by 64. The padding above is 8, 6 and 7 of its pixels, and then 16 on the left.
        ((960, 480), 1, np.s_[2:14]),
        ((960, 520), 2, np.s_[3:29]),
        ((960, 490), 4, np.s_[7:56]),
        ((30, 30), 1, np.s_[:, 4:20]),
    ],
)
def test_a_mask_is_the_whole_pictures_bilinear_one_within_its_box(size, factor, crop):
    random = np.random.default_rng(0)
    prototypes, weights = random.normal(size=(16, 24, 8)), random.normal(size=8)
    enlarged = interpolate(torch.tensor(prototypes @ weights)[None, None], scale_factor=factor, mode="bilinear")
    logits = interpolate(enlarged[0, 0][crop][None, None], size[::-1], mode="bilinear")[0, 0].numpy()
    edges = np.array([[3.25, 4.75, size[0] - 2, size[1]]])
    (png,) = masks_of(edges, weights[None], prototypes, place(size, (96, 64), Resize.LETTERBOX))
    expected = logits[5:, 3:-2].copy()
    # That column starts before the box does.
    expected[:, 0] = -1
    is_clear = abs(expected) > 1e-4
    assert (opened(png) == (expected > 0))[is_clear].all()


def test_a_small_mask_on_a_huge_picture_takes_little_memory():
    placement = place((10000, 10000), (64, 64), Resize.LETTERBOX)
    tracemalloc.start()
    try:
        (png,) = masks_of(np.array([[4500.0, 100, 5500, 600]]), mixing(1)[None], halves()[0], placement)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000
    assert opened(png).tolist() == quadrants([[1, 0], [1, 0]], 500, 1000)


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_semantic_export_is_letterboxed_in_grey_and_has_its_names(channels_first):
    # Each class scores a channel of the input plus a bias, so that the second wins only on levels from 113 to 116.
    net = GraphBuilder()
    order = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
    x = net.input(np.take([1, 4, 8, 3], order).tolist())
    slopes, biases = (np.reshape(each, (1, 1, 1, 3)).transpose(order) for each in ([0, 255, 510], [112, 0, -116]))
    graph = net.graph(net.op("ADD", net.op("MUL", x, net.constant(slopes)), net.constant(biases)))
    model = exported(None, graph=graph, names=["dark", "grey", "light"], task="semantic")
    result = only(model, np.array([[0, 200, 200, 200]] * 4, np.uint8))
    assert opened(result.mask).tolist() == [[1, 1, 0, 2, 2, 2, 1, 1]] * 4
    assert list(map(astuple, result.classes)) == [(2, "light", 0.75), (0, "dark", 0.25)]
    assert result.extent == (-2, 0, 8, 4)


def test_a_semantic_export_of_one_class_gives_logits():
    model = exported(np.tile([-0.1, 0.1, 0.3, 2], (4, 1))[..., None], names=["road"], task="semantic")
    result = only(model, SQUARE)
    assert list(map(astuple, result.classes)) == [(1, "road", 0.75), (0, "background", 0.25)]
    assert opened(only(model, SQUARE, threshold=0.8).mask).tolist() == [[0, 0, 0, 1]] * 4


def test_a_semantic_export_may_give_the_classes_themselves():
    model = exported(np.tile([2, 2, 2, 0], (4, 1)), names=["sky", "road", "car"], task="semantic")
    assert list(map(astuple, only(model, SQUARE).classes)) == [(2, "car", 0.75), (0, "sky", 0.25)]


def test_names_that_do_not_fit_a_semantic_export_are_not_used():
    model = exported(None, graph=passing((1, 8, 8, 3)), task="semantic")
    assert "set task" in refusal(model, WIDE)
