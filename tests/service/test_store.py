"""What a store promises, in a folder and in a bucket."""

import hashlib
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from litesplit.errors import BadConfiguration, DamagedModel, DiskFull, UnknownModel
from litesplit.store.models import ModelStore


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
    store.add({"id": model_id, "size_bytes": len(content)}, io.BytesIO(content), name)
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


def test_deleting_leaves_nothing(store):
    store.remember_tuned(model_id := add(store, b"1", "a"), "key", {"ms": 1})
    store.delete(model_id)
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
