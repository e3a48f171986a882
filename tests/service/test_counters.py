import asyncio
import os

import pytest

from litesplit.api.service import counters
from litesplit.api.service.usage import Usage
from litesplit.errors import StoreUnavailable

IDS = [f"{number:02x}" * 32 for number in range(40)]


@pytest.fixture
def process(monkeypatch):
    """Makes the usage of one of two HTTP processes, each with room for seven entries."""
    monkeypatch.setattr(counters, "_SLAB_BYTES", 8 * counters._ENTRY_BYTES)
    memory = counters.new_counters(2)
    yield lambda index: Usage(counters.Counters(memory, index))
    os.close(memory)


def fail_once(usage, model_id):
    with usage.counting(model_id):
        pass


def test_deleted_models_leave_their_room_to_new_ones_in_every_process(process):
    first, second = process(0), process(1)
    fail_once(second, kept := IDS[0])
    for turn, model_id in enumerate(IDS[1:]):
        second = process(1) if turn % 5 == 0 else second
        for usage in first, second:
            usage.note_loaded(model_id)
            usage.note_unloaded(model_id, "name")
            fail_once(usage, model_id)
        assert {model: use.failures for model, use in first.totals().models.items()} == {kept: 1, model_id: 2}
        first.forget([model_id])
    with second.counting(kept):
        assert (first.totals().waiting, list(first.totals().models)) == (1, [kept])


def test_a_store_that_is_down_costs_no_series(process, caplog):
    async def down():
        raise StoreUnavailable("The store failed")

    fail_once(usage := process(0), IDS[0])
    asyncio.run(usage.forget_deleted(down))
    assert list(usage.totals().models) == IDS[:1] and "The store failed" in caplog.text
