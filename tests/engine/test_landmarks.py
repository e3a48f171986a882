import io
from itertools import islice
from math import pi

import numpy as np
import pytest
from PIL import Image

import litesplit
from benchmarks.models import LANDMARKS
from litesplit.engine.tasks.landmarks.device_crops import DeviceCrops
from litesplit.engine.tasks.landmarks.face_geometry import CanonicalFace
from litesplit.engine.tasks.landmarks.kinds import FACE, HAND
from litesplit.engine.tasks.landmarks.regions import Region, pair
from litesplit.engine.tasks.landmarks.smoothing import OneEuro
from litesplit.engine.tasks.landmarks.tracking import associated
from litesplit.engine.tasks.postprocess.skeletons import HAND_KEYPOINTS, POSE_KEYPOINTS, connections
from tests.bundles import first_hand, gestures, needs_bundles, recorded_cases

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("place", DEVICES)
def test_the_pictures_of_a_call_share_batches_that_are_cut_on_the_device(place, monkeypatch):
    batches = []
    real = DeviceCrops.computed

    def computed(pieces, device):
        batches.append((sum(piece.shape[0] for piece in pieces), device.type))
        return real(pieces, device)

    model = litesplit.load(gestures(), target="torch", device=place, strict=True)
    model.predict(np.full((50, 50, 3), 230, np.uint8))
    monkeypatch.setattr(DeviceCrops, "computed", computed)
    sides = 100, 200, 300
    results = model.predict([np.full((side, side, 3), 230, np.uint8) for side in sides], top_k=2).results
    for result, side in zip(results, sides, strict=True):
        assert np.allclose([x.keypoints for x in result.detections], [first_hand(side, x) for x in (0, 6)], atol=0.01)
    assert batches == [(3, place), (6, place)]
    assert {(each.backend, each.mapped) for each in model.last_run} == {("torch", True)}


def test_the_one_euro_filter_lags_less_the_faster_a_point_moves():
    def weight(cutoff):
        return 1 / (1 + 10 / (2 * pi * cutoff))

    smoothing = OneEuro(min_cutoff=0.05, beta=80)
    state = smoothing.step(smoothing.step(None, np.zeros(2), 1.0), np.array([0.1, 20]), 1.1, scale=100)
    speeds = weight(1) * np.array([0.1, 20]) * 10 / 100
    assert state.smooth == pytest.approx(weight(0.05 + 80 * speeds) * [0.1, 20])
    assert state.smooth[0] / 0.1 < 0.2 and state.smooth[1] / 20 > 0.95


def test_a_tracked_hand_keeps_its_region_and_a_tracked_face_takes_the_detected_one():
    tracked, near, far = (Region(pair(x, 0.5), pair(0.2, 0.2), x) for x in (0.3, 0.31, 0.8))
    assert [each.angle for each in associated(HAND, [tracked], [far, near])] == [0.3, 0.8]
    assert [each.angle for each in associated(FACE, [tracked], [far, near])] == [0.8, 0.31]


def test_the_lines_join_every_point_of_a_hand_and_a_pose():
    for names, count in (HAND_KEYPOINTS, 21), (POSE_KEYPOINTS, 35):
        lines = connections(names)
        assert len(set(map(frozenset, lines))) == count
        assert {end for line in lines for end in line} == set(range(len(names)))


@pytest.mark.parametrize("metadata", [b"", b"\xff\xff", b"\x0a\x00\x12\x00", b"\x08\x01"])
def test_damaged_geometry_is_refused(metadata):
    with pytest.raises(litesplit.Error, match="geometry metadata is damaged"):
        CanonicalFace(metadata)


