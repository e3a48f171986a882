"""Decoders as processes of their own: what their faults cost, and what they leave to the worker."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from litesplit.config import Config
from litesplit.engine.tasks.settings import NO_SETTINGS, Settings
from litesplit.workers.ipc.codec import packed_settings
from litesplit.workers.ipc.messages import Call, Decode, Preprocess, Resume, Warm, WorkerEnded
from litesplit.workers.worker import decoder
from tests.files import picture, recording
from tests.graphs import accumulator, weighty
from tests.service.client import ok, own_server, refused
from tests.service.test_failures import paused
from tests.service.test_predict import predict
from tests.task_models import colours, loudness, regex_embedder, two_boxes
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("decoders")
NAMES = "red", "green", "blue"
PICTURES = {name: picture(np.full((6, 10, 3), 255 * np.eye(3)[n])) for n, name in enumerate(NAMES)}
RED = PICTURES["red"]


@pytest.fixture(scope="module")
def held_file(tmp_path_factory):
    return tmp_path_factory.mktemp("decoders") / "held"


@pytest.fixture(scope="module")
def faulty_server(held_file):
    environment = {"PYTHONPATH": Path(__file__).with_name("faulty_pillow"), "HELD_FILE": held_file}
    with own_server(environment=environment, decoders=2) as api:
        api.upload(colours(), name="colours")
        yield api


@pytest.fixture
def api(faulty_server):
    wait_for(faulty_server.server.is_settled)
    return faulty_server


def outcomes(reply):
    return [each.get("code") or each["classes"][0]["label"] for each in ok(reply)["results"]]


@pytest.mark.parametrize(("word", "code"), [(b"CRASH", "unreadable_file"), (b"GREEDY", "too_large")])
def test_a_picture_that_ends_or_exhausts_its_decoder_costs_one_input_and_no_worker(api, word, code):
    workers = api.pids()
    step = {"signature": "add", "sequence_id": "s"}
    api.answer(total := api.upload(accumulator()), {"i": [0]}, sequence_start=True, **step)
    with ThreadPoolExecutor(1) as threads:
        others = threads.submit(lambda: [outcomes(predict(api, "colours", RED)) for _ in range(40)])
        assert outcomes(predict(api, "colours", RED, RED + word, PICTURES["blue"])) == ["red", code, "blue"]
        assert others.result() == [["red"]] * 40
    assert api.pids() == workers and api.answer(total, {"i": [0]}, **step) == [102]


def test_such_a_picture_is_the_error_of_a_request_for_raw_outputs(api):
    refused(api.send("colours", RED + b"CRASH"), 422, "unreadable_file", "crashed its decoder")
    refused(api.send("colours", RED + b"GREEDY"), 413, "too_large")
    assert ok(api.http.get("/models/colours"))["runnable"]


def test_what_waits_behind_a_slow_picture_goes_to_another_decoder(api, held_file):
    with ThreadPoolExecutor(9) as threads:
        slow = threads.submit(predict, api, "colours", RED + b"HOLD")
        wait_for(held_file.exists)
        try:
            quick = [threads.submit(predict, api, "colours", PICTURES["green"]) for _ in range(8)]
            assert [outcomes(each.result(30)) for each in quick] == [["green"]] * 8
        finally:
            held_file.unlink()
        assert outcomes(slow.result()) == ["red"]


def test_requests_of_every_route_share_a_batch(api):
    (given,) = ok(api.http.get("/models/colours"))["signatures"][0]["inputs"]
    pixels = {
        "name": given["name"],
        "datatype": "FP32",
        "shape": given["shape"],
        "data": [0.5] * int(np.prod(given["shape"])),
    }
    routes = [
        lambda: ok(predict(api, "colours", RED))["execution"],
        lambda: ok(api.send("colours", RED))["execution"],
        lambda: ok(api.infer("colours", {given["name"]: np.zeros(given["shape"]).tolist()}))["execution"],
        lambda: ok(api.http.post("/v2/models/colours/infer", json={"inputs": [pixels]}))["parameters"],
    ]

    def shares_one():
        with ThreadPoolExecutor(len(routes)) as threads:
            with paused(api):
                running = [threads.submit(route) for route in routes]
                wait_for(lambda: api.metric("queue_depth") == len(routes))
                time.sleep(0.2)
            return [each.result()["batch_size"] for each in running] == [len(routes)] * len(routes)

    # The first batches teach the worker how many rows to take.
    wait_for(shares_one, 20)


def test_many_files_come_back_in_their_order(api):
    names = np.random.default_rng(0).choice(NAMES, 300).tolist()
    padded = [PICTURES[name] + bytes(40_000 * (n % 3)) for n, name in enumerate(names)]
    reply = predict(api, "colours", *padded)
    assert outcomes(reply) == names and reply.json()["results"][299]["input"] == "été 299.bin"


def test_a_recording_whose_decoder_is_killed_midway_gives_each_window_once(api):
    model = api.upload(loudness(8000))
    sound = recording(np.random.default_rng(0).integers(-9000, 9000, 400_000), 8000)
    wanted = ok(predict(api, model, sound, hop=0.1))["results"]
    assert len(wanted) > 400
    with ThreadPoolExecutor(1) as threads:
        with paused(api):
            reply = threads.submit(predict, api, model, sound, hop=0.1)
            wait_for(lambda: api.metric("queue_depth"))
            time.sleep(0.2)
            for pid in api.pids("decoder"):
                os.kill(pid, signal.SIGKILL)
        got = ok(reply.result())["results"]
    assert [(each["start"], each["classes"][0]["index"]) for each in got] == [
        (each["start"], each["classes"][0]["index"]) for each in wanted
    ]


def test_a_decoder_loads_no_torch(api):
    ok(predict(api, "colours", RED))
    has_torch = {
        role: any("libtorch" in each.path for pid in api.pids(role) for each in psutil.Process(pid).memory_maps())
        for role in ("decoder", "inference")
    }
    assert has_torch == {"decoder": False, "inference": True}


def test_decoded_files_count_against_what_an_http_process_may_hold():
    with own_server(max_buffered_bytes=5_000_000) as api, ThreadPoolExecutor(2) as threads:
        model, sound = api.upload(loudness(8000)), recording(np.zeros(40_000), 8000)
        # Its 80 kB become 226 windows of 16 kB.
        with paused(api):
            both = [threads.submit(api.send, model, sound, hop=0.02) for _ in range(2)]
            refused(next(as_completed(both)).result(), 429, "queue_full", "LITESPLIT_MAX_BUFFERED_BYTES")
        assert sorted(each.result().status_code for each in both) == [200, 429]


class Decoder:
    """One in this process."""

    def __init__(self, monkeypatch, content):
        monkeypatch.setattr(decoder, "set_up_own_process", Mock())
        monkeypatch.setattr(decoder, "ModelStore", lambda _: Mock(content=lambda _: content))
        self.role, self.calls = decoder.DecoderWorker(Config(""), Mock()), 0

    def start(self, job, seconds=600):
        self.calls += 1
        self.role.accept(Call(self.calls, job, 0, time.monotonic() + seconds), None)
        return self.calls

    def reply(self, job):
        self.start(job)
        while not (replies := list(self.role.advance())):
            assert self.role.has_work
        return replies[0]


def preprocess(*contents, is_long=False, **settings):
    files = [("a", np.frombuffer(content, np.uint8)) for content in contents]
    return Preprocess("m", "default", packed_settings(Settings(**settings), NO_SETTINGS), files, {}, is_long)


def test_a_pipeline_is_built_once_for_a_model_and_its_settings(monkeypatch):
    monkeypatch.setattr(decoder, "Pipeline", built := Mock(wraps=decoder.Pipeline))
    worker = Decoder(monkeypatch, colours())
    assert [worker.reply(preprocess(RED, top_k=k)).result.rows for k in (1, 2, 1, 2, 1)] == [1] * 5
    assert built.call_count == 2


@pytest.mark.parametrize("model", [colours, two_boxes, regex_embedder, lambda: weighty(1)])
def test_a_decoder_keeps_none_of_a_models_bytes(monkeypatch, model):
    content = bytes(bytearray(model()))
    worker = Decoder(monkeypatch, content)
    before = sys.getrefcount(content)
    assert worker.reply(Warm("m", [], [], 1)).result == []
    assert (worker.role.models, sys.getrefcount(content)) == (("m",), before)


@pytest.mark.parametrize("is_cancelled", [True, False], ids=["cancelled", "its caller ended"])
def test_the_rest_of_a_recording_that_nobody_asks_for_is_dropped(monkeypatch, is_cancelled):
    worker = Decoder(monkeypatch, loudness(8000))
    cursor = worker.reply(preprocess(recording(np.zeros(200_000), 8000), hop=0.1)).result.cursor
    assert list(worker.role.cursors) == [cursor]
    if is_cancelled:
        worker.role.cancel(cursor)
    else:
        with monkeypatch.context() as later:
            later.setattr(decoder, "time", Mock(monotonic=lambda: time.monotonic() + 601))
            assert not list(worker.role.advance())
    assert isinstance(worker.reply(Resume("m", cursor)).error, WorkerEnded)


def test_what_is_left_of_a_call_does_not_read_its_slots(monkeypatch):
    worker = Decoder(monkeypatch, loudness(8000))
    job = preprocess(slot := bytearray(recording(np.full(200_000, 1 << 14), 8000)), hop=0.1)
    first = worker.reply(job).result
    slot[:] = bytes(len(slot))
    while first.cursor:
        (windows,) = first.inputs.values()
        assert np.allclose(windows, 0.5, atol=1e-3)
        first = worker.reply(Resume("m", first.cursor)).result


def test_a_small_request_passes_the_inputs_of_large_ones(monkeypatch):
    monkeypatch.setattr(decoder, "TURN_SECONDS", -1)
    monkeypatch.setattr(decoder, "_GATHERING_SECONDS", -1)
    worker = Decoder(monkeypatch, colours())
    files = [("a", np.frombuffer(RED, np.uint8))] * 50
    (name,) = worker.role._model("m")["default"].inputs.tensors
    for _ in range(20):
        worker.start(preprocess(RED, is_long=True))
    worker.start(Decode("m", "default", packed_settings(NO_SETTINGS, NO_SETTINGS), {name: files}))
    small = worker.start(preprocess(RED))
    assert small in [reply.call_id for _ in range(3) for reply in worker.role.advance()]
