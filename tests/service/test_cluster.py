"""Two servers, two Ray nodes and one bucket."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.bundles import hands
from tests.cli.command import litesplit, saved
from tests.files import npy, picture
from tests.graphs import accumulator, scaler
from tests.service.client import at_once, cluster_server, is_alive, ok, own_server, refused
from tests.service.test_step_delivery import counter, step_with_unfit_output
from tests.videos import decoded, plain, video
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


def test_a_pending_actor_is_reported_and_ends_if_it_starts_after_its_server_has_gone(cluster, tmp_path):
    command = [sys.executable, "-m", "tests.service.crowded_cluster", cluster.address, tmp_path]
    done = subprocess.run(command, env=os.environ | cluster.environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert "needs 0.5 CPU on one node, while the whole cluster has 0 free" in done.stderr


def test_predictions_are_spread_and_their_drawings_come_back(cluster, tmp_path, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    (inputs := tmp_path / "in").mkdir()
    for n in range(8):
        saved(inputs / f"{n}.png", picture(np.full((4, 4, 3), 255 * np.eye(3)[n % 3])) if n else b"damaged")
    model = saved(tmp_path / "m.tflite", scaler(shape=(1, 4, 4, 3)))
    settings = "--task", "segmentation", "--mean", 0, "--std", 255, "--batch-size", 2, "--draw", tmp_path / "drawn"
    printed = litesplit("predict", model, inputs, *settings, "--ray-address", cluster.address, status=1).stdout
    results = sorted(map(json.loads, printed.splitlines()), key=lambda each: each["input"])
    assert results[0]["code"] == "unreadable_file"
    assert [each["classes"][0]["index"] for each in results[1:]] == [n % 3 for n in range(1, 8)]
    assert len(list((tmp_path / "drawn" / "in").glob("*.mask.png"))) == 7


def test_a_bundles_videos_are_spread_and_drawn(cluster, tmp_path, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    inputs = [saved(tmp_path / f"{n}.mp4", video(plain(*[(230, 230, 0)] * (20 + n)))) for n in range(3)]
    command = "predict", saved(tmp_path / "hands.task", hands()), *inputs
    spread = litesplit(*command, "--batch-size", 1, "--draw", tmp_path / "drawn", "--ray-address", cluster.address)
    assert sorted(spread.stdout.splitlines()) == sorted(litesplit(*command).stdout.splitlines())
    assert [len(decoded(tmp_path / "drawn" / f"{n}.mp4.mp4")) for n in range(3)] == [20, 21, 22]


class TestTwoServers:
    def test_a_bulk_run_is_spread_beside_them_and_resumes(self, servers, cluster, tmp_path, monkeypatch):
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

    def test_they_share_their_workers_and_so_their_sequences(self, servers):
        assert set(servers[0].pids()) == set(servers[1].pids())
        model = servers[0].upload(accumulator())
        for count in range(4):
            fields = {"signature": "add", "sequence_id": "s", "sequence_start": not count}
            assert servers[count % 2].answer(model, {"i": [0]}, **fields) == [101 + count]

    def test_a_step_that_one_refuses_after_it_ran_does_not_count_through_the_other(self, servers):
        model, place = servers[0].upload(counter()), {"sequence_id": "refused"}
        inputs = {"size": [1], "text": ["a"]}
        ok(servers[0].infer(model, inputs, sequence_start=True, **place))
        assert "cannot be classified" in step_with_unfit_output(servers[0], model, place)
        assert ok(servers[1].infer(model, inputs, **place))["outputs"]["total"]["data"] == [102]

    def test_a_sequence_ends_on_its_model_through_either_after_a_rollout(self, servers):
        old, new = servers[0].upload(accumulator(), name="total"), servers[0].upload(accumulator(start=200))

        def step(server, **fields):
            reply = ok(servers[server].infer("total", {"i": [0]}, signature="add", sequence_id="r", **fields))
            return reply["model_id"], reply["outputs"]["total"]["data"]

        assert step(0, sequence_start=True) == (old, [101])
        ok(servers[1].http.put("/names/total", json={"model_id": new}))
        wait_for(
            lambda: all(new in w["models"] for w in ok(servers[1].http.get("/workers")) if w["role"] == "inference")
        )
        assert [step(1), step(0), step(1, sequence_start=True), step(0)] == [
            (old, [102]), (old, [103]), (new, [201]), (new, [202])
        ]  # fmt: skip

    def test_every_kind_of_work_and_of_error_crosses_the_wire(self, servers):
        api = servers[0]
        model = api.upload(scaler(shape=(1, 4, 4, 3)))
        photo, scaling = picture(np.full((4, 4, 3), [0, 255, 0])), {"mean": 0, "std": 255}
        assert ok(api.send(model, photo, top_k=1, **scaling))["top"]["y"][0]["score"] == 2
        predicted = api.http.post(
            f"/models/{model}/predict", files={"file": photo}, data={"task": "segmentation", **scaling}
        )
        assert ok(predicted)["results"][0]["classes"][0]["index"] == 1
        assert ok(api.http.post(f"/models/{model}/compare"))["model_id"] == model
        assert ok(api.http.get(f"/models/{model}/partitions?target=auto"))["target"] == "auto"
        refused(api.send(model, b"no picture"), 422, "unreadable_file")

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


@pytest.mark.parametrize(
    "fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)], ids=["gone", "silent"]
)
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
