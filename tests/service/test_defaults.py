"""What a server chooses by itself."""

from unittest.mock import Mock

import pytest

from litesplit.config import GIB, Config, Limits
from litesplit.system import threads
from litesplit.system.memory import Supply
from litesplit.workers.pool.routing import Pool
from tests.graphs import scaler
from tests.service.client import ok, own_server
from tests.service.test_predict import GREEN, predict
from tests.task_models import colours


def test_with_no_gpu_what_computes_takes_auto_and_a_report_torch():
    with own_server(target="", decoders="") as api:
        model, ones = api.upload(scaler()), {"x": [[1, 1]]}
        ran = [
            ok(api.infer(model, ones))["execution"],
            ok(predict(api, api.upload(colours()), GREEN))["execution"],
            ok(api.http.post(f"/models/{model}/compare")),
            ok(api.infer(model, ones, precision="exact"))["execution"],
            ok(api.infer(model, ones, precision="fp16"))["execution"],
        ]
        assert [(each["target"], each["precision"]) for each in ran] == [
            *[("auto", "fast")] * 2,
            ("torch", "exact"),
            ("auto", "exact"),
            ("torch", "fp16"),
        ]
        assert ok(api.http.get(f"/models/{model}/partitions"))["target"] == "torch"
        assert len(api.pids("decoder")) == threads.default_processes()
        assert "/compare" in api.server.log and "/predict" not in api.server.log


@pytest.mark.parametrize(
    ("devices", "given", "wanted"),
    [(["cpu"], None, "auto"), (["cpu", "cuda:0"], None, "torch"), (["cuda:0"], "cpu", "cpu")],
)
def test_the_default_target_follows_the_workers_devices(devices, given, wanted):
    pool = Pool([Mock(status=Mock(device=device)) for device in devices], Limits())
    assert pool.default_target(Config("", target=given)) == wanted


@pytest.mark.parametrize(
    ("cores", "gigabytes", "each", "wanted"),
    [(1, 64, 4, 1), (2, 64, 1, 2), (16, 64, 2, 8), (16, 3, 1, 4), (192, 2048, 1, 64)],
)
def test_helper_processes_follow_the_cores_as_far_as_memory_allows(monkeypatch, cores, gigabytes, each, wanted):
    monkeypatch.setattr(threads, "usable_cores", lambda: cores)
    monkeypatch.setattr(threads, "supplies", lambda: [Supply("a container's", gigabytes * GIB, 0)])
    assert threads.default_processes(each) == wanted
