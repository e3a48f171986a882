"""Like requests as one call, and the slots that a call lends, with the test in the worker's place."""

import asyncio
import os
import socket
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tensors.outputs import BatchOutputs, joined
from litesplit.errors import DeadlineExceeded, ExecutionFault, TooLarge
from litesplit.workers.ipc.channel import WorkerChannel
from litesplit.workers.ipc.messages import Call, Cancel, Infer, Inferred, Reply, WorkerEnded
from litesplit.workers.ipc.shared_memory import map_memory_file, offset_in
from litesplit.workers.ipc.supervision import WorkerSpec, new_heartbeat_file
from litesplit.workers.pool import link as links
from litesplit.workers.pool import merging
from tests.service.test_channel import new_arena

# A sample is large enough for a slot.
WIDTH = 8192
RAN = PartitionRun("torch", "cpu", "eager", True, 1)


def job(value, rows=1, width=WIDTH, model="m"):
    return Infer(model, "k", {"x": np.full((rows, width), value, np.float32)}, rows, TargetOptions(), Precision.EXACT)


class FarEnd:
    """A link, and what its worker would see."""

    def __init__(self, link, acceptor, arena):
        self.link, self.arena, self.merger = link, arena, merging.Merger(link)
        connection, memory = socket.recv_fds(acceptor, 1, 2)[1]
        self.channel = WorkerChannel(socket.socket(fileno=connection), map_memory_file(memory))

    def ask(self, asked, seconds=600):
        async def asking():
            return await self.merger.call(asked, time.monotonic() + seconds)

        return asyncio.create_task(asking())

    async def received(self):
        for _ in range(30):
            await asyncio.sleep(0)
        return [message for message, _ in self.channel.receive()]

    async def answer(self, call, *parts, error=None):
        parts = parts or [BatchOutputs(call.job.rows, {"y": 2 * call.job.inputs["x"]}, (RAN,))]
        result = None if error else Inferred(parts, "m", "torch", "exact", call.job.rows, 0, 0, 4, None)
        self.channel.send(Reply(call.call_id, result, error), call.reply_slot)
        self.channel.flush()
        await asyncio.sleep(0.01)

    async def learn(self):
        """Have the link learn that four rows make a batch."""
        first = self.ask(job(0))
        await self.answer(*await self.received())
        await first

    @property
    def is_all_free(self):
        return self.arena.allocate(len(self.arena.memory)) is not None


@contextmanager
def far_end(monkeypatch):
    connector, acceptor = socket.socketpair(type=socket.SOCK_DGRAM)
    spec = WorkerSpec("w", "inference", "cpu", 1, 1, connector.fileno(), new_heartbeat_file(), sequences_fd=-1)
    with connector, acceptor, new_arena(1 << 20) as arena:
        for module in links, merging:
            monkeypatch.setattr(module, "own_arena", lambda: arena)
        # A pause of the test's process must not tell two like timeouts apart.
        monkeypatch.setattr(merging, "time", SimpleNamespace(monotonic=lambda: time.monotonic() - 1e15))
        monkeypatch.setattr(merging, "_GATHERING_SECONDS", 600)
        with closing(links.LocalLink(spec)) as link:
            end = FarEnd(link, acceptor, arena)
            with closing(end.channel):
                yield end
    os.close(spec.heartbeat_fd)


@pytest.fixture
def play(monkeypatch):
    async def playing(scene):
        with far_end(monkeypatch) as end:
            await scene(end)

    return lambda scene: asyncio.run(playing(scene))


def first_column(inferred):
    return joined(inferred.parts, False).arrays["y"][:, 0].tolist()


def test_requests_that_come_some_turns_apart_merge_until_waiting_has_been_in_vain(play):
    async def scene(end):
        async def calls_for(*values):
            asked = []
            for value in values:
                asked.append(end.ask(job(value)))
                for _ in range(5):
                    await asyncio.sleep(0)
            for call in (calls := await end.received()):
                await end.answer(call)
            assert [first_column(await each) for each in asked] == [[2 * value] for value in values]
            return len(calls)

        await end.learn()
        assert await calls_for(1, 2, 3) == 1
        assert await calls_for(4) == 1
        assert await calls_for(5, 6, 7) == 2

    play(scene)


