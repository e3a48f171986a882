"""The detection post-process and the NMS operators on torch, held against LiteRT where ties and odd boxes decide."""

from io import BytesIO
from math import inf, nan

import numpy as np
import pytest
import torch
from PIL import Image

import litesplit
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.reader import read_model
from tests import graphs
from tests.engine.cases.detection import CODES, FLOATS, nms, post_process
from tests.engine.harness import Engine, assert_same, f32, fed, oracle_for, run_on_meta, u8
from tests.engine.stand_ins import replaying
from tests.shared_models import named, needs_models, photo
from tests.slices import sliced

# Few values, so that boxes coincide, lack an area, and overlap by exactly a threshold.
GRID = [0, 0.25, 0.5, 0.5, 0.75, 1]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_post_process(rng):
    count, classes = pick(rng, 1, 3, 17, 40, 150), pick(rng, 1, 2, 3, 7, 20)
    options = {
        "num_classes": classes,
        "max_detections": pick(rng, 1, 3, 10, 25),
        "max_classes_per_detection": pick(rng, 1, 1, 2, 3, 4, 6, 11),
        "use_regular_nms": pick(rng, None, False, True),
        "detections_per_class": pick(rng, None, 1, 2, 5),
        "nms_score_threshold": pick(rng, None, -1.0, 1e-8, 0.25, 0.5),
        "nms_iou_threshold": pick(rng, 1e-3, 0.25, 1 / 3, 0.5, 1.0),
    }
    boxes, scores = (1, count, pick(rng, 4, 4, 7)), (1, count, classes + pick(rng, 0, 1))
    if pick(rng, True, False):
        encodings = u8(*boxes).q(0.08, 191).between(*pick(rng, (0, 255), (191, 191)))
        anchors = u8(count, 4).q(pick(rng, 0.125, 0.00645)).between(0, 5)
    else:
        encodings = f32(*boxes).between(*pick(rng, (-5, 5), (0, 0)))
        anchors = fed(rng.choice(GRID, (count, 4)), "float32")
    lowest = pick(rng, 0, 62, 127, 251)
    codes = u8(*scores).between(lowest, pick(rng, lowest + 1, lowest + 4, 255))
    kinds = f32(*scores), codes.q(1 / 256), codes.q(0.0123, 37)
    return post_process(encodings, pick(rng, *kinds), pick(rng, anchors, anchors.const), **options)


@pytest.mark.parametrize("seed", sliced(range(1200), one_in=20))
def test_random_post_process_equals_litert_bit_for_bit(seed, device):
    rng = np.random.default_rng(seed)
    case = random_post_process(rng)
    samples = [case.sample(3 * seed + row) for row in range(3)]
    encodings, scores, *_ = samples[0]
    if samples[0][scores].dtype.kind == "f":
        samples[1][scores] = samples[1][scores].round()
        samples[2][scores] = rng.choice(np.float32([-inf, -0.0, 0, 0.25, 0.5, inf]), samples[2][scores].shape)
    if samples[0][encodings].dtype.kind == "f":
        odd = rng.choice(np.float32([nan, inf, -inf, 600, -600]), samples[2][encodings].shape)
        samples[2][encodings] = np.where(rng.random(odd.shape) < 0.1, odd, samples[2][encodings])
    engine, oracle = Engine(case.content, device), oracle_for(case.content)
    for sample, row in zip(samples, engine.rows(samples), strict=True):
        assert_same(engine.on_torch(row), oracle(sample), tolerance=0)


def random_nms(rng):
    count = pick(rng, 1, 4, 30, 120)
    sigma = pick(rng, [], [], [0.0], [0.1], [0.5], [f32().between(0.05, 2)], [fed(0, "float32")])
    iou_threshold = pick(rng, 0.0, 0.25, 1 / 3, 0.5, 0.5, 1.0, 1.5, f32().between(0, 1))
    threshold = pick(rng, -inf, 0.0, 0.4, f32().between(0, 1))
    return nms(f32(count, 4), f32(count).between(0.01, 1), pick(rng, 1, 5, 20), iou_threshold, threshold, *sigma)


