"""What a store promises, in a folder and in a bucket."""

import hashlib
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from unittest.mock import Mock

import pytest

from litesplit.errors import BadConfiguration, DamagedModel, DiskFull, ModelInUse, UnknownModel
from litesplit.store import objects
from litesplit.store.models import ModelStore
from litesplit.store.names import HISTORY_LENGTH, HistoryEntry, moved_to, rolled_back


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path, monkeypatch):
    location = str(tmp_path / "mon magasin é")
    if request.param == "bucket":
        for name, value in request.getfixturevalue("bucket").environment.items():
            monkeypatch.setenv(name, value)
        location = f"s3://models/{tmp_path.name}/nested"
    store = ModelStore(location)
    store.prepare()
    return store


def add(store, content, name=None):
    model_id = hashlib.sha256(content).hexdigest()
    store.add({"id": model_id, "size_bytes": len(content)}, io.BytesIO(content))
    if name:
        store.change_name(name, partial(moved_to, model_id))
    return model_id


def keys(store):
    return {entry["path"] for page in store.objects.backend.list() for entry in page}


@pytest.mark.parametrize("size", [10, 12 << 20], ids=["small", "in parts"])
def test_another_reader_finds_what_was_added(store, size):
    model_id, other = add(store, content := os.urandom(size), "a"), ModelStore(store.location)
    other.prepare()
    assert other.resolve("a") == other.resolve(model_id) == {"id": model_id, "size_bytes": size}
    assert other.content(model_id) == content


def test_both_kinds_have_one_layout(store):
    i = add(store, b"1", "Big")
    assert keys(store) == {"format.json", f"blobs/{i}", f"records/{i}.json", "names/+big", f"aliases/{i}/+big"}


def test_a_name_moves_and_capitals_count(store):
    first = add(store, b"1", "a")
    add(store, b"1", "A")
    second = add(store, b"2", "a")
    assert (store.names(first), store.names(second)) == (["A"], ["a"])
    store.delete(first)
    assert (store.resolve("A"), store.resolve("a")["id"]) == (None, second)


def held(store, name="a"):
    return [entry.model_id for entry in store.naming.history(name)]


def test_a_history_grows_by_moves_shrinks_by_rollbacks_and_goes_with_its_name(store):
    first, second, _, third = (add(store, content, "a") for content in (b"1", b"2", b"2", b"3"))
    assert held(store) == [third, second, first]
    store.change_name("a", rolled_back)
    assert (held(store), store.names(second), store.names(third)) == ([second, first], ["a"], [])
    store.change_name("a", lambda _: [])
    assert (held(store), store.resolve("a"), store.content(second)) == ([], None, b"2")
    add(store, b"3", "a")
    assert held(store) == [third]


def test_a_history_is_bounded(store):
    model_id = add(store, b"1", "a")
    store.change_name("a", lambda _: [HistoryEntry(model_id, "")] * (HISTORY_LENGTH + 1))
    assert len(held(store)) == HISTORY_LENGTH


@pytest.mark.parametrize("last_write", ["history/", "aliases/", "names/"])
def test_a_change_that_is_cut_short_is_whole_or_absent(store, monkeypatch, last_write):
    first, second, third = add(store, b"1", "a"), add(store, b"2", "a"), add(store, b"3")
    put = store.objects.put

    def put_and_die(key, content):
        put(key, content)
        if key.startswith(last_write):
            raise SystemExit

    monkeypatch.setattr(store.objects, "put", put_and_die)
    for change, whole in (partial(moved_to, third), [third, second, first]), (rolled_back, [second, first]):
        with pytest.raises(SystemExit):
            store.change_name("a", change)
        assert held(store) == (whole if last_write == "names/" else [second, first])
        assert store.resolve("a")["id"] == held(store)[0]


def test_servers_that_move_one_name_at_once_each_leave_their_entry(store):
    ids = [add(store, bytes([n])) for n in range(5)]
    with ThreadPoolExecutor(5) as threads:
        seen = list(threads.map(lambda i: ModelStore(store.location).change_name("a", partial(moved_to, i)), ids))
    assert sorted(map(len, seen)) == [1, 2, 3, 4, 5] and sorted(held(store)) == sorted(ids)
    assert not [key for key in keys(store) if key.startswith("locks/")]


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
def test_the_lock_of_a_server_that_died_expires(store, monkeypatch):
    store.objects.put("locks/a/dead", b"")
    monkeypatch.setattr(objects, "LOCK_LEASE", timedelta(seconds=0.5))
    assert [add(store, b"1", "a")] == held(store) and "locks/a/dead" not in keys(store)


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
def test_a_name_stays_where_it_was_if_its_new_model_is_deleted_under_it(store, monkeypatch):
    first, second, write = add(store, b"1", "a"), add(store, b"2"), store.naming.write

    def delete_and_write(*arguments):
        monkeypatch.setattr(store.naming, "write", write)
        ModelStore(store.location).delete(second)
        write(*arguments)

    monkeypatch.setattr(store.naming, "write", delete_and_write)
    with pytest.raises(UnknownModel):
        store.change_name("a", partial(moved_to, second))
    assert held(store) == [first]


