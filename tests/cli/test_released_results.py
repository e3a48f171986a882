"""What earlier releases wrote, in folders that have since moved. Never edit those files.

`released_project`, for `card/day1/DCIM`, `released_texts` and `released_defaults` are of 0.2.0. `released_run` is of
0.1.0.
"""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cli.command import saved
from tests.cli.in_process import in_process
from tests.cli.test_predict import PIXELS, lines
from tests.cli.test_spellings import BLUE, GREEN, RED, drawings, paint, predict, results, rows, run
from tests.files import npy, picture

RELEASED = {"DCIM/1.png": RED, "DCIM/2.png": GREEN, "DCIM/3.png": BLUE}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released_project"), tmp_path / "project"))


@pytest.mark.parametrize("inputs", ["card/day1/DCIM", "card/day1", "card/day1/DCIM/2.png", "renamed"])
def test_they_resume_unchanged_by_any_spelling(inputs):
    if inputs == "renamed":
        Path("card/day1/DCIM").rename(inputs)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.suffix in (".csv", ".png", ".npz")}
    for command in predict, run:
        assert "Files: 0 done" in command(inputs)
    assert {path: path.read_bytes() for path in before} == before
    assert rows() == drawings() == results() == RELEASED


def test_a_copy_of_a_project_resumes_while_the_original_is_there(tmp_path, monkeypatch):
    shutil.rmtree("out")
    run("card/day1/DCIM")
    # The release wrote the same, but for this record.
    Path("out/.litesplit/results.entries").unlink()
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "copy"))
    assert "0 done, 3 already done" in run("card/day1")


def test_another_file_of_a_name_is_kept_apart_and_the_doubt_is_named():
    assert "do not say where their files are" in predict("card/day2/DCIM")
    assert "before it was moved and edited" in run("card/day2/DCIM", status=1)
    assert "0 done, 4 already done" in predict("card")
    assert "1 done, 3 already done" in run("card")
    assert rows() == drawings() == RELEASED | {"day2/DCIM/1.png": BLUE}
    assert results() == RELEASED | {"card/day2/DCIM/1.png": BLUE}


def test_an_edit_among_unchanged_files_replaces_its_result():
    paint("card/day1/DCIM/1.png", GREEN)
    for command in predict, run:
        assert "count as edited" in command("card/day1/DCIM")
    assert rows() == drawings() == results() == RELEASED | {"DCIM/1.png": GREEN}


def test_an_absent_input_keeps_its_row():
    Path("card").rename("away")
    predict("card/day1/DCIM", "card/day1/DCIM/1.png", status=1)
    assert rows() == RELEASED


def test_rows_that_the_release_doubled_are_kept_and_named_and_its_error_of_a_folder_goes():
    paint("later/a.png", RED)
    assert "under a second name" in predict("card/day1", "later", out="twice.csv")
    assert rows("twice.csv") == RELEASED | {f"day1/{name}": x for name, x in RELEASED.items()} | {"later/a.png": RED}


def test_drawings_with_no_file_of_results_are_known_by_their_bytes():
    # They are drawn anew, since another Pillow may encode them otherwise.
    predict("card/day1/DCIM", "--overwrite", out=None)
    shutil.rmtree("drawn/.litesplit")
    predict("card/day1", out=None)
    assert drawings() == RELEASED


def test_new_pictures_are_resized_as_the_release_did_and_the_run_says_so():
    saved(Path("card/day1/DCIM/4.png"), picture(np.random.default_rng(0).integers(0, 256, (40, 60, 3))))
    errors = run("card/day1/DCIM")
    assert "1 done, 3 already done" in errors and "--antialias --resize stretch" in errors
    for flag, is_alike in ("--antialias", True), ("--no-antialias", False):
        in_process(
            "run", "model", "card/day1/DCIM", *PIXELS, "--target", "torch", flag, "-o", folder := flag.strip("-")
        )
        (resumed,), (fresh,) = (np.load(f"{each}/DCIM/4.png.npz").values() for each in ("out", folder))
        assert np.array_equal(resumed, fresh) == is_alike
    assert "other settings" in run("card/day1/DCIM", "--no-antialias", status=1)
    assert "0 done, 4 already done" in run("card/day1/DCIM", "--antialias")


def test_a_result_of_the_first_release_is_kept_and_reported_until_it_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released_run"), tmp_path / "first"))
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    saved(Path("in/3.npy"), npy(np.float32([3, 1])))
    command = "run", "model", "in", "-o", "out", "--top-k", 1
    errors = in_process(*command, status=1).stderr
    assert "1 done, 3 failed" in errors and errors.count("does not say which input") == 3
    assert {path: path.read_bytes() for path in before} == before
    assert "3 done, 1 already done" in in_process(*command, "--overwrite").stderr


def test_the_results_of_texts_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released_texts"), tmp_path / "texts"))
    texts = "--text", "good day", "--text", "=bad", "--task", "classification", "-o", "texts.jsonl"
    assert "1 done, 1 already done" in in_process("predict", "text_model", *texts).stderr
    assert [each["input"] for each in lines(Path("texts.jsonl").read_text())] == ["good day", "=bad"]


def test_results_go_on_with_the_threshold_and_the_columns_that_they_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released_defaults"), tmp_path / "defaults"))
    paint("photos/b.png", RED)
    boxes = "predict", "detector", "photos", *PIXELS, "-o", "boxes.jsonl"
    for wanted in "1 done, 1 already done", "0 done, 2 already done":
        errors = in_process(*boxes).stderr
        assert wanted in errors and "begun with no threshold" in errors
    assert [len(each["detections"]) for each in lines(Path("boxes.jsonl").read_text())] == [2, 2]
    in_process(*boxes, "--overwrite")
    assert [len(each["detections"]) for each in lines(Path("boxes.jsonl").read_text())] == [1, 1]

    texts = "predict", "text_model", "--text", "good", "--text", "good " * 9, "-o", "texts.csv"
    errors = in_process(*texts).stderr
    assert "1 done, 1 already done" in errors and "only its start was read" in errors
    assert [len(row) for row in csv.reader(Path("texts.csv").read_text().splitlines())] == [3] * 3
