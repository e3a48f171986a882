import json
from dataclasses import fields
from pathlib import Path

import pytest

from litesplit.bulk.sinks.jsonl import JsonLinesEncoder
from litesplit.bulk.sinks.rows import RowFile
from litesplit.engine.tasks.setting_files import SETTING_FILES
from litesplit.engine.tasks.settings import Settings, Task
from litesplit.errors import BadConfiguration
from tests.bulk.sinks import JOB, fill, holding, numbers

OUT = Path("r.jsonl")
JOURNAL = Path(".litesplit/615b91035ead2d9a.entries")


@pytest.fixture(autouse=True)
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [holding(name, number) for number, name in enumerate("abc")]


def run(*paths, runner=numbers):
    encoder = JsonLinesEncoder(task=Task.EMBEDDING, is_file=True, is_terminal=False)
    return fill(RowFile(OUT, encoder, {"model_id": "m"}, overwrite=False), *paths, runner=runner)


def killed(*paths):
    def runner(inputs):
        yield from numbers(inputs)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(*paths, runner=runner)


def rows():
    return [(row["input"], *row["embedding"]) for row in map(json.loads, OUT.read_text().splitlines())]


def test_the_journal_keeps_its_stored_form(paths):
    run(paths[0])
    digest = "5feceb66ffc86f38d952786c6d696c79c2dbc239dd4e91b46729d73a27fb57e9"
    assert list(map(json.loads, JOURNAL.read_text().splitlines())) == [
        {"manifest": {"model_id": "m"}},
        {"closed": False},
        ["a", str(paths[0].resolve()), str(Path.cwd()), digest, True, 0, 32, 1510401264],
        {"closed": True},
    ]


def test_the_manifest_has_every_setting_under_its_stored_name():
    stored = {
        "task": "detection",
        "top_k": 3,
        "threshold": 0.0,
        "iou": 0.5,
        "labels": ["cat"],
        "mean": [0.0],
        "std": [255.0],
        "resize": "crop",
        "antialias": False,
        "half_pixel": False,
        "sample_rate": 8000,
        "hop": 0.5,
        "scores": "sigmoid",
        "white": 4095.0,
        "anchors": [8, 16],
        "vocabulary": ["<PAD>"],
        "lines": True,
        "track": False,
    }
    assert len(stored) == len(fields(Settings)), "a new setting belongs in the manifest"
    manifest = JOB.manifest(Settings(**stored))
    assert list(manifest) == ["model_id", "signature", "target", "precision", *stored]
    assert {name: manifest[name] for name in stored} == stored | {name: manifest[name] for name in SETTING_FILES}
    assert all(manifest != JOB.manifest(Settings(**stored | {name: ["dog"]})) for name in SETTING_FILES)


@pytest.mark.parametrize("cut", [OUT, JOURNAL], ids=["file", "journal"])
def test_an_input_whose_end_a_power_cut_took_runs_again(paths, cut):
    killed(*paths)
    cut.write_bytes(cut.read_bytes()[:-5])
    assert run(*paths) == ["already done", "already done", "done"]
    assert rows() == [("a", 0), ("b", 1), ("c", 2)]


def test_a_kill_between_tidying_the_file_and_its_journal_loses_nothing(paths):
    run(*paths)
    killed(holding("a", 7))
    untidy = JOURNAL.read_bytes()
    run()
    JOURNAL.write_bytes(untidy)
    assert run(*paths) == ["already done"] * 3
    assert rows() == [("b", 1), ("c", 2), ("a", 7)]


@pytest.mark.parametrize("end", [run, killed])
def test_an_edited_row_is_kept(paths, end):
    end(*paths)
    OUT.write_text(edited := OUT.read_text().replace("1.0", "9.0"))
    with pytest.raises(BadConfiguration, match="has been edited"):
        run(*paths)
    assert OUT.read_text() == edited


def test_a_second_run_on_the_file_is_refused(paths):
    def runner(inputs):
        with pytest.raises(BadConfiguration, match="Another run is writing"):
            run(*paths)
        return numbers(inputs)

    assert run(*paths, runner=runner) == ["done"] * 3 and len(rows()) == 3
