from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from litesplit.config import Limits
from litesplit.engine.backends.torch.device import open_device
from litesplit.engine.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.errors import StoreUnavailable
from litesplit.workers.worker import model_cache
from tests.engine.stand_ins import HostGraphApi, replaying
from tests.graphs import scaler


def test_a_store_that_failed_is_not_asked_again_for_each_waiting_request(monkeypatch):
    monkeypatch.setattr(model_cache, "time", clock := SimpleNamespace(monotonic=lambda: 100))
    store = Mock(**{"content.side_effect": [StoreUnavailable("It is silent."), scaler()]})
    cache = model_cache.ModelCache(store, Limits(), open_device("cpu"), SimpleNamespace(threads=1, workers_on_device=1))
    for model_id in "aab":
        with pytest.raises(StoreUnavailable, match="silent"):
            cache.get(model_id)
    assert store.content.call_count == 1
    clock.monotonic = lambda: 100 + model_cache.STORE_BACKOFF_SECONDS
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
    assert (cache.ids, len(cache.device.graphs.entries)) == (("a", "b", "c"), 3)
    graph_api.share = 0.9
    cache.trim()
    assert (cache.ids, len(cache.device.graphs.entries), graph_api.share) == (("b", "c"), 0, 0)


def test_pinned_buffers_count_towards_a_workers_memory(monkeypatch):
    monkeypatch.setattr(model_cache, "resident_bytes", lambda: 0)
    cache = cache_with_graphs(HostGraphApi(), Limits(worker_memory_bytes=5 << 20))
    assert cache.device.pinned_bytes == 6 << 20
    cache.trim()
    assert (cache.ids, cache.device.pinned_bytes) == (("b", "c"), 4 << 20)
