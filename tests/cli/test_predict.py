import csv
import io
import json
import os
import pty
import signal
import subprocess

import numpy as np
import pytest
import soundfile
from PIL import Image

from benchmarks.models import FOLDER
from litesplit.engine.tflite.builder import GraphBuilder
from tests.cli.command import saved
from tests.cli.in_process import in_process
from tests.files import HEIC, npy, picture, recording
from tests.graphs import packed, scaler
from tests.shared_models import needs_models
from tests.task_models import WORDS, word_lookups
from tools.local_server import LITESPLIT, ROOT, wait_for

RED, GREEN, BLUE = (np.full((6, 10, 3), colour) for colour in np.eye(3) * 255)
PIXELS = "--mean", 0, "--std", 255


def colour_classifier():
    """The classes are red, green and blue."""
    net = GraphBuilder()
    means = net.op("MEAN", net.input((1, 4, 4, 3)), net.constant([1, 2], "int32"), shape=(1, 3))
    return packed(net.graph(net.op("SOFTMAX", means, beta=1.0)))


def loudness_classifier():
    """Class 0 scores the mean of 8,000 samples, and class 1 its negative."""
    net = GraphBuilder()
    mean = net.op("MEAN", net.input((1, 8000)), net.constant([1], "int32"), shape=(1, 1), keep_dims=True)
    return packed(net.graph(net.op("MUL", mean, net.constant([[1.0, -1.0]]), shape=(1, 2))))


def text_classifier():
    """Class 0 is the text "good day", and class 1 "=bad"."""
    net = GraphBuilder()
    words = net.constant(np.array([b"good day", b"=bad"], object), "string")
    equal = net.op("EQUAL", net.input((1,), "string"), words, shape=(2,), dtype="bool")
    return packed(net.graph(net.op("CAST", equal, dtype="float32")))


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "mes photos" / "deep").mkdir(parents=True)
    return tmp_path / "mes photos"


@pytest.fixture
def predict(tmp_path):
    def call(content, *arguments, status=0):
        result = in_process("predict", saved(tmp_path / "m.tflite", content), *arguments, status=status)
        assert "For " not in result.stderr, result.stderr
        return result

    return call


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def best(text):
    return {each["input"].partition("/")[2]: each.get("code") or each["classes"][0]["index"] for each in lines(text)}


def test_content_decides_what_is_an_input_and_the_rest_is_named(predict, photos):
    saved(photos / "a.jfif", picture(RED, "JPEG"))
    saved(photos / "deep" / "scan", picture(GREEN))
    saved(photos / "misnamed.txt", picture(BLUE))
    saved(photos / "IMG_1.HEIC", HEIC)
    saved(photos / os.fsdecode(b"caf\xe9.png"), picture(RED))
    saved(photos / "cut.jpg", b"\xff\xd8\xff")
    saved(photos / "notes.txt", b"hello")
    saved(photos / "song", recording([1, 2]))
    saved(photos / "._a.jfif", b"")
    result = predict(colour_classifier(), photos, photos / "gone.png", *PIXELS, "--batch-size", 2, status=1)
    found = best(result.stdout)
    assert found.pop("IMG_1.HEIC") in (0, 2)
    assert list(found.items()) == [
        ("a.jfif", 0),
        ("caf\\udce9.png", 0),
        ("cut.jpg", "unreadable_file"),
        ("deep/scan", 1),
        ("misnamed.txt", 2),
        ("", "unreadable_file"),
    ]
    assert "5 done, 2 failed, 2 of other kinds passed over, 1 hidden" in result.stderr
    assert all(f"{name}: Skipped" in result.stderr for name in ("notes.txt", "song", "._a.jfif"))