@pytest.mark.parametrize("seed", sliced(range(600), one_in=20))
def test_random_nms_equals_litert_and_leaves_it_only_what_its_queue_decides(seed, device):
    rng = np.random.default_rng(seed)
    case = random_nms(rng)
    plain, on_grid, tied, negative, odd = samples = [case.sample(5 * seed + row) for row in range(5)]
    boxes, scores, *_ = plain
    on_grid[boxes] = rng.choice(np.float32(GRID), plain[boxes].shape)
    tied[scores] = tied[scores].round(1)
    negative[scores] -= 0.9
    for name in boxes, scores:
        values = rng.choice(np.float32([nan, inf, -inf]), odd[name].shape)
        odd[name] = np.where(rng.random(values.shape) < 0.03, values, odd[name])
    engine, oracle = Engine(case.content, device), oracle_for(case.content)
    for sample, row in zip(samples, engine.rows(samples), strict=True):
        outputs = engine.on_torch(row) if sample is plain or sample is on_grid else engine.outputs(row)
        assert_same(outputs, oracle(sample))


def picking_network(quantized=False, through_layer=False):
    """`y` is the best three of twice `scores` among six boxes that lie apart."""
    net = GraphBuilder()
    given = net.input(
        (1, 6), "int8" if quantized else "float32", "scores", quantization=affine(0.5) if quantized else None
    )
    real = net.op("DEQUANTIZE", given, dtype="float32") if quantized else given
    doubled = (
        net.op("FULLY_CONNECTED", real, net.constant(2 * np.eye(6)), -1) if through_layer else net.op("ADD", real, real)
    )
    scores = net.op("RESHAPE", doubled, net.constant([6], "int32"), shape=(6,))
    boxes = net.constant([[n, 0, n + 1, 1] for n in range(6)])
    indices, count = net.tensor((3,), "int32", "indices"), net.tensor((), "int32")
    settings = net.constant(3, "int32"), net.constant(0.5), net.constant(0)
    net.node("NON_MAX_SUPPRESSION_V4", [boxes, scores, *settings], [indices, count])
    return graphs.packed(net.graph(indices, net.op("GATHER", scores, indices, shape=(3,), name="y")))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_sample_with_tied_scores_gets_literts_order_and_a_note(kind):
    content, rows = picking_network(), np.float32([[1, 2, 3, 4, 5, 6], [1, 1, 1, 1, 1, 1]])
    wanted = [oracle_for(content)({"scores": row[None]})["indices"].tolist() for row in rows]
    assert wanted[1] != [0, 1, 2]
    with pytest.warns(litesplit.FallbackWarning, match=r"tied scores reached node 2 \(NON_MAX"):
        outputs = litesplit.load(content, "torch", device="cpu", strict=True).run(kind(rows))
    assert outputs["indices"].reshape(2, 3).tolist() == wanted
    assert outputs["y"].reshape(2, 3).tolist() == [[12, 10, 8], [2, 2, 2]]


def test_only_the_operator_runs_on_litert_for_tied_scores():
    (segment,) = Engine(picking_network()).executable.segments
    parts = [(type(part).__name__, len(part.piece.nodes)) for part in segment.split().segments]
    assert [("Torch" in name, nodes) for name, nodes in parts] == [(True, 2), (False, 1), (True, 1)]


@pytest.mark.parametrize(
    ("precision", "scores", "indices"),
    [(Precision.EXACT, [1, 1, 1, 4, 5, 6], [5, 4, 3]), (Precision.FAST, [1] * 6, [0, 1, 2])],
)
def test_ties_stay_on_torch_where_they_decide_nothing_or_their_order_is_free(precision, scores, indices):
    engine = Engine(picking_network(), precision=precision)
    (row,) = engine.rows([{"scores": np.float32([scores])}])
    assert engine.on_torch(row)["indices"].tolist() == indices


