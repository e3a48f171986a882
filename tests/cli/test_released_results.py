"""What the release 40c01df wrote for `card/day1/DCIM`, in a folder that has since moved. Never edit those files."""

import shutil
from pathlib import Path

import pytest

from tests.cli.test_spellings import BLUE, GREEN, RED, drawings, paint, predict, results, rows, run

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
    Path("out/.litesplit/results.names").unlink()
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