def test_csv_keeps_formulas_as_text(predict, tmp_path):
    labels = saved(tmp_path / "labels.txt", '\ufeff=1+1\r\n@vert, "clair"\r\nbleu é\r\n'.encode())
    photo, out = saved(tmp_path / "=cmd.png", picture(RED)), tmp_path / "new" / "out.CSV"
    predict(colour_classifier(), photo, *PIXELS, "--labels", labels, "-o", out)
    assert out.read_bytes().startswith("\ufeffinput,".encode())
    rows = list(csv.DictReader(io.StringIO(out.read_text("utf-8-sig"))))
    assert [row["label"] for row in rows] == ["'=1+1", '\'@vert, "clair"', "bleu é"]
    assert {row["input"] for row in rows} == {"'=cmd.png"}
    assert float(rows[0]["score"]) == pytest.approx(np.e / (np.e + 2))


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_a_long_recording_gives_each_window_with_its_times(predict, photos, kind):
    """Second n holds the level n / 100, under noise that keeps the file large enough to be read from disk in blocks."""
    levels = np.arange(30).repeat(32000) / 100
    soundfile.write(photos / "long", levels + np.random.default_rng(0).normal(0, 0.02, len(levels)), 32000, format=kind)
    assert (photos / "long").stat().st_size > 1 << 20
    saved(photos / "short.wav", recording([-8192] * 4000, 8000))
    settings = loudness_classifier(), photos, "--task", "classification", "--hop", 0.5
    *windows, short = lines(predict(*settings, "--sample-rate", 8000).stdout)
    assert [(each["start"], each["end"]) for each in windows] == [(n / 2, n / 2 + 1) for n in range(59)]
    assert {each["input"] for each in windows} == {"mes photos/long"}
    assert [each["classes"][0]["score"] for each in windows] == pytest.approx(np.arange(59) / 200, abs=1e-3)
    assert (short["end"], short["classes"][0]) == (0.5, {"index": 1, "label": None, "score": 0.125})
    assert "set sample_rate" in predict(*settings, status=1).stderr


def test_resuming_runs_what_is_new_edited_or_failed(predict, photos, tmp_path):
    for name, content in {"a": picture(RED), "b": picture(RED), "c": b""}.items():
        saved(photos / f"{name}.png", content)
    command = colour_classifier(), photos, *PIXELS, "-o", (out := photos / "results.jsonl")
    predict(*command, status=1)
    for name in "bcd":
        saved(photos / f"{name}.png", picture(BLUE))
    assert "Files: 3 done, 1 already done." in predict(*command).stderr
    before = out.read_text()
    assert best(before) == {"a.png": 0, "b.png": 2, "c.png": 2, "d.png": 2} and len(lines(before)) == 4
    assert "0 done" in predict(*command, "--top-k", 5, "--no-antialias").stderr
    assert "other settings (top_k 5)" in predict(*command, "--top-k", 1, status=1).stderr and out.read_text() == before
    assert "4 done" in predict(*command, "--draw", tmp_path / "drawn").stderr
    assert "0 done" in predict(*command, "--draw", tmp_path / "drawn").stderr
    out.write_text(edited := f"{before}my note\n")
    assert "has been edited" in predict(*command, status=1).stderr and out.read_text() == edited
    assert "4 done" in predict(*command, "--overwrite").stderr


def test_a_file_that_predict_did_not_write_is_kept(predict, tmp_path):
    photo, out = saved(tmp_path / "a.png", picture(RED)), saved(tmp_path / "mine.csv", b"mine")
    assert "--overwrite" in predict(colour_classifier(), photo, *PIXELS, "-o", out, status=1).stderr
    assert out.read_bytes() == b"mine"


def test_a_run_shows_a_bar_on_a_terminal_and_resumes_after_a_kill(predict, photos, tmp_path):
    for n in range(400):
        saved(photos / f"{n:03}.png", picture((RED, GREEN, BLUE)[n % 3]))
    # The run waits at this pipe, which nothing writes to, so it cannot finish before it is killed.
    (waiting, unwritten), (screen, terminal), out = os.pipe(), pty.openpty(), tmp_path / "out.jsonl"
    arguments, model = (*PIXELS, "-o", out), saved(tmp_path / "m.tflite", colour_classifier())
    command = [*LITESPLIT, *map(str, ("predict", model, photos, f"/dev/fd/{waiting}", *arguments))]
    shown = bytearray()
    os.set_blocking(screen, False)

    def is_under_way():
        with open(screen, "rb", 0, closefd=False) as file:
            shown.extend(file.read(1 << 16) or b"")
        return b"/401" in shown and out.exists() and out.stat().st_size > 10_000

    environment = os.environ | {"TERM": "xterm", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=ROOT, stderr=terminal, pass_fds=[waiting], env=environment) as process:
        try:
            wait_for(is_under_way)
        finally:
            process.send_signal(signal.SIGKILL)
    for descriptor in waiting, unwritten, screen, terminal:
        os.close(descriptor)
    with out.open("ab") as file:
        file.write(b'{"input":"half a li')
    assert "already done" in predict(colour_classifier(), photos, *arguments).stderr
    assert [each["classes"][0]["index"] for each in lines(out.read_text())] == [n % 3 for n in range(400)]


