"""Failures that reach no caller are logged or counted."""

import asyncio
import resource
import threading
from unittest.mock import Mock

from litesplit.api.service import catalog
from litesplit.config import Config, Limits
from litesplit.errors import StoreUnavailable
from litesplit.store.models import ModelStore, checksum
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.cluster import membership
from litesplit.workers.pool import supervisor
from litesplit.workers.pool.routing import Pool
from litesplit.workers.worker import memory
from tests.engine.test_control_flow import loop_over_a_variable
from tests.graphs import scaler
from tests.service.client import ok


def test_a_reply_with_a_note_counts_as_a_fallback(api):
    falls_back = api.upload(loop_over_a_variable(False, assigns_in_condition=True))
    as_planned, before = api.upload(scaler()), api.metric("fallbacks_total", model=falls_back)
    ok(api.infer(as_planned, {"x": [[1, 2]]}))
    assert ok(api.infer(falls_back, {"x": [1]}))["execution"]["partitions"][0]["note"]
    body = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}
    assert ok(api.http.post(f"/v2/models/{falls_back}/infer", json=body))["parameters"]["note"]
    assert api.metric("fallbacks_total", model=falls_back) == before + 2
    assert f'litesplit_fallbacks_total{{model="{as_planned}"}} 0.0' in api.http.get("/metrics").text


def test_a_task_that_fails_is_logged_and_one_that_is_cancelled_is_not(caplog):
    async def fail():
        raise KeyError("gone")

    async def run():
        tasks = start_task(fail(), "Looking"), start_task(asyncio.sleep(60), "Sleeping")
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(run())
    assert [(record.message, record.exc_info[0]) for record in caplog.records] == [("Looking failed", KeyError)]


def test_the_cluster_is_still_followed_after_an_unexpected_error(tmp_path, monkeypatch, caplog):
    places = Mock(side_effect=KeyError("NodeID"))
    monkeypatch.setattr(membership, "actor_specs", places)
    monkeypatch.setattr(membership, "_PERIOD_SECONDS", 0.001)

    async def run():
        task = asyncio.create_task(membership.Membership(Config(str(tmp_path)), Pool([], Limits())).follow())
        while places.call_count < 2 and not task.done():
            await asyncio.sleep(0.01)
        assert task.cancel()

    asyncio.run(run())
    assert "NodeID" in caplog.text


def test_the_supervisor_outlives_an_unexpected_error(tmp_path, monkeypatch, caplog):
    attempts = threading.Semaphore(0)

    def serve(*_):
        attempts.release()
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(supervisor.ChildProcess, "serve", serve)
    with supervisor.Supervisor(Config(str(tmp_path)), []):
        assert attempts.acquire(timeout=30) and attempts.acquire(timeout=30)
    assert "can't start new thread" in caplog.text


def test_serving_from_a_cached_record_is_logged_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(catalog, "FRESH_SECONDS", 0)
    models = catalog.Catalog(Config(str(tmp_path)), Pool([], Limits()), Mock(generation=0))
    record, outage = {"id": "0" * 64, "described_by": catalog.DESCRIBED_BY}, StoreUnavailable("The store failed: 503")
    record["checksum"] = checksum(record)
    models.store.resolve = Mock(side_effect=[record, outage, outage])

    async def run():
        return [await models.cached_record("a") for _ in range(3)]

    assert asyncio.run(run()) == [record] * 3
    assert len(caplog.records) == 1 and "The store " in caplog.text


def test_a_damaged_record_is_logged_and_a_missing_one_is_not(tmp_path, caplog):
    store, model_id = ModelStore(str(tmp_path)), "0" * 64
    assert (store.record(model_id), store.tuned(model_id, "key"), caplog.text) == (None, {}, "")
    store.objects.put(f"records/{model_id}.json", b"{")
    assert store.record(model_id) == {"id": model_id}
    assert f"records/{model_id}.json is damaged" in caplog.text


def test_a_memory_limit_that_cannot_be_set_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(memory, "Path", Mock())
    monkeypatch.setattr(resource, "setrlimit", Mock(side_effect=[None, ValueError("not allowed")]))
    memory.limit_memory(Limits(), "cpu")
    assert "not allowed" in caplog.text