def test_a_move_by_an_older_release_joins_the_history_and_a_damaged_history_harms_no_name(store, caplog):
    first, second, third = add(store, b"1", "a"), add(store, b"2", "a"), add(store, b"3")
    store.objects.put("names/a", third.encode())
    assert held(store) == [third, second, first]
    for damaged in b"", b"[]", b"\xff", b'{"before": [], "after": [{"model_id": "../x", "at": ""}]}':
        store.objects.put("history/a", damaged)
        assert held(store) == [third]
    assert "history/a is damaged" in caplog.text


def test_a_model_with_several_names_is_deleted_only_by_force(store):
    earlier, model_id = add(store, b"0", "a"), add(store, b"1", "a")
    add(store, b"1", "b")
    before = keys(store)
    with pytest.raises(ModelInUse, match="'a', 'b'"):
        store.delete(model_id)
    assert (keys(store), held(store)) == (before, [model_id, earlier])
    store.delete(model_id, force=True)
    assert (store.ids(), store.all_names("", 9)) == ([earlier], [])


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
def test_a_name_that_comes_to_a_model_as_it_is_deleted_goes_back(store, monkeypatch):
    first, second, names = add(store, b"1", "a"), add(store, b"2"), store.names

    def read_and_move(model_id):
        found = names(model_id)
        ModelStore(store.location).change_name("a", partial(moved_to, second))
        return found

    monkeypatch.setattr(store, "names", read_and_move)
    store.delete(second)
    assert (held(store), store.ids()) == ([first], [first])


def test_deleting_leaves_nothing(store):
    earlier = add(store, b"0", "a")
    store.remember_tuned(model_id := add(store, b"1", "a"), "key", {"ms": 1})
    store.delete(model_id)
    store.delete(earlier)
    assert keys(store) == {"format.json"}
    with pytest.raises(UnknownModel):
        store.content(model_id)


def test_listing_goes_on_past_a_page_of_the_bucket(store):
    ids = [f"{n:064x}" for n in range(1010)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: store.objects.backend.put(f"records/{i}.json", b"{}"), ids))
    assert store.ids() == ids
    assert store.ids(after=ids[4]) == ids[5:]
    assert store.ids(after=ids[4], most=3) == ids[5:8]


def test_a_bucket_that_lists_in_no_order_is_refused():
    with pytest.raises(BadConfiguration, match="directory bucket"):
        ModelStore("s3://models--usw2-az1--x-s3/prefix")


def test_a_damaged_blob_is_reported_and_uploading_mends_it(store):
    store.objects.put(f"blobs/{(model_id := add(store, b'1'))}", b"2")
    with pytest.raises(DamagedModel, match="upload it again"):
        store.content(model_id)
    assert store.content(add(store, b"1")) == b"1"


def test_models_whose_records_are_missing_are_kept_with_their_names(store, caplog):
    model_id = add(store, b"1", "a")
    record = store.objects.get(key := f"records/{model_id}.json")
    store.objects.delete(key)
    before = keys(store)
    store.prepare()
    assert keys(store) == before
    assert store.location.startswith("s3:") or f"have no record, such as {model_id}" in caplog.text
    store.objects.put(key, record)
    assert store.content(store.resolve("a")["id"]) == b"1"


def test_a_full_disk_does_not_cost_a_blob_that_was_there(store, monkeypatch):
    store.objects.delete(f"records/{add(store, b'1', 'a')}.json")
    before = keys(store)
    monkeypatch.setattr(store, "_write", Mock(side_effect=DiskFull))
    with pytest.raises(DiskFull):
        add(store, b"1")
    assert keys(store) == before


def test_an_upload_that_ends_before_its_record_is_cleared_at_the_next_start(tmp_path, monkeypatch):
    (store := ModelStore(str(tmp_path))).prepare()
    put = store.objects.put
    monkeypatch.setattr(store.objects, "put", lambda key, data: sys.exit() if "records" in key else put(key, data))
    with pytest.raises(SystemExit):
        add(store, b"1")
    assert any(key.startswith("blobs/") for key in keys(store))
    store.prepare()
    assert keys(store) == {"format.json"}


def test_a_newer_format_is_refused_untouched(store):
    store.objects.put("format.json", b'{"litesplit_store": 2}')
    store.objects.put(f"blobs/{'0' * 64}", b"this format would take it for an orphan")
    before = keys(store)
    with pytest.raises(BadConfiguration, match="format 2"):
        store.prepare()
    assert keys(store) == before


def test_settings_outlast_another_upload_and_go_with_the_model(store):
    before, model_id = keys(store), add(store, b"model")
    store.save_settings(model_id, {"top_k": 1})
    add(store, b"model")
    assert ModelStore(store.location).settings(model_id) == b'{"top_k":1}'
    store.delete(model_id)
    with pytest.raises(UnknownModel):
        store.save_settings(model_id, {"top_k": 1})
    assert keys(store) == before
