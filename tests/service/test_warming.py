"""Warming, in a worker that runs in this process and with stand-ins for the links to others."""

import asyncio
import time
from math import inf
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest
from cachetools import LRUCache

from litesplit.api.codec.schemas.models import MoveRequest
from litesplit.api.service.names import rollouts
from litesplit.api.service.names.warming import Warmer
from litesplit.config import Config, Limits
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import TieredTrace
from litesplit.engine.tasks.settings import Settings
from litesplit.errors import IncompatibleModel
from litesplit.store.names import HistoryEntry
from litesplit.workers.ipc.messages import Call, SequenceOnOtherModel, SequenceStep, Status, Warm, WorkerEnded
from litesplit.workers.pool.routing import Pool
from litesplit.workers.worker import trial_runs
from tests.engine.stand_ins import replaying
from tests.graphs import accumulator, counting_loop, scaler
from tests.service import test_turns

PLANS = [(TargetOptions(), Precision.EXACT)]


@pytest.fixture
def worker(monkeypatch):
    models = {"double": scaler(), "endless": counting_loop(1, step=0), "old": accumulator(), "new": accumulator(200)}
    monkeypatch.setattr(test_turns, "MODELS", models | {"counted": counting_loop(step=0)})
    return test_turns.Worker(monkeypatch, replaying())


def warmed(worker, model, timeout=60):
    worker.role.accept(
        Call(call_id := next(worker.ids), Warm(model, ["default"], PLANS, timeout), 0, time.monotonic() + 60), None
    )
    return worker.reply(call_id).result


def test_the_first_request_after_a_warm_up_replays_a_graph_and_prepares_nothing(worker):
    assert warmed(worker, "double") == []
    before = worker.role.preparing_seconds
    inferred = worker.reply(worker.ask("double", {"x": np.float32([[1, 2]])})).result
    assert inferred.outputs["y"].tolist() == [[2, 4]] and inferred.execution["partitions"][0]["tier"] == "graph"
    assert worker.role.preparing_seconds == before > 0


def captured_buckets(worker):
    return sorted(bucket for _, bucket in worker.role.device.graphs)


