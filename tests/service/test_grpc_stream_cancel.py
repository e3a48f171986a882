"""A stream that its client cancels while the reply to a step is being written."""

import asyncio
from types import SimpleNamespace

import pytest

from litesplit.api.grpc import streaming
from litesplit.errors import NoWorker
from litesplit.workers.ipc.messages import StepOutcome
from litesplit.workers.pool.link import Delivery


async def succeeding():
    await asyncio.sleep(0)


async def failing():
    raise NoWorker("The client has left.")


@pytest.mark.parametrize(
    ("write", "wanted"),
    [(succeeding, [StepOutcome.SENT]), (failing, []), (asyncio.Event().wait, [StepOutcome.IN_DOUBT])],
    ids=["written", "failed", "never ends"],
)
def test_the_step_is_settled_by_what_became_of_the_write(write, wanted, monkeypatch):
    """One that is left unsettled is undone as the stream ends."""
    monkeypatch.setattr(streaming, "_LAST_WRITE_SECONDS", 0.05)
    outcomes = []
    exchange = streaming._Exchange(SimpleNamespace(release=lambda: None), Delivery(""))
    exchange.sequence_id = "a"
    exchange.delivery.tell_worker = outcomes.append

    async def cancelled():
        stream = streaming._Stream(SimpleNamespace(check_time_for_reply=lambda: None, write=lambda _: write()))
        stream._steps["a"] = exchange
        task = asyncio.create_task(stream._write(b"", exchange))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancelled())
    assert outcomes == wanted
