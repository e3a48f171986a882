import pickle
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import litesplit
from tests.bundles import (
    HAND,
    first_hand,
    gestures,
    hand_landmarks,
    hands,
    palm_detector,
)
from tests.files import picture, zipped
from tests.task_models import colours
from tests.videos import noisy, packet_places, plain, video, with_zeros

RIGHT, LEFT, NOTHING = (230, 230, 0), (51, 204, 0), (255, 0, 0)


def square(colour=RIGHT, side=200):
    return plain(colour, size=(side, side))[0]


def detections(model, given, **settings):
    (result,) = model.predict(given, **settings).results
    assert not result.error
    return result.detections


def places(results):
    return [[np.asarray(each.keypoints).tolist() for each in result.detections] for result in results]


@pytest.mark.parametrize(("target", "backend"), [(None, "litert"), ("torch", "torch")])
def test_a_hand_is_projected_back_into_the_picture(target, backend):
    model = litesplit.load(hands(), target=target, device="cpu", strict=True)
    (hand,) = detections(model, square(LEFT))
    assert np.allclose(hand.keypoints, first_hand(200), atol=2e-3)
    assert (hand.label, hand.index, hand.keypoints[8].name) == ("Left", 1, "index_finger_tip")
    assert (hand.score, hand.handedness) == pytest.approx((0.8, 0.8), abs=1e-4)
    near, far = np.floor(first_hand(200).min(0)), np.ceil(first_hand(200).max(0))
    assert hand.box == (*near[:2], *(far - near)[:2])
    # They are turned with the region, about the hand's own origin.
    assert np.allclose(np.linalg.norm(hand.world_keypoints, axis=1), np.linalg.norm(HAND / 10, axis=1), atol=1e-5)
    assert [each.backend for each in model.last_run] == [backend] * 2
    assert (model.info.task, model.info.takes, model.signatures) == ("landmarks", "image", ())


def test_a_wide_picture_is_padded_for_the_detector():
    (hand,) = detections(litesplit.load(hands()), square()[:120])
    assert np.allclose(hand.keypoints, first_hand(200) - (0, 40, 0), atol=2e-3)


def test_top_k_and_threshold_choose_what_is_found():
    model = litesplit.load(hands())
    _, second = detections(model, square(), top_k=5)
    assert np.allclose(second.keypoints, first_hand(200, palm=6), atol=2e-3)
    assert len(detections(model, square(), top_k=5, threshold=0.89)) == 1
    assert detections(model, square(NOTHING), top_k=5) == []


@pytest.mark.parametrize(("colour", "labels"), [(RIGHT, ["=Salute", "None"]), (LEFT, ["Wave", "None"])])
def test_a_custom_gesture_comes_before_a_canned_one(colour, labels):
    (hand,) = detections(litesplit.load(gestures()), square(colour))
    assert [each.label for each in hand.classes] == labels


def test_members_are_told_by_their_tensors_and_not_by_their_names():
    renamed = zipped({"x/b.bin": hand_landmarks(), "x/a": palm_detector(), "__MACOSX/._a": "junk"}, start=b"\0\0")
    assert detections(litesplit.load(renamed), square()) == detections(litesplit.load(hands()), square())


@pytest.mark.parametrize(
    "content",
    [
        hands(**{"stylizer.tflite": colours()}),
        zipped({"hand_detector.tflite": colours(), "stylizer.tflite": colours()}),
    ],
    ids=["one member too many", "other members"],
)
def test_an_unknown_kind_is_refused_and_its_members_still_run(content):
    model = litesplit.load(content)
    with pytest.raises(litesplit.Error, match=r"unknown kind.*'stylizer\.tflite'") as refusal:
        model.predict(square())
    assert (refusal.value.code, model.info.task) == ("model_not_runnable", None)
    assert model.members["stylizer.tflite"].predict(square(NOTHING)).results[0].classes[0].label == "red"


def test_a_scaling_is_never_guessed():
    model = litesplit.load(hands(**{"hand_detector.tflite": palm_detector(scaling=False)}))
    with pytest.raises(litesplit.Error, match=r"'hand_detector\.tflite' has no metadata"):
        model.predict(square())


def test_what_needs_one_model_names_the_members_and_reports_cover_each(tmp_path):
    model = pickle.loads(pickle.dumps(litesplit.load(hands())))
    for call in (lambda: model.run(square())), model.module, model.compare, model.fix:
        with pytest.raises(litesplit.Error, match=r"no tensors of its own.*hand_detector"):
            call()
    reports = model.partitions("ml-drift")
    assert {path: report.summary.nodes for path, report in reports.items()} == dict(
        zip(model.members, [4, 5], strict=True)
    )
    (tmp_path / "g.task").write_bytes(gestures())
    member = litesplit.load(tmp_path / "g.task" / "hand_landmarker.task" / "hand_detector.tflite")
    assert member.signatures[0].inputs[0].name == "image"


