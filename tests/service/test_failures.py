"""Overload, shutdown, and workers that die under load."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.graphs import counting_loop, scaler
from tests.service.client import is_alive, ok, own_server, refused
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("failures")
ONE = {"x": [[1, 2]]}


@pytest.fixture(scope="module")
def api():
    with own_server(max_queue=4) as api:
        yield api


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@contextmanager
def paused(api):
    """Stop the worker for a block, which must end within the few seconds of silence that a worker is allowed."""
    wait_for(api.server.is_settled)
    (worker,) = api.pids()
    os.kill(worker, signal.SIGSTOP)
    try:
        yield worker
    finally:
        if is_alive(worker):
            os.kill(worker, signal.SIGCONT)


def queued(api, threads, model, count):
    waiting = [threads.submit(api.answer, model, {"x": [[n, 0]]}) for n in range(count)]
    wait_for(lambda: api.metric("queue_depth") == count)
    return lambda: [future.result()[0][0] for future in waiting]


def test_a_full_queue_refuses_at_once_while_health_answers(api, threads):
    model = api.upload(scaler())
    with paused(api):
        answers = queued(api, threads, model, 4)
        reply = api.infer(model, ONE)
        ok(api.http.get("/readyz"))
    refused(reply, 429, "queue_full", "LITESPLIT_MAX_QUEUE")
    assert reply.headers["Retry-After"] == "1"
    assert answers() == [0, 2, 4, 6]


def test_expired_and_abandoned_requests_never_run(api):
    expired, abandoned = api.upload(scaler(7)), api.upload(scaler(8))
    with paused(api):
        refused(api.infer(expired, ONE, timeout_ms=50), 504, "deadline_exceeded")
        with pytest.raises(httpx.ReadTimeout):
            api.http.post("/infer", json={"model_id": abandoned, "inputs": ONE}, timeout=0.3)
        wait_for(lambda: api.metric("queue_depth") == 0)
    api.answer(api.upload(scaler()), ONE)
    assert not {expired, abandoned} & set(ok(api.http.get("/workers"))[0]["models"])


def test_the_requests_of_a_killed_worker_are_answered_by_the_next(api, threads):
    model, restarts = api.upload(scaler()), api.metric("worker_restarts_total")
    with paused(api) as worker:
        answers = queued(api, threads, model, 3)
        os.kill(worker, signal.SIGKILL)
    assert answers() == [0, 2, 4]
    assert api.metric("worker_restarts_total") == restarts + 1


def test_a_stuck_native_call_is_ended_by_the_servers_timeout_and_by_no_callers(tmp_path):
    (tmp_path / "endless.tflite").write_bytes(counting_loop(step=0))
    with own_server("--load", tmp_path, timeout=3, max_worker_deaths=1) as api:
        (worker,), start = api.pids(), time.monotonic()
        reply = api.infer("endless", {"x": [1, 1], "limit": 1}, target="cpu", timeout_ms=300)
        refused(reply, 504, "deadline_exceeded")
        wait_for(lambda: not is_alive(worker))
        assert time.monotonic() - start > 3
        wait_for(lambda: ok(api.http.get("/models/endless"))["quarantined"])


def test_deleting_a_model_in_use_harms_no_one(api, threads):
    model = api.upload(scaler(9))
    running = [threads.submit(lambda: [api.infer(model, ONE) for _ in range(30)]) for _ in range(3)]
    wait_for(lambda: api.metric("samples_total", model=model))
    assert api.http.delete(f"/models/{model}").status_code == 204
    refused(api.infer(model, ONE), 404, "unknown_model")
    for reply in (reply for future in running for reply in future.result()):
        assert reply.status_code == 404 or ok(reply)["outputs"]["y"]["data"] == [[9, 18]]


@pytest.mark.parametrize("http_workers", [1, 2])
def test_sigterm_finishes_what_was_accepted(threads, http_workers):
    with own_server(http_workers=http_workers) as api:
        model = api.upload(scaler())
        with paused(api) as worker:
            answers = queued(api, threads, model, 3)
            api.server.process.terminate()
        assert answers() == [0, 2, 4]
        assert api.server.process.wait(60) == 0
        assert not is_alive(worker)


def test_nothing_outlives_a_killed_server():
    with own_server(http_workers=2) as api:
        api.answer(api.upload(scaler(shape=(1, 50_000))), {"x": [[1] * 50_000]})
        children = psutil.Process(api.server.process.pid).children(recursive=True)
        held = {os.readlink(link) for child in children for link in Path(f"/proc/{child.pid}/fd").iterdir()}  # noqa: PTH115
        assert len(children) == 5 and not [name for name in held if name.startswith("/dev/shm")]
        assert not [c for child in children for c in child.net_connections("unix") if c.laddr]
        api.server.process.kill()
        wait_for(lambda: not any(is_alive(child.pid) for child in children))
