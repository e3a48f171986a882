import json
import os
import signal
import subprocess

import numpy as np
import pytest

from tests.cli.command import litesplit, saved
from tests.cli.in_process import in_process
from tests.files import HEIC, npy, picture, recording, zipped
from tests.graphs import accumulator, lookup, scaler
from tools.local_server import LITESPLIT, ROOT, wait_for


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "mes données" / "deep").mkdir(parents=True)
    return tmp_path / "mes données"


def run(content, inputs):
    return "run", saved(inputs.parent / "m.tflite", content), inputs, "-o", inputs.parent / "out"


def result(inputs, name):
    return inputs.parent / "out" / inputs.name / name


def test_results_mirror_the_inputs_and_a_bad_file_stops_no_other(inputs):
    saved(inputs / "été 1.PNG", picture([[[10, 20, 90]]]))
    saved(inputs / "deep" / "one.npy", npy(np.float32([[[1, 2, 3]]])))
    saved(inputs / "many.npz", zipped({"x.npy": npy(np.ones((5, 1, 1, 3)))}))
    saved(inputs / "cut\x1b[2J.jpg", b"\xff\xd8")
    saved(inputs / "notes.txt", b"")
    saved(inputs / "._été 1.PNG", b"")
    saved(inputs / "scan", picture([[[10, 20, 90]]]))
    saved(inputs / "IMG_1.HEIC", HEIC)
    command = run(scaler(shape=(1, 1, 1, 3)), inputs)
    errors = litesplit(*command, "--mean", 10, "--std", 10, "--top-k", 1, "--batch-size", 2, status=1).stderr
    assert "5 done, 1 failed, 1 of other kinds passed over, 1 hidden" in errors
    assert (
        "notes.txt: Skipped" in errors
        and "._été 1.PNG: Skipped" in errors
        and "[2J.jpg" in errors
        and "\x1b" not in errors
    )
    assert (
        "For 2 file(s): Each is an array, and resize, antialias, half_pixel, white, mean and std apply only to images."
        in errors
    )
    assert np.load(result(inputs, "été 1.PNG.npz"))["y"].ravel().tolist() == pytest.approx([0, 2, 16])
    assert json.loads(result(inputs, "été 1.PNG.json").read_text())["y"][0]["index"] == 2
    assert np.load(result(inputs, "deep/one.npy.npz"))["y"].tolist() == [[[[2, 4, 6]]]]
    assert np.load(result(inputs, "many.npz.npz"))["y"].shape == (5, 1, 1, 3)
    assert "other settings" in litesplit(*command, "--mean", 0, "--std", 255, status=1).stderr


def test_a_file_that_faults_or_is_special_fails_alone_and_a_long_name_runs(inputs):
    for index in 1, 9:
        saved(inputs / f"{index}.npy", npy(np.int32([index])))
    saved(inputs / f"{'é' * 124}a.npy", npy(np.int32([2])))
    saved(inputs / "blocked.npy", npy(np.int32([0])))
    result(inputs, "blocked.npy.npz").mkdir(parents=True)
    os.mkfifo(inputs / "pipe.npy")
    (inputs / "zeros.npy").symlink_to("/dev/zero")
    (inputs / "loop.npy").symlink_to("loop.npy")
    errors = litesplit(*run(lookup(), inputs), status=1).stderr
    assert "9.npy: " in errors and errors.count("not a regular file") == 2 and "2 done, 5 failed" in errors
    assert np.load(result(inputs, "1.npy.npz"))["y"].tolist() == [20]
    (shortened,) = result(inputs, "").glob("é*.npz")
    assert np.load(shortened)["y"].tolist() == [30] and shortened.name in errors


def test_a_long_recording_gives_each_window_in_order(inputs):
    samples = np.random.default_rng(0).integers(-999, 999, 600_000)
    saved(inputs / "long", recording(samples))
    saved(inputs / "short.wav", recording(samples[:5]))
    errors = litesplit(*run(scaler(shape=(1, 16000)), inputs), "--hop", 0.25, "--top-k", 1, "--batch-size", 3).stderr
    assert "For 2 file(s): The model states no sample rate" in errors
    wanted = np.lib.stride_tricks.sliding_window_view(samples / 16384, 16000)[::4000]
    assert np.array_equal(np.load(result(inputs, "long.npz"))["y"], wanted[:, None])
    top = json.loads(result(inputs, "long.json").read_text())["y"]
    assert [ranking[0]["index"] for ranking in top] == wanted.argmax(1).tolist()
    assert np.load(result(inputs, "short.wav.npz"))["y"].shape == (1, 16000)


def test_a_killed_run_resumes(inputs):
    for n in range(2000):
        saved(inputs / f"{n}.npy", npy(np.float32([n, 0])))
    command = [*run(scaler(), inputs), "--batch-size", "1"]
    with subprocess.Popen([*LITESPLIT, *command], cwd=ROOT) as process:
        wait_for(lambda: any(result(inputs, "").glob("*.npz")))
        process.send_signal(signal.SIGKILL)
    done = len(list(result(inputs, "").glob("*.npz")))
    assert f"{done:,} already done" in litesplit(*command).stderr
    assert [np.load(result(inputs, f"{n}.npy.npz"))["y"][0, 0] for n in range(2000)] == list(range(0, 4000, 2))


def test_what_is_missing_is_named(inputs):
    assert "no image" in litesplit(*run(scaler(), inputs), status=1).stderr
    assert "--signature" in litesplit(*run(accumulator(), inputs), status=1).stderr
    saved(inputs / "1.npy", npy(np.float32([1, 2])))
    assert "only to images" in litesplit(*run(scaler(), inputs), "--mean", 0, "--std", 255, status=1).stderr
    litesplit(*run(b"no model", inputs), status=3)


def test_the_manifest_has_the_defaults_so_other_ones_are_refused(inputs):
    saved(inputs / "a.png", picture(np.zeros((8, 8, 3))))
    command = *run(scaler(shape=(1, 4, 4, 3)), inputs), "--mean", 0, "--std", 255
    in_process(*command)
    manifest = json.loads((inputs.parent / "out" / "litesplit-run.json").read_text())
    assert [manifest[name] for name in ("resize", "antialias", "half_pixel")] == ["stretch", False, True]
    assert "1 already done" in in_process(*command, "--resize", "stretch", "--half-pixel").stderr
    assert "other settings (antialias false)" in in_process(*command, "--antialias", status=1).stderr
