import csv
import io
import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest
from PIL import Image

from litesplit.engine.tasks.postprocess.drawing import drawn_on
from litesplit.engine.tasks.predictions import Detection, Prediction
from tests.bundles import first_hand, gestures, hands
from tests.cli.command import litesplit, saved
from tests.cli.in_process import in_process
from tests.files import picture, zipped
from tests.task_models import colours
from tests.videos import decoded, noisy, packet_places, plain, video, with_zeros
from tools.local_server import LITESPLIT, ROOT

YELLOW = 230, 230, 0


def rows(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    saved(folder / "a.mp4", video(plain(*[YELLOW] * 150, size=(64, 64))))
    saved(folder / "b.png", picture(plain(YELLOW, size=(200, 200))[0]))
    saved(folder / "c.webm", video(plain(*[YELLOW] * 100, size=(64, 64)), "webm"))
    return folder


def test_processes_give_what_one_does_in_the_same_order(folder, tmp_path):
    saved(folder / "d.mov", b"no video")
    command = "predict", saved(tmp_path / "m", gestures()), folder
    spread, alone = (litesplit(*command, "--threads", threads, status=1) for threads in (3, 1))
    results = list(map(json.loads, spread.stdout.splitlines()))
    assert spread.stdout == alone.stdout
    assert [each.get("frame") for each in results] == [*range(150), None, *range(100), None]
    assert results[-1]["code"] == "unreadable_file"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core gets no further processes")
def test_a_process_that_is_killed_ends_the_run_with_the_cause(folder, tmp_path):
    for n in range(20):
        os.link(folder / "a.mp4", folder / f"{n}.mp4")
    command = [*LITESPLIT, "predict", saved(tmp_path / "m", hands()), folder, "--threads", "2"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        run.stdout.readline()
        psutil.Process(run.pid).children()[0].send_signal(signal.SIGKILL)
        stderr = run.communicate(timeout=60)[1]
    assert run.returncode == 1
    assert "ended with signal SIGKILL" in stderr and "Traceback" not in stderr


def test_a_table_has_a_column_for_each_number_and_resumes_with_its_drawings(folder, tmp_path):
    out, drawn = tmp_path / "hands.csv", tmp_path / "drawn"
    command = "predict", saved(tmp_path / "m", gestures()), folder, "-o", out, "--draw", drawn, "--hop", 2
    litesplit(*command)
    table = rows(out.read_text())
    assert [(row["input"][3], row["frame"], row["start"]) for row in table] == [
        *(("a", str(50 * n), f"{2 * n}.0") for n in range(3)),
        ("b", "", ""),
        *(("c", str(50 * n), f"{2 * n}.0") for n in range(2)),
    ]
    photo = table[3]
    assert np.allclose([float(photo[f"thumb_tip_{axis}"]) for axis in "xyz"], first_hand(200)[4], atol=2e-3)
    assert (photo["label"], photo["class"]) == ("Right", "'=Salute")
    assert float(photo["class_=Salute"]) > 0.9 and photo["world_wrist_z"] == "0.0"
    assert [time for time, _ in decoded(drawn / "in" / "a.mp4.mp4")] == [0, 2, 4]
    middle = tuple(first_hand(200)[:2, :2].mean(0).astype(int).tolist())
    around = np.asarray(Image.open(drawn / "in" / "b.png.png").crop((*np.subtract(middle, 1), *np.add(middle, 2))))
    assert (around == 255).all(2).any()
    before = out.read_bytes()
    (drawn / "in" / "c.webm.mp4").unlink()
    assert "1 done, 2 already done" in litesplit(*command).stderr
    assert (out.read_bytes(), len(decoded(drawn / "in" / "c.webm.mp4"))) == (before, 2)
    assert "other settings (track true)" in litesplit(*command, "--no-track", status=1).stderr


def test_a_drawn_video_is_upright_and_keeps_its_times(tmp_path):
    frames = plain((255, 0, 0), (0, 255, 0), (0, 0, 255), size=(128, 192))
    clip = saved(tmp_path / "clip.mov", video(frames, "mov", times=[0, 30, 500], turn=(-90, False)))
    printed = in_process(
        "predict", saved(tmp_path / "m", colours()), clip, "--draw", tmp_path / "drawn", "--format", "csv"
    )
    assert [(row["frame"], row["label"]) for row in rows(printed.stdout)[::3]] == [
        ("0", "red"),
        ("1", "green"),
        ("2", "blue"),
    ]
    drawn = decoded(tmp_path / "drawn" / "clip.mov.mp4")
    assert [(time, pixels.shape) for time, pixels in drawn] == [(time, (192, 128, 3)) for time in (0, 0.03, 0.5)]
    for (_, pixels), frame in zip(drawn, frames, strict=True):
        assert (
            np.abs(pixels[100:].astype(int) - frame[0, 0]).max()
            < 8
            < np.abs(pixels[:40].astype(int) - frame[0, 0]).max()
        )


def test_a_gif_with_odd_sides_is_drawn_as_a_video(tmp_path):
    first, *others = map(Image.fromarray, plain((255, 0, 0), (0, 255, 0), size=(33, 45)))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=200)
    in_process("predict", saved(tmp_path / "m", colours()), tmp_path / "a.gif", "--draw", tmp_path / "drawn")
    drawn = decoded(tmp_path / "drawn" / "a.gif.mp4")
    assert [(time, pixels.shape) for time, pixels in drawn] == [(0, (34, 46, 3)), (0.2, (34, 46, 3))]


def test_a_damaged_video_fails_and_keeps_its_sound_frames(tmp_path):
    sound = video(noisy(40))
    clip = saved(tmp_path / "a.mp4", with_zeros(sound, packet_places(sound)[12][0], 16))
    out = tmp_path / "r.jsonl"
    done = in_process("predict", saved(tmp_path / "m", colours()), clip, "-o", out, "--draw", tmp_path / "d", status=1)
    results = list(map(json.loads, out.read_text().splitlines()))
    assert "is damaged or cut short from" in done.stderr
    assert [each["code"] for each in results if "error" in each] == ["unreadable_file"]
    assert [time for time, _ in decoded(tmp_path / "d" / "a.mp4.mp4")] == [x["start"] for x in results if "frame" in x]


def test_a_table_of_photos_keeps_its_columns_and_takes_no_video_later(folder, tmp_path):
    command = "predict", saved(tmp_path / "m", colours()), "-o", (out := tmp_path / "r.csv")
    in_process(*command, folder / "b.png")
    before = out.read_bytes()
    assert "frame" not in rows(out.read_text())[0]
    assert "no columns for frames" in in_process(*command, folder).stderr
    assert out.read_bytes() == before
    assert "no columns for frames" in in_process(*command, folder / "a.mp4", status=1).stderr
    in_process(*command, folder, "--overwrite")
    assert "3 already done" in in_process(*command, folder).stderr
    assert "1 already done" in in_process(*command, folder / "b.png").stderr
    assert rows(out.read_text())[-1]["frame"] == "99"


def test_rotated_boxes_and_instance_masks_are_drawn_where_they_lie():
    turned = Detection(index=1, label="a", score=1, box=(20, 90, 160, 20), angle=np.pi / 4)
    half = picture(np.tile(np.repeat([1, 0], 20), (40, 1)))
    masked = Detection(index=2, label="b", score=1, box=(10, 150, 40, 40), mask=half)
    drawn = np.asarray(drawn_on(Image.new("RGB", (200, 200)), Prediction("", detections=[turned, masked]))).any(2)
    # The middle of the box's right side has come down by an eighth of a turn.
    assert drawn[155:159, 155:159].any() and not drawn[90:110, 176:184].any()
    assert drawn[170, 20] and not drawn[170, 40]


def test_an_unknown_bundle_is_refused_and_its_members_are_named_by_paths(folder, tmp_path):
    bundle = saved(tmp_path / "hand_landmarker.task", zipped({"sub/colours.tflite": colours()}))
    assert "of an unknown kind" in in_process("predict", bundle, folder, status=3).stderr
    (result,) = in_process("predict", bundle / "sub" / "colours.tflite", folder / "b.png").stdout.splitlines()
    assert json.loads(result)["classes"][0]["label"] == "red"


def test_partition_reports_each_member(tmp_path):
    bundle = saved(tmp_path / "hands.task", hands())
    report = json.loads(litesplit("partition", bundle, "--json", "--target", "cpu", "--whole", status=1).stdout)
    paths = ["hand_detector.tflite", "hand_landmarks_detector.tflite"]
    assert [(each["path"], each["summary"]["nodes"]) for each in report["models"]] == list(
        zip(paths, [4, 5], strict=True)
    )
    assert (report["whole"], [each.partition(":")[0] for each in report["gate_failures"]]) == (False, paths)


@pytest.mark.vulkan
def test_verify_reports_each_member(tmp_path):
    bundle = saved(tmp_path / "two.task", zipped({"a.tflite": colours(), "b/c.tflite": colours()}))
    report = json.loads(litesplit("verify", bundle, "--json", "--precision", "exact").stdout)
    assert [(each["path"], each["agrees"]) for each in report["models"]] == [("a.tflite", True), ("b/c.tflite", True)]
    assert report["agrees"] and report["compiles"]
