"""Two servers, two Ray nodes and one bucket."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.cli.command import litesplit, saved
from tests.files import npy
from tests.graphs import accumulator, scaler
from tests.service.client import at_once, cluster_server, is_alive, ok, own_server, refused
from tools.local_cluster import kill_tree, local_bucket, local_cluster
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("cluster")
ONE = {"x": [[1, 2]]}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2) as cluster:
        yield cluster


@pytest.fixture(scope="class")
def servers(cluster, bucket):
    with cluster_server(cluster, bucket, "both", 2) as first, cluster_server(cluster, bucket, "both", 2) as second:
        yield first, second


def test_a_bulk_run_is_spread_and_resumes(cluster, tmp_path, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    (inputs := tmp_path / "in").mkdir()
    for n in range(20):
        saved(inputs / f"{n}.npy", npy(np.float32([[n, 1]])) if n else b"damaged")
    command = "run", saved(tmp_path / "m.tflite", scaler()), inputs, "-o", tmp_path / "out", "--batch-size", 3
    assert "19 done, 1 failed" in litesplit(*command, "--ray-address", cluster.address, status=1).stderr
    saved(inputs / "0.npy", npy(np.float32([[0, 1]])))
    assert "1 done, 19 already done" in litesplit(*command, "--ray-address", cluster.address).stderr
    for n in range(20):
        assert np.load(tmp_path / "out" / "in" / f"{n}.npy.npz")["y"].tolist() == [[2 * n, 2]]


class TestTwoServers:
    def test_they_share_their_workers_and_so_their_sequences(self, servers):
        assert set(servers[0].pids()) == set(servers[1].pids())
        model = servers[0].upload(accumulator())
        for count in range(4):
            fields = {"signature": "add", "sequence_id": "s", "sequence_start": not count}
            assert servers[count % 2].answer(model, {"i": [0]}, **fields) == [101 + count]

    def test_each_sees_the_others_uploads_renames_and_deletions(self, servers):
        first, second = servers
        first.upload(scaler(3), name="moving")
        assert second.answer("moving", ONE) == [[3, 6]]
        model = first.upload(scaler(4), name="moving")
        assert ok(second.http.get("/models/moving"))["id"] == model
        wait_for(lambda: second.answer("moving", ONE) == [[4, 8]])
        first.http.delete("/models/moving").raise_for_status()
        refused(second.http.get(f"/models/{model}"), 404, "unknown_model")
        wait_for(lambda: second.infer("moving", ONE).status_code == 404)

    def test_a_node_dies_under_load_and_another_joins(self, servers, cluster):
        api, stop = servers[0], threading.Event()

        def client(factor):
            model, count = api.upload(scaler(factor)), 0
            while not stop.is_set():
                assert api.answer(model, {"x": [[count, 1]]}) == [[factor * count, factor]]
                count += 1
            return model

        def has_served(count):
            start = api.metric("samples_total")
            wait_for(lambda: api.metric("samples_total") > start + count or any(c.done() for c in clients))

        with ThreadPoolExecutor(6) as threads:
            try:
                clients = [threads.submit(client, factor) for factor in range(10, 16)]
                has_served(100)
                before = set(api.pids())
                kill_tree(cluster.nodes[1])
                wait_for(lambda: len(api.pids()) == 1)
                has_served(50)
                cluster.add_node()
                wait_for(lambda: any(w["models"] for w in ok(api.http.get("/workers")) if w["pid"] not in before))
            finally:
                stop.set()
        for finished in clients:
            ok(servers[1].http.get(f"/models/{finished.result()}"))

    def test_a_killed_actor_comes_back_and_gets_its_models_again(self, servers):
        api = servers[0]
        api.answer(model := api.upload(scaler(7)), ONE)
        before = wait_for(lambda: all(pids := api.pids()) and pids)
        for worker in before:
            psutil.Process(worker).parent().kill()
        wait_for(lambda: (reply := api.infer(model, ONE)).status_code != 503 and reply)
        assert api.answer(model, ONE) == [[7, 14]]
        assert not any(map(is_alive, before))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "silent"])
def test_loaded_models_serve_while_the_bucket_is_unreachable(fate):
    with local_bucket() as bucket, own_server(environment=bucket.environment, store="s3://models", workers=2) as api:
        api.upload(scaler(), name="loaded")
        api.answer("loaded", ONE)
        os.kill(bucket.process.pid, fate)
        # Before the server knows, so that some go to the worker that must first load the model.
        listed, *answers = at_once(lambda n: api.answer("loaded", ONE) if n else api.http.get("/models"), range(33))
        refused(listed, 503, "store_unavailable")
        assert answers == [[[2, 4]]] * 32
        ok(api.http.get("/readyz"))


def test_ray_is_needed_only_with_its_flag(tmp_path, monkeypatch):
    saved(tmp_path / "ray.py", b"raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with own_server() as api:
        assert api.answer(api.upload(scaler()), ONE) == [[2, 4]]
    refusal = litesplit("serve", "--port", 0, "--store", tmp_path / "s", "--ray-address", "127.0.0.1:1", status=1)
    assert '".[ray]"' in refusal.stderr