def test_a_mask_is_drawn_at_the_size_of_its_picture(predict, photos, tmp_path):
    saved(photos / "deep" / "flag.png", picture(np.concatenate([RED, BLUE], 1).repeat(20, 0).repeat(20, 1)))
    arguments = photos, *PIXELS, "--task", "segmentation", "--resize", "letterbox", "--draw", tmp_path / "drawn"
    predict(scaler(shape=(1, 40, 40, 3)), *arguments)
    folder = tmp_path / "drawn" / "mes photos" / "deep"
    assert np.array_equal(Image.open(folder / "flag.png.mask.png"), np.tile(np.repeat([0, 2], 200), (120, 1)))
    drawn = Image.open(folder / "flag.png.png")
    assert drawn.getpixel((150, 100)) == (255, 0, 0) and drawn.getpixel((300, 100)) != (0, 0, 255)


def test_pictures_as_results_need_a_folder_beside_csv(predict, tmp_path):
    photo = saved(tmp_path / "a.png", picture(GREEN))
    command = scaler(1.0, (1, 8, 8, 3)), photo, *PIXELS, "--task", "image", "--format", "csv"
    assert "add --draw" in predict(*command, status=1).stderr
    predict(*command, "--draw", tmp_path / "drawn")
    assert Image.open(tmp_path / "drawn" / "a.png.png").getcolors() == [(64, (0, 255, 0))]


def test_texts_come_from_arguments_and_files(predict, tmp_path):
    model = text_classifier()
    inputs = (
        saved(tmp_path / "review", "=bad".encode("utf-16")),
        "--text",
        "good day",
        "--text",
        "=bad",
        "--text",
        "=bad",
    )
    results = lines(predict(model, *inputs, "--task", "classification").stdout)
    wanted = [("good day", 0), ("=bad", 1), ("=bad", 1), ("review", 1)]
    assert [(each["input"], each["classes"][0]["index"]) for each in results] == wanted


def test_an_argument_is_always_a_file_and_one_that_is_no_text_fails_with_the_cause(predict, photos):
    saved(photos / "old", "caf\xe9".encode("latin-1"))
    saved(photos / "windows", "good day".encode("utf-8-sig"))
    result = predict(text_classifier(), photos, "good day", "--task", "classification", status=1)
    old, windows, absent = lines(result.stdout)
    assert "not in UTF-8" in old["error"] and "No such file" in absent["error"] and windows["classes"][0]["score"] == 1


def test_a_further_input_is_given_once_for_all_files(predict, tmp_path):
    net = GraphBuilder()
    model = packed(net.graph(net.op("ADD", net.input((1, 2), name="x"), net.input((1, 2), name="shift"))))
    shift, x = (saved(tmp_path / f"{n}.npy", npy(np.float32([[n, 2 * n]]))) for n in (1, 10))
    (result,) = lines(predict(model, x, "--array", f"shift={shift}", "--task", "embedding").stdout)
    assert result["embedding"] == [11, 22]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((), 1, "give mean and std"),
        ((*PIXELS, "--text", "hello"), 1, "takes no text"),
        ((*PIXELS, "--task", "keypoints"), 1, "set task to classification"),
        ((*PIXELS, "--task", "embedding", "--draw", "drawn"), 1, "leave out --draw"),
        ((*PIXELS, "--labels", "two.txt"), 1, "2 entries"),
        ((*PIXELS, "--labels", "gone.txt"), 1, "gone.txt"),
        ((*PIXELS, "-o", "a.png/out"), 1, "Cannot write"),
        ((*PIXELS, "--iou", 2), 2, "iou"),
        ((*PIXELS, "--hop", 0), 2, "hop"),
        ((*PIXELS, "--format", "json"), 2, "jsonl"),
    ],
)
def test_a_fault_that_every_file_would_meet_is_said_once(predict, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "two.txt", b"red\ngreen\n")
    inputs = (saved(tmp_path / f"{name}.png", picture(RED)) for name in "ab")
    result = predict(colour_classifier(), *inputs, *arguments, status=status)
    assert result.stderr.count(message) == 1 and not result.stdout


