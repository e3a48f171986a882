import json
import os
import re
import shutil
import signal
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.cli.command import litesplit, saved
from tests.files import zipped
from tests.graphs import GraphBuilder, accumulator, packed, scaler
from tests.service.client import at_once, ok, own_server, refused
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("operations")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """Every request has a connection of its own, and so may reach either HTTP process."""
    folder = tmp_path_factory.mktemp("models")
    saved(folder / "mon modèle.TFLITE", scaler(3))
    saved(folder / "cut.tflite", scaler()[:50])
    saved(folder / "kit.task", zipped({"a.tflite": scaler(4)}))
    with own_server("--http-workers", 2, "--load", folder, "--access-log", headers={"Connection": "close"}) as api:
        wait_for(lambda: api.http.get("/healthz") and len(http_pids(api)) == 2)
        yield api


def lines(api):
    return [json.loads(line) for line in api.server.log.splitlines()]


def http_pids(api):
    """Found by a pattern, since a process that is killed as it writes leaves a line that is not JSON."""
    return set(map(int, re.findall(r'"pid":(\d+),[^{\n]*"status":', api.server.log)))


def test_a_folder_is_loaded_under_its_files_names(api):
    assert api.answer("mon_mod_le", {"x": [[1, 2]]}) == [[3, 6]]
    assert api.answer("kit.a", {"x": [[1, 2]]}) == [[4, 8]]
    assert [line for line in lines(api) if line["level"] == "error" and "cut.tflite" in line["message"]]


def test_a_bad_file_that_is_named_stops_the_server(tmp_path):
    flags = "--port", 0, "--device", "cpu", "--store", tmp_path / "store"
    assert "bad.tflite" in litesplit("serve", *flags, "--load", saved(tmp_path / "bad.tflite", b"?"), status=1).stderr


def test_metrics_count_every_http_process(api):
    model, counted = api.upload(scaler(5)), {"route": "/infer", "status": "200"}
    before = api.metric("requests_total", **counted)
    at_once(lambda _: api.answer(model, {"x": [[1, 2], [3, 4]]}), range(40))
    assert api.infer(model, {"x": [1, 2, 3]}).status_code == 422
    for _ in range(6):
        assert api.metric("requests_total", **counted) == api.metric("request_seconds_count", **counted) == before + 40
        assert api.metric("samples_total", model=model) == 80
        assert api.metric("inferences_total", model=model, outcome="failure") == 1
    assert api.metric("queue_depth") == 0
    assert api.metric("batch_size_sum") >= 80
    assert api.metric("worker_memory_bytes", worker="inference-0") > 50 << 20


def test_every_http_process_sees_a_change_at_once_and_shares_sequences(api):
    for factor in range(30, 36):
        api.upload(scaler(factor), name="moving")
        assert at_once(lambda _: api.answer("moving", {"x": [[1, 0]]}), range(6)) == [[[factor, 0]]] * 6
    model, step = api.upload(accumulator()), {"signature": "add", "sequence_id": "s"}
    totals = [api.answer(model, {"i": [0]}, sequence_start=turn == 0, **step) for turn in range(12)]
    assert totals == [[101 + turn] for turn in range(12)]


def test_every_http_process_reports_a_sequence_as_lost_with_its_worker(api):
    api.upload(accumulator(7), name="total")

    def step(number, **fields):
        return api.infer("total", {"i": [0]}, signature="add", sequence_id=f"s{number}", **fields)

    for starts in True, False:
        at_once(lambda number, starts=starts: ok(step(number, sequence_start=starts)), range(24))
    for worker in (killed := api.pids()):
        os.kill(worker, signal.SIGKILL)
    wait_for(lambda: not any(map(psutil.pid_exists, killed)))
    api.upload(accumulator(8), name="total")
    wait_for(lambda: None not in api.pids())
    at_once(lambda number: refused(step(number), 409, "sequence_lost"), range(24))
    refused(step(24), 404, "unknown_sequence")


def test_every_line_of_the_log_is_json_and_requests_have_ids(api):
    api.answer(api.upload(scaler(6)), {"x": [[1, 2]]}, target="cpu")
    net = GraphBuilder()
    hostile = api.upload(packed(net.graph(net.op("a\n\x1b[2J", net.input((1,))))))
    refused(api.infer(hostile, {}), 422, "model_not_runnable")
    assert api.http.get("/models/a%0Ab", headers={"X-Request-Id": "mine"}).headers["X-Request-Id"] == "mine"
    (line,) = wait_for(lambda: [line for line in lines(api) if line.get("request_id") == "mine"])
    assert (line["status"], line["code"], line["path"]) == (404, "unknown_model", "/models/a\\nb")
    assert "\x1b" not in api.server.log


def test_a_dead_http_process_is_replaced(api):
    def newcomers():
        with suppress(httpx.TransportError):
            ok(api.http.get("/healthz"))
        return http_pids(api) - known

    known = http_pids(api)
    os.kill(min(filter(psutil.pid_exists, known)), signal.SIGKILL)
    wait_for(newcomers)
    assert at_once(lambda _: api.answer("kit.a", {"x": [[1, 2]]}), range(8)) == [[[4, 8]]] * 8


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_busy_partition_is_compiled_while_it_serves(tmp_path):
    with own_server("--compile", cache=tmp_path) as api:
        model, tiers = api.upload(scaler()), []

        def is_compiled():
            reply = ok(api.infer(model, {"x": [[len(tiers), 1]]}))
            assert reply["outputs"]["y"]["data"] == [[2 * len(tiers), 2]]
            tiers.append(reply["execution"]["partitions"][0]["tier"])
            return tiers[-1] == "compiled"

        wait_for(is_compiled, 300)
    assert tiers[0] == "eager" and any(tmp_path.iterdir())