@pytest.mark.parametrize("through_layer", [False, True])
def test_nms_of_quantised_scores_stays_on_litert(through_layer):
    (verdicts,) = plan_for(read_model(picking_network(True, through_layer)), TargetOptions("torch")).verdicts
    assert ["often tie" in verdict.reason for verdict in verdicts if verdict] == [True] * (not through_layer)


@pytest.mark.parametrize("inputs", [FLOATS, CODES, (FLOATS[0], CODES[1], FLOATS[2]), (CODES[0], FLOATS[1], CODES[2])])
def test_half_precision_rounds_nothing_in_the_post_process(inputs):
    case = post_process(*inputs)
    engine = Engine(case.content, precision=Precision.FP16)
    (row,) = engine.rows([case.sample(0)])
    assert_same(engine.on_torch(row), oracle_for(case.content)(case.sample(0)), tolerance=0)


@pytest.mark.parametrize("regular", [False, True])
def test_gradients_reach_the_picked_boxes_and_scores(regular):
    shifts = torch.zeros(1, 4, 4, requires_grad=True)
    logits = torch.tensor([[[0, 0, 0.9], [0, 0.1, 0], [0, 0.8, 0], [0, 0, 0]]], requires_grad=True)
    model = litesplit.load(graphs.detector(regular=regular), device="cpu", strict=True)
    outputs = model.run({"shifts": shifts, "logits": logits})
    (outputs["boxes"].sum() + outputs["scores"].sum()).backward()
    assert logits.grad.equal((logits > 0.5).float())
    assert shifts.grad.any(2).tolist() == [[True, False, True, False]]


def test_a_sample_that_litert_takes_over_has_its_unused_slots_cleared():
    engine = Engine(graphs.detector())
    logits = np.float32([[[0, nan, nan], [0, 0, 0.9], [0, 0, 0.8], [0, 0, 0.7]]])
    samples = [{"shifts": np.zeros((1, 4, 4), np.float32), "logits": logits * factor} for factor in (1, 0.1)]
    busy, quiet = rows = engine.rows(samples)
    assert all("a NaN reached" in row.ran[0].note for row in rows)
    assert engine.outputs(busy)["boxes"].all()
    assert not engine.outputs(quiet)["boxes"].any()


@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_a_single_slot_has_its_shape_whatever_the_file_declares(target):
    case = post_process(*FLOATS, max_detections=1)
    outputs = litesplit.load(case.content, target, device="cpu", strict=True).run(case.sample(0))
    assert [output.shape for output in outputs.values()] == [(1, 1, 4), (1, 1), (1, 1), (1,)]


def test_regular_suppression_holds_a_few_copies_of_the_scores():
    count, classes = 20_000, 90
    inputs = u8(1, count, 4).q(0.1), u8(1, count, classes).q(1 / 256), u8(count, 4).q(0.01).const
    case = post_process(*inputs, num_classes=classes, use_regular_nms=True)
    assert 2 * count * classes < run_on_meta(case.content, case.sample(0)).peak_bytes < 6 * count * classes


@needs_models
def test_ssd_is_one_captured_partition_that_equals_litert():
    content = named("ssd_mobilenet_v1_uint8")
    pixels = np.array(Image.open(BytesIO(photo())).resize((300, 300)))[None]
    engine, oracle = Engine(content, replaying()), oracle_for(content)
    (name,) = engine.signature.inputs
    samples = [{name: pixels}, {name: pixels[:, :, ::-1].copy()}]
    *_, rows = (engine.rows(samples) for _ in range(RUNS_BEFORE_CAPTURE))
    for sample, row in zip(samples, rows, strict=True):
        assert [(ran.tier, ran.mapped, ran.nodes) for ran in row.ran] == [("graph", True, 64)]
        assert_same(engine.on_torch(row), oracle(sample), tolerance=0)
    run_on_meta(content, samples[0])
