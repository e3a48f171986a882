"""What a pool promises, whether its workers are local processes or Ray actors."""

import os
import signal

import numpy as np
import pytest

from tests.files import npy
from tests.graphs import accumulator, counting_loop, lookup, scaler
from tests.service.client import at_once, cluster_server, is_alive, ok, own_server, refused
from tools.local_cluster import local_cluster
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("workers")
ONE = {"x": [[1, 2]]}


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.long)])
def api(request):
    if request.param == "local":
        with own_server(max_worker_deaths=2) as api:
            yield api
        return
    bucket = request.getfixturevalue("bucket")
    with local_cluster(1) as cluster, cluster_server(cluster, bucket, "pool", 1, workers=1, max_worker_deaths=2) as api:
        yield api


def ready_worker(api, role="inference", other_than=None):
    return wait_for(lambda: [pid for pid in api.pids(role) if pid and pid != other_than and is_alive(pid)])[0]


def test_requests_share_batches_and_a_bad_one_fails_alone(api):
    model = api.upload(lookup())

    def some_share_a_batch():
        replies = at_once(lambda n: api.infer(model, {"i": [n % 4]}), range(32))
        for reply in replies[3::4]:
            refused(reply, 422, "execution_fault", "GATHER")
        del replies[3::4]
        assert [ok(reply)["outputs"]["y"]["data"] for reply in replies] == [[10], [20], [30]] * 8
        return any(ok(reply)["execution"]["batch_size"] > 1 for reply in replies)

    wait_for(some_share_a_batch)


def test_files_large_tensors_timings_and_comparisons_reach_the_worker(api):
    model = api.upload(scaler(shape=(1, 100_000)))
    reply = ok(api.send(model, npy(np.arange(100_000, dtype=np.float32))))
    assert reply["outputs"]["y"]["data"] == [list(range(0, 200_000, 2))]
    assert ok(api.http.post(f"/models/{model}/compare"))["agrees"]
    assert len(ok(api.http.get(f"/models/{model}/partitions?target=auto"))["timings"][0]["candidates"]) == 2


def test_a_deleted_model_leaves_its_worker_and_can_come_back(api):
    def is_loaded():
        return any(model in worker["models"] for worker in ok(api.http.get("/workers")))

    api.answer(model := api.upload(scaler(6)), ONE)
    wait_for(is_loaded)
    api.http.delete(f"/models/{model}").raise_for_status()
    wait_for(lambda: not is_loaded())
    assert api.answer(api.upload(scaler(6)), ONE) == [[6, 12]]


@pytest.mark.parametrize("role", ["inference", "inspection"])
def test_a_dead_worker_is_replaced_and_requests_wait_for_it(api, role):
    os.kill(worker := ready_worker(api, role), signal.SIGKILL)
    assert api.answer(api.upload(scaler(5)), ONE) == [[5, 10]]
    ready_worker(api, role, other_than=worker)


def test_a_sequence_keeps_its_state_until_its_worker_dies(api):
    model = api.upload(accumulator())
    step = {"signature": "add", "sequence_id": "s"}
    assert api.answer(model, {"i": [0]}, sequence_start=True, **step) == [101]
    assert api.answer(model, {"i": [1]}, **step) == [103]
    os.kill(ready_worker(api), signal.SIGKILL)
    refused(api.infer(model, {"i": [0]}, **step), 409, "sequence_lost", "start it again")
    assert api.answer(model, {"i": [0]}, sequence_start=True, **step) == [101]


def test_a_loop_that_never_ends_meets_its_deadline_on_torch(api):
    endless, fine = api.upload(counting_loop(step=0)), api.upload(scaler())
    assert api.answer(endless, {"x": [1, 1], "limit": 0}) == [1, 1]
    worker = ready_worker(api)
    refused(api.infer(endless, {"x": [1, 1], "limit": 1}, timeout_ms=500), 504, "deadline_exceeded")
    assert api.answer(fine, ONE) == [[2, 4]]
    assert is_alive(worker)


def test_a_model_that_keeps_ending_workers_is_quarantined_until_it_is_uploaded_again(api):
    model, harmless, worker = api.upload(counting_loop(step=0)), {"x": [1, 1], "limit": 0}, ready_worker(api)
    for _ in range(2):
        wait_for(api.server.is_settled)
        reply = api.infer(model, {"x": [1, 1], "limit": 1}, target="cpu", timeout_ms=500)
        refused(reply, 504, "deadline_exceeded")
        os.kill(worker, signal.SIGKILL)
        worker = ready_worker(api, other_than=worker)
    shown = wait_for(lambda: (shown := ok(api.http.get(f"/models/{model}")))["quarantined"] and shown)
    assert not shown["runnable"] and "LITESPLIT_MAX_WORKER_DEATHS" in shown["problem"]
    refused(api.infer(model, harmless), 422, "model_quarantined", "upload it again")
    api.upload(counting_loop(step=0))
    assert api.answer(model, harmless) == [1, 1]
