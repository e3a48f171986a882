"""A request that would take too much memory is refused by every way in, and harms nobody else."""

import resource
import subprocess
import sys

import numpy as np
import psutil
import pytest
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

from litesplit.config import GIB
from litesplit.errors import TooLarge
from litesplit.workers.worker.open_request import OpenRequest
from tests.engine.test_memory_needs import ones, pairwise
from tests.files import picture
from tests.graphs import GraphBuilder, accumulator, packed
from tests.service import test_turns
from tests.service.client import ok, refused

LIMIT = "LITESPLIT_MAX_MODEL_MEMORY_BYTES"
# 160 kB of input, and over 10 GB on the way.
HUGE = 40_000


def widening():
    """Gives two scores for each pixel of a picture of any size, by way of 4,096 channels."""
    net = GraphBuilder()
    x = net.input((1, -1, -1, 3), name="x")
    for inputs, outputs in (3, 4096), (4096, 2):
        weights, bias = net.constant(np.ones((outputs, 1, 1, inputs))), net.constant(np.zeros(outputs))
        x = net.op("CONV_2D", x, weights, bias, shape=(1, -1, -1, outputs), stride_h=1, stride_w=1)
    return packed(net.graph(x))


@pytest.fixture
def unharmed(api):
    """Checks that the workers, and sequences on them, outlive the test."""
    model, pids = api.upload(accumulator()), api.pids()

    def totals(**place):
        return [api.answer(model, {"i": [0]}, signature="add", sequence_id=f"near {n}", **place) for n in range(4)]

    totals(sequence_start=True)
    yield
    assert (totals(sequence_end=True), api.pids()) == ([[102]] * 4, pids)


@pytest.mark.parametrize("target", ["auto", "cpu", "torch", "ml-drift"])
def test_infer_and_compare_refuse(api, unharmed, target):
    model = api.upload(pairwise())
    refused(api.infer(model, {"x": [1] * HUGE}, target=target), 413, "too_large", LIMIT, f"[[{HUGE}]]")
    refused(api.infer(model, {"x": [[1] * HUGE] * 2}, target=target), 413, "too_large", LIMIT)
    compared = api.http.post(f"/models/{model}/compare", json={"inputs": {"x": [1] * HUGE}, "target": target})
    refused(compared, 413, "too_large", LIMIT)


@pytest.mark.parametrize(
    ("route", "fields"), [("verify", {"inputs": {"x": [1] * HUGE}}), ("fix", {"shapes": {"x": [HUGE]}})]
)
def test_verify_and_fix_refuse(api, route, fields):
    refused(api.http.post(f"/models/{api.upload(pairwise())}/{route}", json=fields), 413, "too_large", LIMIT)


@pytest.mark.parametrize("module", [http, grpc], ids=["http", "grpc"])
def test_the_open_protocol_refuses(api, unharmed, module):
    address = api.server.grpc_address if module is grpc else f"127.0.0.1:{api.server.port}"
    inputs = [module.InferInput("x", [HUGE], "FP32").set_data_from_numpy(ones(HUGE)["x"])]
    with module.InferenceServerClient(address) as client, pytest.raises(InferenceServerException, match=LIMIT) as error:
        client.infer(api.upload(pairwise()), inputs)
    assert error.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED")


def test_a_photo_is_refused_and_among_others_fails_alone(api, unharmed):
    model, scaling = api.upload(widening()), {"mean": 0, "std": 255}
    large, small = picture(np.zeros((1000, 1000, 3))), picture(np.zeros((4, 4, 3)))
    refused(api.send(model, large, **scaling), 413, "too_large", LIMIT)

    def predict(*photos):
        files = [("file", photo) for photo in photos]
        return api.http.post(f"/models/{model}/predict", files=files, data={"task": "segmentation", **scaling})

    refused(predict(large), 413, "too_large", LIMIT)
    assert [result.get("code") for result in ok(predict(large, small))["results"]] == ["too_large", None]


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")
def test_a_workers_own_limit_counts(api, unharmed):
    model, workers = api.upload(pairwise()), [psutil.Process(pid) for pid in api.pids()]
    before = [worker.rlimit(resource.RLIMIT_AS) for worker in workers]
    try:
        for worker, (_, hard) in zip(workers, before, strict=True):
            worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + GIB, hard))
        refused(api.infer(model, {"x": [1] * 18_000}, target="cpu"), 413, "too_large", "RLIMIT_AS")
        assert api.answer(model, {"x": [1] * 1000}, target="cpu") == 1_000_000
    finally:
        for worker, limits in zip(workers, before, strict=True):
            worker.rlimit(resource.RLIMIT_AS, limits)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does the limit follow free memory")
def test_a_worker_never_raises_a_limit_that_it_is_given_while_it_runs():
    program = f"""
import resource
from litesplit.config import Limits
from litesplit.workers.worker.memory import follow_free_memory
follow_free_memory(Limits())
resource.setrlimit(resource.RLIMIT_DATA, ({GIB // 2}, resource.getrlimit(resource.RLIMIT_DATA)[1]))
for _ in range(2):
    follow_free_memory(Limits())
print(resource.getrlimit(resource.RLIMIT_DATA)[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) == GIB // 2


def test_memory_that_runs_out_all_the_same_ends_the_request_and_not_the_worker(monkeypatch):
    def fail(*_):
        raise MemoryError

    worker = test_turns.Worker(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(OpenRequest, "result", fail)
        assert isinstance(worker.reply(worker.ask("a", test_turns.samples(1))).error, TooLarge)
    assert worker.reply(worker.ask("a", test_turns.samples(1))).result.outputs["y"].tolist() == [[0, 2]]