def test_a_bad_input_fails_alone_and_results_keep_their_order():
    long = video(plain(*[RIGHT] * 100))
    inputs = [long, b"junk", long, picture(square(LEFT)), np.zeros(3), *[square()] * 40, long]
    found = litesplit.load(hands(), threads=2).predict(inputs, mean=1, std=2, track=False)
    counts = [100, 1, 100, 1, 1, *[1] * 40, 100]
    assert [each.input for each in found.results] == [str(n) for n, count in enumerate(counts) for _ in range(count)]
    assert [each.frame for each in found.results[101:201]] == list(range(100))
    assert [each.code for each in found.results if each.error] == ["unreadable_file", "input_mismatch"]
    assert found.unused == ["mean", "std"]


def test_tracking_crops_from_the_last_frame_and_detects_again_after_a_loss():
    content = video(plain(RIGHT, RIGHT, NOTHING, RIGHT, size=(200, 200)))
    model = litesplit.load(hands())
    first, second, lost, again = places(model.predict(content).results)
    assert first == again != second and not lost
    assert np.allclose(first, first_hand(200), atol=2e-3)
    assert places(model.predict(content, track=False).results) == [first, first, [], first]


def test_a_hop_thins_the_results_and_leaves_the_tracking_as_it_is():
    content, model = video(plain(*[RIGHT] * 7)), litesplit.load(hands())
    assert model.predict(content, hop=0.12).results == model.predict(content).results[::3]


def test_a_sequence_gives_a_videos_results_and_a_failed_step_leaves_its_state():
    frames = plain(*[RIGHT] * 3, size=(64, 64))
    model = litesplit.load(hands())
    with model.sequence() as camera, model.sequence() as other:
        steps = [camera.predict(frames[0], 1).results[0], other.predict(frames[0]).results[0]]
        assert camera.predict(b"junk").results[0].code == "unreadable_file"
        with pytest.raises(litesplit.Error, match="later than the last"):
            camera.predict(frames[1], 1)
        with pytest.raises(litesplit.Error, match="takes one picture"):
            camera.predict(frames)
        steps[1:] = [camera.predict(frame).results[0] for frame in frames[1:]]
    assert places(steps) == places(model.predict(video(frames)).results)
    assert [(each.frame, each.start) for each in steps] == [(n, pytest.approx(1 + n / 30)) for n in range(3)]
    with pytest.raises(litesplit.Error, match="has ended"):
        camera.predict(frames[0])
    with pytest.raises(litesplit.Error, match="Only a bundle"):
        litesplit.load(colours()).sequence().predict(frames[0])


@pytest.mark.parametrize("content", [hands(), colours()], ids=["bundle", "classifier"])
def test_a_damaged_stretch_is_a_result_of_its_own_and_the_video_goes_on(content):
    sound = video(noisy(40))
    results = litesplit.load(content).predict(with_zeros(sound, packet_places(sound)[12][0], 16)).results
    (damage,) = (each for each in results if each.error)
    assert (damage.code, damage.frame, damage.end) == ("unreadable_file", None, 0.8)
    assert [each.frame for each in results[results.index(damage) + 1 :]] == list(range(20, 40))


def test_any_picture_model_takes_a_video():
    content, model = video(plain((255, 0, 0), (0, 255, 0), (0, 0, 255)), "webm"), litesplit.load(colours())
    found = [(each.frame, each.start, each.classes[0].label) for each in model.stream(content)]
    assert found == [(0, 0, "red"), (1, 0.04, "green"), (2, 0.08, "blue")]
    assert [each.frame for each in model.predict(content, hop=0.08).results] == [0, 2]


@pytest.mark.parametrize("content", [hands(), colours()], ids=["bundle", "classifier"])
def test_a_stream_reads_its_inputs_only_as_far_as_it_must(content):
    taken = []
    endless = (taken.append(n) or square() for n in range(10**9))
    assert len(list(islice(litesplit.load(content, threads=2).stream(endless), 3))) == 3
    assert len(taken) < 50


def test_on_a_cpu_a_bundle_needs_no_torch(tmp_path):
    (tmp_path / "hands").write_bytes(hands())
    code = "import litesplit, sys, PIL.Image as I; litesplit.load('hands', device='cpu').predict(I.new('RGB', (9, 9)))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], cwd=tmp_path, check=True)
