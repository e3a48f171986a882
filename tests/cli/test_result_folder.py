import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from litesplit.bulk.inputs import Input
from litesplit.bulk.result_folder import ConflictError, ResultFolder, result_name
from litesplit.errors import BadConfiguration
from tests.cli.command import litesplit, saved
from tests.files import npy

RELEASED = Path(__file__).parent / "released_run"


def opened(out, overwrite=False, **settings):
    folder = ResultFolder(out, {"model_id": "m", "top_k": 0} | settings, overwrite)
    folder.begin()
    return folder


def arrays(value):
    np.savez(packed := io.BytesIO(), y=np.float32([value]))
    return packed.getvalue()


def save(folder, path, value, name="a", **more):
    """Save `value` as the result of an input that holds it."""
    file = Input(name, Path("/nowhere", path), f"/nowhere/{path}")
    return folder.save(file, folder.origin(file, b"%d" % value), more | {".npz": arrays(value)})[1]


def is_done(folder, path, value):
    file = Input("a", Path("/nowhere", path), f"/nowhere/{path}")
    return folder.done_as(file, folder.origin(file, b"%d" % value)) == "a"


def stored(out, name="a"):
    with np.load(out / f"{name}.npz") as result:
        return result["y"].item()


def test_runs_at_once_keep_each_result_with_its_input(tmp_path):
    def run(first):
        folder = opened(tmp_path)
        return all(save(folder, f"in/{n}", n, f"in/{n}") for n in range(first, 200, 4))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(4)))
    assert [stored(tmp_path, f"in/{n}") for n in range(200)] == list(range(200))
    assert len(list((tmp_path / "in").iterdir())) == 200


def test_the_bytes_decide_what_is_done_and_only_an_edit_replaces_a_result(tmp_path):
    save(folder := opened(tmp_path), "mv/a", 1)
    assert is_done(folder, "moved/mv/a", 1) and is_done(folder, "mv/a", 1) and not is_done(folder, "mv/a", 2)
    for attempt in is_done, save:
        with pytest.raises(ConflictError, match=r"another file, .*mv.a"):
            attempt(folder, "new/mv/a", 2)
    assert stored(tmp_path) == 1
    assert save(folder, "mv/a", 2) and stored(tmp_path) == 2
    assert save(opened(tmp_path, overwrite=True), "new/mv/a", 3) and stored(tmp_path) == 3


def test_of_two_runs_that_begin_with_different_settings_only_one_writes(tmp_path):
    first, second = opened(tmp_path), opened(tmp_path, model_id="other")
    save(first, "a", 1)
    with pytest.raises(BadConfiguration, match="another model"):
        save(second, "b", 2, "b")


def test_a_result_knows_its_model_without_the_manifest(tmp_path):
    save(opened(tmp_path), "a", 1)
    (tmp_path / "litesplit-run.json").unlink()
    with pytest.raises(ConflictError, match="another model"):
        is_done(opened(tmp_path, model_id="other"), "a", 1)


@pytest.mark.parametrize("content", [b"", arrays(1)[:40]], ids=["empty", "cut"])
def test_what_a_power_cut_left_is_made_again(tmp_path, content):
    saved(tmp_path / "a.npz", content)
    assert not is_done(folder := opened(tmp_path), "a", 1)
    assert save(folder, "a", 1) and stored(tmp_path) == 1


@pytest.mark.parametrize(
    ("name", "content"), [("a.npz", b"notes"), ("a.npz", arrays(2)), ("a.json", b'{"gps": 1}')], ids=range(3)
)
def test_a_file_of_the_users_is_kept(tmp_path, name, content):
    saved(tmp_path / name, content)
    with pytest.raises(ConflictError, match=name):
        save(opened(tmp_path, top_k=1), "a", 1, **{".json": b'{"y": []}'})
    assert (tmp_path / name).read_bytes() == content


def test_a_result_with_no_origin_is_checked_once_and_a_lost_ranking_is_made_again(tmp_path):
    saved(tmp_path / "a.npz", arrays(1))
    folder, ranking = opened(tmp_path, top_k=1), {".json": b'{"y": []}'}
    for _ in range(2):
        assert not is_done(folder, "a", 1)
        assert not save(folder, "a", 1, **ranking)
        assert is_done(folder, "a", 1) and not is_done(folder, "a", 2)
        (tmp_path / "a.json").unlink()


def test_only_a_name_that_does_not_fit_is_shortened():
    name = "in/" + "a" * 251
    assert result_name(name, has_ranking=False) == name
    shortened = {result_name(name[:-1] + last, has_ranking=True) for last in "ab"}
    assert len(shortened) == 2 and all(len(each) < 250 for each in shortened)


def test_a_folder_of_the_first_release_resumes_unchanged(tmp_path):
    work = shutil.copytree(RELEASED, tmp_path / "work")
    before = {path: path.read_bytes() for path in (work / "out").rglob("*.*")}
    saved(work / "in" / "2.npy", npy(np.float32([7, 7])))
    saved(work / "in" / "3.npy", npy(np.float32([3, 1])))
    errors = litesplit("run", work / "model", work / "in", "-o", work / "out", "--top-k", 1, status=1).stderr
    assert "1 done, 2 already done, 1 failed" in errors and "2.npy.npz does not say which input" in errors
    assert {path: path.read_bytes() for path in before} == before
