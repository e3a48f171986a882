import io
import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from litesplit.bulk.sinks.npz import NpzFolder
from litesplit.bulk.sinks.sink import name_before
from litesplit.errors import BadConfiguration
from tests.bulk.sinks import Statuses, fill, holding, numbers
from tests.cli.command import saved

OUT = Path("out")
DONE, ALREADY_DONE = ["done"], ["already done"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OUT.mkdir()


def run(*paths, overwrite=False, runner=numbers, **settings):
    return fill(NpzFolder(OUT, {"model_id": "m"} | settings, overwrite, Statuses()), *paths, runner=runner)


def arrays(value):
    np.savez(packed := io.BytesIO(), y=np.float32([value]))
    return packed.getvalue()


def stored(name="a"):
    with np.load(OUT / f"{name}.npz") as result:
        return result["y"].item()


def test_runs_at_once_keep_each_result_with_its_input():
    paths = [holding(f"in/{n}", n) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda first: run(*paths[first::4]), range(4))) == [DONE * 50] * 4
    assert [stored(n) for n in range(200)] == list(range(200))
    assert len(list(OUT.iterdir())) == 202 and run(*paths) == ALREADY_DONE * 200


def test_the_bytes_decide_what_is_done_and_only_an_edit_replaces_a_result():
    assert run(holding("mv/a", 1)) == DONE
    assert run(holding("copy/mv/a", 1)) == run(Path("mv/a")) == ALREADY_DONE
    assert f"another file, {Path('mv/a').resolve()}" in run(holding("new/mv/a", 2))[0] and stored() == 1
    assert run(holding("mv/a", 2)) == DONE and stored() == 2
    assert run(holding("new/mv/a", 3), overwrite=True) == DONE and stored() == 3


def meanwhile(action):
    """A runner that lets another run act between the look at an input and the writing of its result."""

    def runner(inputs):
        parts = list(numbers(inputs))
        action()
        return iter(parts)

    return runner


def test_a_result_that_another_run_writes_meanwhile_is_kept():
    (problem,) = run(holding("x/a", 1), runner=meanwhile(lambda: run(holding("y/a", 2))))
    assert "another file" in problem and stored() == 2


def test_of_two_runs_that_begin_with_different_settings_only_one_writes():
    with pytest.raises(BadConfiguration, match="another model"):
        run(holding("b", 2), runner=meanwhile(lambda: run(holding("a", 1), model_id="other")))
    assert [path.name for path in OUT.glob("*.npz")] == ["a.npz"]


def test_a_result_knows_its_model_and_input_without_the_manifest_or_the_journal():
    run(path := holding("a", 1))
    with zipfile.ZipFile(OUT / "a.npz") as result:
        assert json.loads(result.comment) == {
            "run_sha256": sha256((OUT / "litesplit-run.json").read_bytes()).hexdigest(),
            "input_sha256": sha256(b"1").hexdigest(),
            "input_path": str(path.resolve()),
        }
    shutil.rmtree(OUT / ".litesplit")
    assert run(path) == ALREADY_DONE
    (OUT / "litesplit-run.json").unlink()
    assert "another model" in run(path, model_id="other")[0]


@pytest.mark.parametrize("content", [b"", arrays(1)[:40]], ids=["empty", "cut"])
@pytest.mark.parametrize("is_in_journal", [False, True])
def test_what_a_power_cut_left_is_made_again(content, is_in_journal):
    run(*[holding("a", 1)] * is_in_journal)
    saved(OUT / "a.npz", content)
    assert run(holding("a", 1)) == DONE and stored() == 1


@pytest.mark.parametrize(
    ("name", "content"), [("a.npz", b"notes"), ("a.npz", arrays(1)), ("a.json", b'{"gps": 1}')], ids=range(3)
)
def test_a_file_of_the_users_is_kept_unless_it_is_to_be_overwritten(name, content):
    saved(OUT / name, content)
    assert name in run(path := holding("a", 1), top_k=1)[0] and (OUT / name).read_bytes() == content
    assert run(path, top_k=1, overwrite=True) == DONE and (OUT / name).read_bytes() != content


def test_a_lost_ranking_is_made_again():
    run(path := holding("a", 1), top_k=1)
    (OUT / "a.json").unlink()
    assert [run(path, top_k=1), run(path, top_k=1)] == [DONE, ALREADY_DONE]


def test_only_a_name_that_does_not_fit_is_shortened():
    name = "in/" + "a" * 251
    assert name_before(name, ".npz") == name
    shortened = {name_before(name[:-1] + last, ".json") for last in "ab"}
    assert len(shortened) == 2 and all(len(each) < 250 for each in shortened)
