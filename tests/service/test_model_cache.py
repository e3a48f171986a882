from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from app.config import Limits
from app.engine.runtime.device import open_device
from app.errors import StoreUnavailable
from app.workers import model_cache
from tests.graphs import scaler


def test_a_store_that_failed_is_not_asked_again_for_each_waiting_request(monkeypatch):
    monkeypatch.setattr(model_cache, "time", clock := SimpleNamespace(monotonic=lambda: 100))
    store = Mock(**{"content.side_effect": [StoreUnavailable("It is silent."), scaler()]})
    cache = model_cache.ModelCache(store, Limits(), open_device("cpu"), SimpleNamespace(threads=1, sharers=1))
    for model_id in "aab":
        with pytest.raises(StoreUnavailable, match="silent"):
            cache.get(model_id)
    assert store.content.call_count == 1
    clock.monotonic = lambda: 100 + model_cache.STORE_REST_SECONDS
    cache.get("a")
    assert cache.ids == ("a",)
