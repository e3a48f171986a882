import asyncio
from unittest.mock import Mock

import pytest

from litesplit.api.service import catalog
from litesplit.config import Config, Limits
from litesplit.errors import StoreUnavailable
from litesplit.workers.pool.routing import Pool


def test_known_settings_outlast_an_outage_and_unknown_ones_are_never_guessed(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "FRESH_SECONDS", 0)
    models, outage = catalog.Catalog(Config(str(tmp_path)), Pool([], Limits()), Mock(generation=0)), StoreUnavailable()
    models.store.settings = Mock(side_effect=[b'{"top_k": 1}', outage, b'{"top_k": 2}', outage])
    assert [asyncio.run(models.cached_settings("a")).top_k for _ in range(3)] == [1, 1, 2]
    with pytest.raises(StoreUnavailable):
        asyncio.run(models.cached_settings("b"))