def test_like_requests_of_one_turn_go_as_one_call_up_to_a_batch(play):
    async def scene(end):
        await end.learn()
        asked = [end.ask(each) for each in (job(1), job(2, rows=2), job(3), job(4), job(5, width=3), job(6, model="n"))]
        hurried = end.ask(job(7), seconds=100)
        calls = await end.received()
        assert sorted(call.job.inputs["x"][:, 0].tolist() for call in calls) == [[1, 2, 2, 3], [4], [5], [6], [7]]
        assert end.link.load + end.merger.extra_load == 7
        (merged,) = (call.job for call in calls if call.job.is_separate)
        assert offset_in(end.channel.arena, merged.inputs["x"]) is not None
        for call in calls:
            await end.answer(call)
        assert [first_column(await each) for each in (*asked, hurried)] == [[2], [4, 4], [6], [8], [10], [12], [14]]
        assert (end.link.load, end.merger.extra_load) == (0, 0)

    play(scene)


def test_a_fault_or_a_fallback_is_its_own_requests(play):
    async def scene(end):
        await end.learn()
        asked = [end.ask(job(n)) for n in range(3)]
        noted = PartitionRun("litert", "cpu", "eager", False, 1, note="A NaN.")
        sound, fallen = (BatchOutputs(1, {"y": np.ones((1, 1))}, (ran,)) for ran in (RAN, noted))
        await end.answer(*await end.received(), sound, BatchOutputs(1, {}, error=ExecutionFault("Bad.")), fallen)
        parts = [(await each).parts for each in asked]
        assert [(part.partitions, bool(part.error)) for (part,) in parts] == [
            ((RAN,), False),
            ((), True),
            ((noted,), False),
        ]

    play(scene)


def test_requests_whose_merged_call_is_refused_go_again_alone(play):
    async def scene(end):
        await end.learn()
        asked = [end.ask(job(n)) for n in (1, 2)]
        await end.answer(*await end.received(), error=TooLarge("Together."))
        for call in await end.received():
            await end.answer(call)
        assert [first_column(await each) for each in asked] == [[2], [4]]

    play(scene)


def test_a_merged_call_is_cancelled_only_once_all_have_left(play):
    async def scene(end):
        await end.learn()
        first, second = end.ask(job(1)), end.ask(job(2))
        (call,) = await end.received()
        first.cancel()
        assert not await end.received()
        second.cancel()
        assert await end.received() == [Cancel(call.call_id)]

    play(scene)


@pytest.mark.parametrize("has_left", [True, False], ids=["hung up", "deadline"])
@pytest.mark.parametrize("has_ended", [True, False], ids=["the worker ends", "the worker answers"])
def test_a_slot_stays_lent_until_the_worker_has_answered_or_ended(play, has_left, has_ended):
    async def scene(end):
        await end.learn()
        asked = end.ask(job(1), seconds=600 if has_left else 0.05)
        call, *_ = await end.received()
        assert isinstance(call, Call) and call.reply_slot is not None
        if has_left:
            asked.cancel()
        with pytest.raises(asyncio.CancelledError if has_left else DeadlineExceeded):
            await asked
        later = end.ask(job(2))
        *_, other = await end.received()
        call.reply_slot[:] = 255
        assert (call.job.inputs["x"] == 1).all() and (other.job.inputs["x"] == 2).all()
        await end.answer(other)
        assert first_column(await later) == [4]
        del later, asked
        await asyncio.sleep(0)
        assert not end.is_all_free
        if has_ended:
            end.channel.socket.close()
            await asyncio.sleep(0.01)
        else:
            await end.answer(call, error=WorkerEnded(False))
        assert end.is_all_free

    play(scene)
