"""Whatever is wrong with one model's files, the others serve, and the replies say what it is."""

import os
from itertools import count

import orjson
import pytest

from litesplit.errors import BadConfiguration
from litesplit.store.models import ModelStore
from tests.graphs import scaler
from tests.service.client import ok, refused
from tests.service.test_store import add

ONE = {"x": [[1, 2]]}
FACTORS = count(7000)


def edited(old, new):
    def edit(path):
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new))

    return edit


def written(content):
    return lambda path: path.write_bytes(content)


def replaced_by(make):
    def replace(path):
        path.unlink()
        make(path)

    return replace


LOOP, FOLDER = replaced_by(lambda path: path.symlink_to(path.name)), replaced_by(os.mkdir)
RECORDS = {
    "misspelt key": edited(b'"signatures"', b'"signatrues"'),
    "misspelt inner key": edited(b'"dtype"', b'"dtpe"'),
    "wrong type": edited(b'"runnable":true', b'"runnable":[]'),
    "wrong value": edited(b'"name":"x"', b'"name":"z"'),
    "empty": written(b""),
    "a list": written(b"[1]"),
    "unreadable": LOOP,
    "a folder": FOLDER,
    "a pipe": replaced_by(os.mkfifo),
}
BLOBS = {
    "missing": os.unlink,
    "cut short": lambda path: os.truncate(path, 100),
    "unreadable": LOOP,
    "a folder": FOLDER,
    "a pipe": replaced_by(os.mkfifo),
}


@pytest.fixture
def model(api):
    """A model that no worker has loaded, with its name, its factor and the store's folder."""
    factor, store = next(FACTORS), api.server.folder / "store"
    model_id = api.upload(scaler(factor), name=f"m{factor}")
    yield model_id, f"m{factor}", factor, store
    for path in store / "blobs" / model_id, store / "records" / f"{model_id}.json":
        if path.is_dir():
            path.rmdir()
    api.http.delete(f"/models/{model_id}")


def listed(api, model_id):
    (found,) = (m for m in ok(api.http.get("/models", params={"limit": 1000}))["models"] if m["id"] == model_id)
    return found


@pytest.mark.parametrize("damage", RECORDS.values(), ids=RECORDS)
def test_a_damaged_record_is_derived_again(api, model, damage):
    model_id, name, factor, store = model
    before = listed(api, model_id)
    damage(store / "records" / f"{model_id}.json")
    assert listed(api, model_id) == ok(api.http.get(f"/models/{name}")) == before
    assert api.answer(name, ONE) == [[factor, 2 * factor]]


def test_a_quarantine_that_is_no_text_still_holds(api, model):
    model_id, name, _, store = model
    edited(b'"runnable"', b'"quarantine":{"a":1},"runnable"')(store / "records" / f"{model_id}.json")
    assert "quarantined" in listed(api, model_id)["problem"]
    refused(api.infer(name, ONE), 422, "model_quarantined", "upload it again")


@pytest.mark.parametrize("damage", BLOBS.values(), ids=BLOBS)
def test_a_model_without_its_bytes_is_not_ready_and_costs_no_other(api, model, damage):
    model_id, name, factor, store = model
    damage(store / "blobs" / model_id)
    for shown in listed(api, model_id), ok(api.http.get(f"/models/{name}")):
        assert not shown["runnable"] and "again" in shown["problem"]
    assert api.http.get(f"/v2/models/{name}/ready").is_client_error
    healthy = api.upload(scaler(-factor))
    refused(api.infer(name, ONE), 409, "damaged_model", "again")
    assert api.answer(healthy, ONE) == [[-factor, -2 * factor]]
    refused(api.http.get(f"/models/{name}/partitions?target=cpu"), 409, "damaged_model")


def test_changed_bytes_show_once_a_worker_has_read_them_and_until_they_are_restored(api, model):
    model_id, name, factor, store = model
    (blob := store / "blobs" / model_id).write_bytes(scaler(-factor))
    refused(api.infer(name, ONE), 409, "damaged_model")
    assert not listed(api, model_id)["runnable"]
    blob.write_bytes(scaler(factor))
    assert listed(api, model_id)["runnable"]
    assert api.answer(name, ONE) == [[factor, 2 * factor]]


@pytest.mark.parametrize("damage", [written(b"\xff\x00"), written(b""), LOOP], ids=["junk", "empty", "unreadable"])
def test_a_damaged_name_is_unknown_until_it_is_given_again(api, model, damage):
    model_id, name, factor, store = model
    damage(store / "names" / name)
    assert listed(api, model_id)["names"] == []
    refused(api.http.get(f"/models/{name}"), 404, "unknown_model")
    api.upload(scaler(factor), name=name)
    assert listed(api, model_id)["names"] == [name]


@pytest.fixture
def store(tmp_path):
    (store := ModelStore(str(tmp_path))).prepare()
    return store


def test_a_name_that_was_written_by_hand_works_and_is_listed_after_a_start(store, tmp_path):
    model_id = add(store, b"1", "a")
    (tmp_path / "names" / "b").write_text(f"\ufeff{model_id}\r\n", "utf-8")
    assert store.resolve("b")["id"] == model_id
    store.prepare()
    assert store.names(model_id) == ["a", "b"]


def test_a_damaged_timing_is_forgotten(store, tmp_path):
    store.remember_tuned("m", "key", {"ops_to_replace": [1]})
    assert store.tuned("m", "key") == {"ops_to_replace": [1]}
    edited(b"[1]", b"[9]")(tmp_path / "tuned/m/key")
    assert store.tuned("m", "key") == {}


def test_a_damaged_format_marker_is_named(store, tmp_path):
    (tmp_path / "format.json").write_bytes(orjson.dumps({"litesplit_stor": 1}))
    with pytest.raises(BadConfiguration, match=r"format\.json of the store .* is damaged"):
        store.prepare()
