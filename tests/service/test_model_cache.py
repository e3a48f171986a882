from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from litesplit.config import DEFAULT_LIMITS, Limits
from litesplit.engine.options import RunOptions, TargetOptions
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.errors import DamagedModel, StoreUnavailable
from litesplit.workers.worker import model_cache, model_source
from tests.engine.stand_ins import HostGraphApi, replaying
from tests.graphs import packed, scaler


def test_a_store_that_failed_is_not_asked_again_for_each_waiting_request(monkeypatch):
    monkeypatch.setattr(model_source, "time", clock := SimpleNamespace(monotonic=lambda: 100))
    store = Mock(
        **{"content.side_effect": [StoreUnavailable("It is silent."), scaler()], "is_reachable.return_value": False}
    )
    cache = model_cache.ModelCache(store, Limits(), open_device("cpu"), SimpleNamespace(threads=1, workers_on_device=1))
    for model_id in "aab":
        with pytest.raises(StoreUnavailable, match="silent"):
            cache.get(model_id)
    assert store.content.call_count == 1
    clock.monotonic = lambda: 100 + model_source.STORE_BACKOFF_SECONDS
    cache.get("a")
    assert cache.ids == ("a",)


def cache_with_graphs(graph_api, limits):
    """Three models, each of which has captured a graph for inputs of 1 MiB."""
    store = Mock(**{"content.return_value": scaler(shape=(1, 1 << 18))})
    cache = model_cache.ModelCache(store, limits, replaying(graph_api), SimpleNamespace(threads=1, workers_on_device=1))
    for model_id in "abc":
        for _ in range(RUNS_BEFORE_CAPTURE):
            cache.get(model_id).run({"x": np.ones((1, 1 << 18), np.float32)})
    return cache


class PoolHolder(HostGraphApi):
    """Its pool, which no one model owns, takes this share of the GPU."""

    share = 0

    @property
    def memory(self):
        return self.share, 1

    def renew_pool(self):
        self.share = 0


def test_a_pool_that_fills_the_gpu_costs_one_model_and_is_then_given_back():
    cache = cache_with_graphs(graph_api := PoolHolder(), Limits())
    cache.trim()
    assert (cache.ids, len(cache.device.graphs)) == (("a", "b", "c"), 3)
    graph_api.share = 0.9
    cache.trim()
    assert (cache.ids, len(cache.device.graphs), graph_api.share) == (("b", "c"), 0, 0)


def test_pinned_buffers_count_towards_a_workers_memory(monkeypatch):
    monkeypatch.setattr(model_cache, "resident_bytes", lambda: 0)
    cache = cache_with_graphs(HostGraphApi(), Limits(worker_memory_bytes=5 << 20))
    assert cache.device.pinned_bytes == 6 << 20
    cache.trim()
    assert (cache.ids, cache.device.pinned_bytes) == (("b", "c"), 4 << 20)


def cache_of(store, limits=DEFAULT_LIMITS):
    return model_cache.ModelCache(store, limits, open_device("cpu"), SimpleNamespace(threads=1, workers_on_device=1))


@pytest.mark.parametrize("error", [StoreUnavailable("It fails."), DamagedModel("It fails.")], ids=["slowly", "damaged"])
def test_one_blob_that_fails_is_left_alone_and_costs_no_other_model(monkeypatch, error):
    monkeypatch.setattr(model_source, "time", SimpleNamespace(monotonic=count().__next__))
    store = Mock(**{"content.side_effect": [error, scaler()], "is_reachable.return_value": True})
    cache = cache_of(store)
    for _ in range(2):
        with pytest.raises(type(error), match="It fails"):
            cache.get("bad")
    cache.get("good")
    assert (cache.ids, store.content.call_count) == (("good",), 2)


def masked():
    """y = the sum of an n by n matrix of ones, plus x. A trace folds the matrix into a constant."""
    net = GraphBuilder()
    x = net.input((-1,), name="x")
    size = net.op("SHAPE", x, shape=[1], dtype="int32", out_type=2)
    square = net.op("CONCATENATION", size, size, shape=[2])
    ones = net.op("TANH", net.op("FILL", square, net.constant(20), shape=(-1, -1), dtype="float32"))
    return packed(net.graph(net.op("SUM", net.op("MUL", ones, x), net.constant([0], "int32"), shape=(-1,), name="y")))


def test_traces_are_bounded_in_bytes_and_the_latest_stays(monkeypatch):
    monkeypatch.setattr(model_cache, "resident_bytes", lambda: 0)
    cache = cache_of(Mock(**{"content.return_value": masked()}), Limits(worker_memory_bytes=8 * (3 << 20)))
    for size in *range(490, 500), 1000:
        assert (cache.get("a").run({"x": np.ones(size, np.float32)}).outputs["y"] == size).all()
        cache.trim()
    (executable,) = cache.get("a").executables.values()
    assert list(executable.segments[0].program.traces) == [((size,),) for size in (497, 498, 499, 1000)]


def test_the_least_recently_used_trace_goes_first(monkeypatch):
    monkeypatch.setattr(model_cache, "resident_bytes", lambda: 0)
    cache = cache_of(Mock(**{"content.return_value": masked()}), Limits(worker_memory_bytes=8 * (3 << 20)))
    for size in 490, 491, 492, 493, 490, 494:
        cache.get("a").run({"x": np.ones(size, np.float32)})
        cache.trim()
    (executable,) = cache.get("a").executables.values()
    assert set(executable.segments[0].program.traces) == {((size,),) for size in (490, 492, 493, 494)}


def test_trimming_counts_as_no_use_of_a_plan_or_of_a_trace():
    cache = cache_of(Mock(**{"content.return_value": masked()}))
    runner = cache.get("a")
    for target, size in ("torch", 1), ("torch", 2), ("cpu", 1), ("torch", 1):
        runner.run({"x": np.ones(size, np.float32)}, RunOptions(target_options=TargetOptions(target)))
    cache.trim()
    (_, oldest, _), _ = runner.executables.popitem()
    (on_torch,) = runner.executables.values()
    assert (oldest.target, on_torch.segments[0].program.traces.popitem()[0]) == ("cpu", ((2,),))


def test_a_lone_model_over_the_budget_loses_its_interpreters_once_for_each_growth(monkeypatch):
    memory = SimpleNamespace(held=0)
    monkeypatch.setattr(model_cache, "resident_bytes", lambda: memory.held)
    cache, kept = cache_of(Mock(**{"content.return_value": masked()}), Limits(worker_memory_bytes=800)), []
    for memory.held in 700, 900, 900, 1100:
        cache.get("a").run({"x": np.ones(3, np.float32)}, RunOptions(target_options=TargetOptions("cpu")))
        cache.trim()
        kept.append(len(cache.get("a").executables))
    assert kept == [1, 0, 1, 0]