@needs_models
def test_a_photo_gives_labelled_boxes_and_a_drawing_of_them(predict, tmp_path):
    model = (FOLDER / "public" / "ssd_mobilenet_v1_uint8.tflite").read_bytes()
    arguments = "--threshold", 0.6, "--format", "csv", "--draw", tmp_path, "--target", "cpu"
    person, tie = csv.DictReader(
        io.StringIO(predict(model, photo := FOLDER / "inputs/grace_hopper.bmp", *arguments).stdout)
    )
    assert (person["label"], tie["label"]) == ("person", "tie")
    assert float(person["score"]) == pytest.approx(0.71, abs=0.03)
    x, y, width, height = (int(tie[name]) for name in ("x", "y", "width", "height"))
    changed = (np.asarray(Image.open(tmp_path / "grace_hopper.bmp.png")) != np.asarray(Image.open(photo))).any(2)
    assert changed[y + height, x : x + width].all() and not changed[y + 5 : y + height - 5, x + 5 : x + width - 5].any()


def test_each_line_of_a_file_is_a_row_and_a_cut_one_is_marked(tmp_path):
    model, words = saved(tmp_path / "m", word_lookups("ids")), saved(tmp_path / "words", WORDS)
    reviews = saved(tmp_path / "reviews.txt", ("good\r\n\r\n=it's " + "good " * 5).encode("utf-8-sig"))
    command = "predict", model, reviews, "--task", "classification", "--top-k", 1, "--lines", "--format", "csv"
    assert "as vocabulary" in in_process(*command, status=1).stderr
    result = in_process(*command, "--vocabulary", words)
    rows = [(x["line"], x["text"][:6], x["truncated"], x["score"]) for x in csv.DictReader(io.StringIO(result.stdout))]
    assert rows == [("1", "good", "", "3.0"), ("2", "", "", "1.0"), ("3", "'=it's", "True", "4.0")]
    assert "only its start was read" in result.stderr


def test_logits_take_a_threshold_once_their_activation_is_given(predict, tmp_path):
    sound = saved(tmp_path / "a.wav", recording([16384] * 8000))
    command = loudness_classifier(), sound, "--task", "classification", "--sample-rate", 16000, "--threshold", 0.6
    assert "sigmoid" in predict(*command, status=1).stderr
    (result,) = lines(predict(*command, "--scores", "sigmoid").stdout)
    assert [each["score"] for each in result["classes"]] == pytest.approx([0.622], abs=1e-3)


def test_a_picture_for_which_memory_runs_out_fails_alone(predict, photos, monkeypatch):
    new = Image.core.new

    def limited(mode, size):
        if size[0] > 1000:
            raise MemoryError
        return new(mode, size)

    for name, pixels in ("a.png", RED), ("b.jpg", np.zeros((8, 2000, 3))), ("c.png", BLUE):
        saved(photos / name, picture(pixels, "JPEG" if name == "b.jpg" else "PNG"))
    monkeypatch.setattr(Image.core, "new", limited)
    assert best(predict(colour_classifier(), photos, *PIXELS, status=1).stdout) == {
        "a.png": 0,
        "b.jpg": "too_large",
        "c.png": 2,
    }


def test_a_scaling_that_an_array_passes_by_is_noted(tmp_path):
    array = saved(tmp_path / "a.npy", npy(np.ones((1, 4, 4, 3), np.float32)))
    result = in_process("predict", saved(tmp_path / "m", colour_classifier()), array, *PIXELS)
    assert "mean and std apply only to images" in result.stderr