@pytest.fixture
def stopped_clock(monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(trial_runs, "time", Mock(monotonic=lambda: now))


@pytest.mark.parametrize(("room", "buckets"), [(128, [1, 2, 4, 8, 16, 32, 64, 128, 256]), (3, [1, 2, 4])])
def test_a_gpu_captures_every_batch_size_that_evicts_no_other(room, buckets, worker, stopped_clock):
    worker.role.device.graphs = LRUCache(room)
    assert (warmed(worker, "double"), captured_buckets(worker)) == ([], buckets)


def test_batches_that_are_too_slow_to_be_made_are_not_warmed(worker, monkeypatch):
    """A row takes 20 ms, on a clock of the test's own."""
    now, launch = [time.monotonic()], TieredTrace.launch

    def slowly(tiers, columns, count, is_trial):
        now[0] += 0.02 * count
        return launch(tiers, columns, count, is_trial)

    monkeypatch.setattr(TieredTrace, "launch", slowly)
    monkeypatch.setattr(trial_runs, "time", Mock(monotonic=lambda: now[0]))
    assert (warmed(worker, "double"), captured_buckets(worker)) == ([], [1, 2, 4, 8, 16])


def test_a_warm_up_pins_only_a_share_of_the_worker_s_memory(monkeypatch, stopped_clock):
    monkeypatch.setattr(test_turns, "MODELS", {"wide": scaler(shape=(1, 256))})
    worker = test_turns.Worker(monkeypatch, replaying(), worker_memory_bytes=40 << 10)
    assert (warmed(worker, "wide"), captured_buckets(worker)) == ([], [1, 2, 4])


def test_a_cpu_warms_no_batch_past_a_pair(monkeypatch, stopped_clock):
    sizes, launch = [], TieredTrace.launch
    monkeypatch.setattr(TieredTrace, "launch", lambda *args: sizes.append(args[2]) or launch(*args))
    assert (warmed(test_turns.Worker(monkeypatch), "a"), sizes) == ([], [1, 2, 1, 1, 1, 1])


def test_a_batch_on_the_device_is_answered_while_a_warm_up_goes_on(worker, stopped_clock):
    worker.role.accept(Call(warm_up_id := next(worker.ids), Warm("double", ["default"], PLANS, 60), 0, inf), None)
    assert worker.reply(worker.ask("double", {"x": np.float32([[1, 2]])})).result.outputs["y"].tolist() == [[2, 4]]
    assert warm_up_id not in worker.replies


def test_a_model_that_random_inputs_do_not_suit_gets_a_note(worker):
    (note,) = warmed(worker, "endless", timeout=0.05)
    assert "'default' is not warm on torch" in note


def test_a_loop_that_an_input_may_count_is_not_run_on_random_inputs(worker):
    (note,) = warmed(worker, "counted", timeout=0.05)
    assert "keep its loop from ending" in note


def test_a_step_under_a_name_that_has_moved_is_sent_to_its_starts_model(worker):
    def ask(model, starts=False, ends=False):
        return worker.ask(model, {"i": np.int32([0])}, signature="add", step=SequenceStep("s", starts, ends, "prod"))

    worker.reply(ask("old", starts=True))
    astray, last = ask("new"), ask("old", ends=True)
    assert isinstance(worker.reply(astray).error, SequenceOnOtherModel)
    assert worker.reply(last).result.outputs["total"].tolist() == [102]
    assert not worker.role.sequences.models_by_name


def record(model_id):
    return {"id": model_id, "runnable": True, "signatures": [{"key": "default", "inputs": [], "outputs": []}]}


def warmer_of(workers, call, **settings):
    links = [Mock(load=0, status=Status(None, "", "cpu", "inference", "starting")) for _ in range(workers)]
    for number, link in enumerate(links):
        link.name, link.call = str(number), AsyncMock(side_effect=call)
    return Warmer(
        Config("", **settings), Pool(links, Limits()), Mock(cached_record=AsyncMock(side_effect=record))
    ), links


async def report(link, pid):
    link.status = link.status._replace(pid=pid, state="ready")
    link.on_status()
    await asyncio.sleep(0.01)


async def crash_on_bad(job, _):
    if job.model_id == "bad":
        raise WorkerEnded(was_running=True)
    return []


def test_a_start_waits_for_every_worker_and_a_model_that_ends_one_is_not_tried_on_the_next():
    async def run():
        warmer, (first, second) = warmer_of(2, crash_on_bad, warm=("bad", "good"))
        for link in first, second:
            assert not warmer.has_started
            await report(link, 1)
            link.status = link.status._replace(state="starting")
            await report(link, 2)
            assert [call.args[0].model_id for call in link.call.call_args_list] == ["bad", "good"]
        assert warmer.has_started

    asyncio.run(run())


def test_a_model_that_crashes_in_a_rollout_costs_one_worker_and_only_a_good_one_is_announced(monkeypatch):
    monkeypatch.setattr(rollouts, "FRESH_SECONDS", 0)
    catalog = AsyncMock(config=Config("s3://models"), record=AsyncMock(side_effect=record))
    catalog.history.return_value = catalog.change_name.return_value = [HistoryEntry("old", "")]
    catalog.settings.return_value = Settings()

    async def run():
        warmer, links = warmer_of(3, crash_on_bad)
        for link in links:
            await report(link, 1)
        move = rollouts.Rollouts(catalog, warmer, Mock()).move
        with pytest.raises(IncompatibleModel, match="ended a worker twice"):
            await move("prod", MoveRequest(model_id="bad"))
        assert [link.call.call_count for link in links] == [2, 0, 0] and not catalog.change_name.called
        await move("prod", MoveRequest(model_id="good"))
        assert [link.call.call_count for link in links] == [3, 1, 1] and catalog.change_name.called
        assert [call.args for call in catalog.announce.call_args_list] == [("prod", "good"), ("prod", None)]

    asyncio.run(run())