@needs_bundles
@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("target", ["cpu", "torch"])
@pytest.mark.parametrize("bundle", ["face.task", "gesture.task", "pose.task"])
def test_mediapipes_recorded_results(bundle, target, place):
    model = litesplit.load(LANDMARKS / bundle, target=target, device=place, strict=True)
    cases = [case for case in recorded_cases() if case["bundle"] == bundle]
    assert cases
    for case in cases:
        if len(case["frames"]) > 1:
            pytest.importorskip("av")
        frames = case["frames"][: 20 if target == "torch" else None]
        results = islice(model.stream(LANDMARKS / case["input"], top_k=case["top_k"]), len(frames))
        for result, objects in zip(results, frames, strict=True):
            for found, wanted in zip(result.detections, objects, strict=True):
                apart = np.linalg.norm(np.asarray(found.keypoints)[:, :2] - wanted["points"], axis=1).mean()
                assert apart < (0.5 if len(frames) == 1 else 3)
                if len(frames) == 1:
                    best = found.classes[0].label if found.classes else None
                    assert (found.label, best) == (wanted.get("label"), wanted.get("best"))
        assert {each.backend for each in model.last_run} == {"torch" if target == "torch" else "litert"}


@needs_bundles
def test_a_faces_depth_blendshapes_and_matrix_are_those_of_mediapipe_1_5():
    face, _ = (
        litesplit.load(LANDMARKS / "face.task", "cpu").predict(LANDMARKS / "faces.jpg", top_k=2).results[0].detections
    )
    matrix = [[1, 0.007, 0.018, -10.166], [-0.001, 0.949, -0.316, 4.417], [-0.019, 0.316, 0.949, -26.44], [0, 0, 0, 1]]
    assert np.allclose(face.transformation_matrix, matrix, atol=0.02)
    assert np.allclose(np.asarray(face.keypoints)[1], [324.795, 388.775, -95.253], atol=0.1)
    assert (len(face.classes), face.classes[0].score) == (52, pytest.approx(0.478, abs=0.01))


@needs_bundles
def test_a_poses_depth_world_and_mask_are_those_of_mediapipe_1_5():
    (pose,) = litesplit.load(LANDMARKS / "pose.task", "cpu").predict(LANDMARKS / "pose.jpg").results[0].detections
    wrist, in_world = pose.keypoints[15], pose.world_keypoints[15]
    assert wrist.name == "left_wrist"
    assert np.allclose([wrist.x, wrist.y, wrist.z], [584.205, 320.356, -181.896], atol=1)
    assert np.allclose([in_world.x, in_world.y, in_world.z], [0.377, -0.168, -0.208], atol=0.005)
    assert np.allclose([wrist.score, wrist.presence], [0.918, 0.997], atol=0.005)
    mask = Image.open(io.BytesIO(pose.mask))
    rows, columns = np.nonzero(mask)
    assert (mask.size, mask.getextrema()) == (pose.box[2:], (0, 1))
    assert len(rows) == pytest.approx(119_049, rel=0.003)
    assert np.allclose([columns.mean() + pose.box[0], rows.mean() + pose.box[1]], [404.03, 324.33], atol=0.2)


@needs_bundles
@pytest.mark.parametrize(("bundle", "photo"), [("face.task", "faces.jpg"), ("pose.task", "pose.jpg")])
def test_one_face_or_pose_is_smoothed_and_several_are_not(bundle, photo):
    model, picture = litesplit.load(LANDMARKS / bundle, "cpu"), Image.open(LANDMARKS / photo)

    moved = picture.transform(picture.size, Image.Transform.AFFINE, (1, 0, -8, 0, 1, 0))

    def second_frame(top_k, seconds):
        with model.sequence() as camera:
            first, second = (camera.predict(*each, top_k=top_k) for each in ((picture, 1), (moved, 1 + seconds)))
        return np.subtract(*(each.results[0].detections[0].keypoints for each in (second, first)))[:, 0].mean()

    assert 0 < second_frame(1, 0.001) < 0.8 * second_frame(1, 1)
    assert second_frame(2, 0.001) == second_frame(2, 1) > 4
