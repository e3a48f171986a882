"""Each file has one row, drawing and result, however it is given from one run to the next."""

import csv
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli.command import saved
from tests.cli.in_process import in_process
from tests.cli.test_predict import PIXELS, colour_classifier, lines, loudness_classifier, text_classifier
from tests.files import picture, recording

RED, GREEN, BLUE = range(3)
DAY_1 = {"DCIM/1.png": RED, "DCIM/2.png": GREEN}


def paint(path, colour, kind="PNG"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    saved(Path(path), picture(np.full((40, 60, 3), np.eye(3)[colour] * 255), kind))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    saved(project / "model", colour_classifier())
    for path, colour in {"day1/DCIM/1.png": RED, "day1/DCIM/2.png": GREEN, "day2/DCIM/1.png": BLUE}.items():
        paint(f"card/{path}", colour)
    return project


def predict(*inputs, root=Path(), out="r.csv", status=0):
    outputs = "--draw", root / "drawn", *(("-o", root / out) if out else ())
    return in_process("predict", root / "model", *inputs, *PIXELS, "--top-k", 1, *outputs, status=status).stderr


def run(*inputs, root=Path(), status=0):
    return in_process("run", root / "model", *inputs, *PIXELS, "-o", root / "out", status=status).stderr


def rows(path="r.csv"):
    with Path(path).open(encoding="utf-8-sig") as file:
        found = [(row["input"], int(row["index"]) if row["index"] else "error") for row in csv.DictReader(file)]
    assert len(dict(found)) == len(found)
    return dict(found)


def by_name(folder, pattern, read):
    found = [(path.relative_to(folder).with_suffix("").as_posix(), read(path)) for path in Path(folder).rglob(pattern)]
    assert len(dict(found)) == len(found)
    return dict(found)


def drawings():
    return by_name("drawn", "*.[pj][np]g", lambda path: np.argmax(Image.open(path).getpixel((59, 39))))


def results():
    return by_name("out", "*.npz", lambda path: next(iter(np.load(path).values())).argmax())


def spellings(project):
    Path("link").symlink_to("card/day1/DCIM")
    Path("linked.png").symlink_to("card/day1/DCIM/1.png")
    Path("card/day1/DCIM/0.png").symlink_to("2.png")
    return [
        ["card/day1"],
        ["./card/day1/DCIM/"],
        [project / "card/day1/DCIM/1.png"],
        ["link", "linked.png"],
        ["link/../DCIM"],
        ["card/day1/DCIM/2.png", "card/day1", "link/1.png"],
    ]


def test_predict_knows_a_file_by_every_spelling(project, monkeypatch):
    predict("card/day1/DCIM")
    for inputs in spellings(project):
        assert "Files: 0 done" in predict(*inputs)
    assert "The first is DCIM/1.png, as day2/DCIM/1.png" in predict("card/day2/DCIM")
    assert "0 done, 3 already done" in predict("card/day2/DCIM", "card/day1/DCIM")
    assert rows() == drawings() == DAY_1 | {"day2/DCIM/1.png": BLUE}
    paint("card/day2/DCIM/1.png", GREEN)
    monkeypatch.chdir("card")
    assert "1 done, 2 already done" in predict(".", root=Path(".."))
    monkeypatch.chdir(project)
    assert rows() == drawings() == DAY_1 | {"day2/DCIM/1.png": GREEN}


def test_run_knows_a_file_by_every_spelling(project):
    run("card/day1/DCIM")
    for inputs in spellings(project):
        assert "Files: 0 done" in run(*inputs)
    assert "another file" in run("card/day2/DCIM", status=1)
    assert "The first is day1/DCIM/1.png, as DCIM/1.png" in run("card/day2/DCIM", "card/day1/DCIM")
    paint("card/day1/DCIM/2.png", BLUE)
    assert "1 done, 2 already done" in run("card")
    assert results() == {"DCIM/1.png": RED, "DCIM/2.png": BLUE, "day2/DCIM/1.png": BLUE}


def test_files_that_differ_in_suffix_case_or_only_place_have_a_row_each():
    colours = {"a.png": RED, "a.PNG": GREEN, "A.png": BLUE, "a": GREEN, "a.mask": BLUE}
    for name, colour in colours.items():
        paint(f"x/in/{name}", colour)
    paint("y/in/a.png", RED)
    predict("x/in")
    predict("y/in")
    assert rows() == {f"in/{name}": colour for name, colour in colours.items()} | {"y/in/a.png": RED}
    assert sorted(drawings().values()) == sorted(rows().values())


def test_a_link_that_is_pointed_elsewhere_leads_to_other_files():
    for day in "day1", "day2":
        Path("latest").unlink(missing_ok=True)
        Path("latest").symlink_to(f"card/{day}/DCIM")
        predict("latest")
    assert rows() == drawings() == {"latest/1.png": RED, "latest/2.png": GREEN, "DCIM/1.png": BLUE}


def test_pipes_are_told_apart_by_their_bytes():
    for day in "day1", "day2", "day1":
        reading, writing = os.pipe()
        os.write(writing, Path(f"card/{day}/DCIM/1.png").read_bytes())
        os.close(writing)
        predict(f"/dev/fd/{reading}")
        os.close(reading)
    assert list(rows().values()) == [RED, BLUE]


@pytest.mark.parametrize("outs", [(None, None), ("a.csv", "b.csv")])
def test_drawings_are_kept_apart_with_no_common_file_of_results(outs):
    paint("drawn/DCIM/2.png.png", BLUE)
    assert "unknown origin" in predict("card/day1/DCIM", out=outs[0])
    predict("card/day2/DCIM", out=outs[1])
    paint("card/day1/DCIM/1.png", GREEN, "JPEG")
    predict("card", out=outs[1])
    assert drawings() == {"DCIM/1.png": GREEN, "DCIM/2.png": BLUE, "day1/DCIM/2.png": GREEN, "day2/DCIM/1.png": BLUE}


def test_an_input_that_is_absent_or_damaged_for_one_run_keeps_its_row():
    Path("linked.png").symlink_to("card/day2/DCIM/1.png")
    inputs = "card/day1/DCIM", "card/day1/DCIM/2.png", "linked.png"
    predict(*inputs)
    before = Path("r.csv").read_bytes()
    Path("card").rename("away")
    assert predict(*inputs, status=1).count("earlier results are kept") == 3
    Path("away").rename("card")
    Path("linked.png").rename("away")
    saved(Path("card/day1/DCIM/1.png"), b"\x89PNG")
    assert predict(*inputs, status=1).count("earlier results are kept") == 2
    assert Path("r.csv").read_bytes() == before
    paint("card/day1/DCIM/1.png", RED)
    assert "0 done, 3 already done" in predict("card")


def test_the_error_of_an_absent_input_goes_once_it_is_there():
    predict("later", "new/b.png", status=1)
    assert rows() == {"later": "error", "b.png": "error"}
    paint("later/a.png", RED)
    paint("new/b.png", BLUE)
    predict("later", "new")
    assert rows() == {"later/a.png": RED, "b.png": BLUE}


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_project_resumes_in_another_place(project, monkeypatch, move):
    paint(outside := project.parent / "outside.png", RED)
    for command in predict, run:
        command("card/day1/DCIM", "card/day2/DCIM", outside)
    (project.parent / "deep").mkdir()
    monkeypatch.chdir(move(project, project.parent / "deep" / "renamed"))
    paint("card/day2/DCIM/1.png", GREEN)
    paint(outside, BLUE)
    for command in predict, run:
        assert "2 done, 2 already done" in command("card", outside)
    wanted = {"day1/DCIM/1.png": RED, "day1/DCIM/2.png": GREEN, "day2/DCIM/1.png": GREEN, "outside.png": BLUE}
    assert rows() == drawings() == results() == wanted


def test_inputs_resume_when_they_alone_have_moved():
    for command in predict, run:
        command("card/day1/DCIM")
    Path("card/day1").rename("archive")
    for command in predict, run:
        assert "0 done, 2 already done" in command("archive/DCIM")
    paint("archive/DCIM/1.png", BLUE)
    for command in predict, run:
        assert "1 done, 1 already done" in command("archive")
    assert rows() == drawings() == results() == DAY_1 | {"DCIM/1.png": BLUE}


def test_results_that_move_beside_other_photos_stay_with_their_own():
    predict("card/day1/DCIM", out="card/day1/r.csv")
    for name in "r.csv", ".litesplit":
        Path("card/day1", name).rename(f"card/day2/{name}")
    predict("card/day2/DCIM", out="card/day2/r.csv")
    assert rows("card/day2/r.csv") == DAY_1 | {"day2/DCIM/1.png": BLUE}


def test_what_is_rewritten_keeps_its_mode_and_its_link():
    for command in predict, run:
        command("card/day1/DCIM")
    for name in "drawn/DCIM/1.png.png", "out/DCIM/1.png.npz":
        Path(name).symlink_to(Path(name).rename(Path(name).name).absolute())
    Path("link.csv").symlink_to("r.csv")
    for path in (private := [Path("r.csv"), Path("1.png.png"), Path("1.png.npz")]):
        path.chmod(0o600)
    paint("card/day1/DCIM/1.png", BLUE)
    predict("card/day1/DCIM", out="link.csv")
    run("card/day1/DCIM")
    assert rows() == drawings() == results() == DAY_1 | {"DCIM/1.png": BLUE}
    assert all(Path(name).is_symlink() for name in ("link.csv", "drawn/DCIM/1.png.png", "out/DCIM/1.png.npz"))
    journals = [path for path in Path(".litesplit").iterdir() if path.stat().st_size]
    assert {stat.S_IMODE(path.stat().st_mode) for path in private + journals} == {0o600}


def test_a_recording_keeps_all_its_rows():
    def heard(*inputs, status=0):
        settings = "--task", "classification", "--sample-rate", 8000, "-o", "r.jsonl"
        in_process("predict", saved(Path("model"), loudness_classifier()), *inputs, *settings, status=status)
        return [(each["input"], each["classes"][0]["index"]) for each in lines(Path("r.jsonl").read_text())]

    for day, level in ("day1", 8192), ("day2", -8192):
        saved(Path(f"card/{day}/a.wav"), recording([level] * 16000, 8000))
    heard("card/day1/a.wav")
    wanted = [("a.wav", 0)] * 2 + [("day2/a.wav", 1)] * 2
    assert heard("card/day2/a.wav") == heard("card") == wanted
    saved(Path("card/day1/a.wav"), b"RIFF")
    assert heard("card", status=1) == wanted


def test_a_text_and_a_file_of_that_name_have_a_row_each():
    def read(*inputs):
        in_process("predict", saved(Path("model"), text_classifier()), *inputs, "--task", "classification", "-o", "r")
        return [(each["input"], each["classes"][0]["index"]) for each in lines(Path("r").read_text())]

    saved(Path("=bad"), b"good day")
    read("=bad")
    assert read("--text", "=bad") == read("=bad", "--text", "=bad") == [("=bad", 0), ("=bad", 1)]
