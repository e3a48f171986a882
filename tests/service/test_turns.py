"""Slices and turns, in an inference worker that runs in this process, one turn at a time."""

import time
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from litesplit.api.service.inference import RawAnswer, execution_of
from litesplit.config import Config, Limits
from litesplit.engine.options import Precision, RunOptions, TargetOptions
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.tensors.samples import SignatureInputs
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import DeadlineExceeded, ExecutionFault, TooLarge
from litesplit.workers.ipc.messages import Call, Compare, Infer, Reply, SequenceStep, StepOutcome, ticket_of
from litesplit.workers.ipc.shared_memory import anonymous_file
from litesplit.workers.pool.routing import Pool
from litesplit.workers.worker import inference, scheduler
from tests.engine.stand_ins import HostGraphApi, replaying
from tests.graphs import accumulator, counting_loop, interrupted, lookup, scaler

MODELS = {"a": scaler(2), "b": scaler(3), "lookup": lookup(), "split": interrupted(), "loop": counting_loop()}
MODELS |= {"total": accumulator(), "other total": accumulator(1000)}
TARGETS = "torch", "cpu"


class Worker:
    """Every turn is over at its first pause, and a slice on torch has four rows."""

    def __init__(self, monkeypatch, device=None, **limits):
        monkeypatch.setattr(inference, "open_own_device", lambda *_: device or open_device("cpu"))
        monkeypatch.setattr(inference, "ModelStore", lambda _: Mock(content=MODELS.get, tuned=lambda *_: None))
        monkeypatch.setattr(inference, "TURN_SECONDS", -1)
        monkeypatch.setattr(scheduler, "MAX_ROWS", 4)
        monkeypatch.setattr(scheduler, "_MAPPED_SECONDS", 1e6)
        spec = SimpleNamespace(device="cpu", threads=1, workers_on_device=1, sequences_fd=anonymous_file())
        self.role = inference.InferenceWorker(Config("", limits=Limits(**limits)), spec, Mock())
        self.role.cache.trim = Mock()
        self.ids, self.replies = count(), {}
        # Of each call whose rows are not separate, and whose reply is therefore kept as its caller would see it.
        self.samples = {}
        # What becomes of each reply to a step. None leaves it unsettled.
        self.outcome = StepOutcome.SENT

    def ask(self, model, inputs, target="torch", seconds=600, signature="default", **fields):
        graph = read_model(MODELS[model])
        (taken,) = (SignatureInputs(graph, each) for each in graph.entry_points if each.key == signature)
        given = taken.read(inputs, Limits())
        job = Infer(model, signature, given.stacked, given.count, TargetOptions(target), Precision.EXACT, **fields)
        self.role.accept(call := Call(next(self.ids), job, time.monotonic(), time.monotonic() + seconds), None)
        if not job.is_separate:
            self.samples[call.call_id] = given
        return call.call_id

    def turns(self, most):
        for _ in range(most):
            for reply in self.role.advance():
                self.replies[reply.call_id] = self.as_answered(reply)
                if self.outcome and (ticket := ticket_of(reply.result)) is not None:
                    self.role.steps.settle(ticket, self.outcome)

    def as_answered(self, reply):
        if reply.error or reply.call_id not in self.samples:
            return reply
        (whole,) = reply.result.parts
        outputs = {name: self.samples[reply.call_id].as_requested(x) for name, x in whole.arrays.items()}
        return Reply(reply.call_id, RawAnswer("", outputs, execution_of(reply.result, whole.partitions), None))

    def reply(self, call_id):
        while call_id not in self.replies:
            assert self.role.has_work
            self.turns(1)
        return self.replies[call_id]

    def is_empty(self):
        role = self.role
        return not (role.has_work or role.requests or role.steps.pending)


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def samples(rows):
    return {"x": np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("model", "factor"), [("a", 2), ("b", 3)], ids=["same model", "other model"])
@pytest.mark.parametrize("head_start", [0, 9])
def test_a_small_request_waits_one_turn_behind_large_ones(worker, target, model, factor, head_start):
    behind = [worker.ask("a", samples(40), target) for _ in range(3)]
    worker.turns(head_start)
    small = worker.ask(model, samples(1), target)
    worker.turns(2)
    assert list(worker.replies) == [small]
    assert worker.replies[small].result.outputs["y"].tolist() == [[0, factor]]
    for call_id in behind:
        assert np.array_equal(worker.reply(call_id).result.outputs["y"].reshape(40, 2), 2 * samples(40)["x"])
    assert worker.is_empty()


@pytest.mark.parametrize("target", [*TARGETS, "litert-gpu"])
@pytest.mark.parametrize("has_graphs", [False, True], ids=["cpu", "as on a gpu"])
def test_slices_give_what_the_whole_gives(monkeypatch, target, has_graphs):
    worker = Worker(monkeypatch, replaying(HostGraphApi()) if has_graphs else None)
    inputs = [{"x": np.random.default_rng(n).random((n, 8, 8, 4), np.float32)} for n in (23, 2, 9)]
    calls = [worker.ask("split", each, target) for each in inputs]
    for each, got in zip(inputs, [worker.reply(call_id).result for call_id in calls], strict=True):
        runner = worker.role.cache.get("split")
        whole = runner.request(each, RunOptions(None, TargetOptions(target), Precision.EXACT))
        list(runner.start([whole]))
        ((name, wanted),) = runner.result(whole).outputs.items()
        np.testing.assert_allclose(got.outputs[name], wanted, rtol=1e-5)
        assert got.outputs[name].shape == wanted.shape
        assert all(ran["mapped"] == (ran["backend"] == "torch") for ran in got.execution["partitions"])
    assert worker.is_empty()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("position", [0, 9])
def test_a_fault_names_its_sample_in_the_whole_request_and_ends_it(worker, target, position):
    indices = np.zeros((400, 1), np.int32)
    indices[position] = 7
    call_id = worker.ask("lookup", {"i": indices}, target)
    worker.turns(20)
    assert str(worker.replies[call_id].error).startswith(f"Sample {position}:")
    assert worker.is_empty()


def test_a_reply_that_is_too_large_is_refused_before_it_is_all_computed(monkeypatch):
    call_id = (worker := Worker(monkeypatch, max_reply_bytes=50)).ask("a", samples(400))
    worker.turns(5)
    assert isinstance(worker.replies[call_id].error, TooLarge)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("has_left", [False, True], ids=["deadline", "hung up"])
def test_work_that_nobody_waits_for_stops_and_harms_no_sequence(worker, monkeypatch, target, has_left):
    step = {"signature": "add", "seconds": 6000}
    worker.reply(worker.ask("total", {"i": np.int32([0])}, step=SequenceStep("s", True, False), **step))
    call_id = worker.ask("a", samples(400), target)
    worker.turns(3)
    if has_left:
        worker.role.cancel(call_id)
    else:
        monkeypatch.setattr(inference, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 601))
        monkeypatch.setattr(worker.role.sequences, "expire", Mock())
    worker.turns(2)
    assert worker.is_empty()
    assert isinstance(worker.replies[call_id].error, DeadlineExceeded)
    following = worker.ask("total", {"i": np.int32([1])}, step=SequenceStep("s", False, True), **step)
    assert worker.reply(following).result.outputs["total"] == [103]


@pytest.mark.parametrize("target", TARGETS)
def test_a_short_deadline_never_shortens_what_the_supervisor_allows(worker, target):
    worker.reply(worker.ask("a", samples(9), target, seconds=30))
    assert {call.args for call in worker.role.heartbeat.beat.mock_calls} == {(worker.role.config.timeout,)}


def test_half_done_requests_that_hold_too_much_finish_in_order(monkeypatch):
    worker = Worker(monkeypatch, worker_memory_bytes=4 * 64)
    worker.reply(worker.ask("a", samples(1)))
    first, second = worker.ask("a", samples(80)), worker.ask("a", samples(40))
    worker.reply(first)
    assert worker.role.requests[second].rows_done <= 8
    assert np.array_equal(worker.reply(second).result.outputs["y"], 2 * samples(40)["x"])


@pytest.mark.parametrize("target", [*TARGETS, "auto"])
@pytest.mark.parametrize("faulty", [[0], [2], [0, 1, 5], list(range(6))])
def test_separate_rows_fail_alone(worker, target, faulty):
    indices = np.int32([[7 if row in faulty else row % 3] for row in range(6)])
    parts = worker.reply(worker.ask("lookup", {"i": indices}, target, is_separate=True)).result.parts
    rows = [part.error or part.sample(row) for part in parts for row in range(part.rows)]
    assert [n for n, row in enumerate(rows) if isinstance(row, ExecutionFault)] == faulty
    for n in {*range(6)} - {*faulty}:
        alone = worker.reply(worker.ask("lookup", {"i": indices[n]}, target)).result.outputs
        assert [x.tolist() for x in rows[n].values()] == [x.tolist() for x in alone.values()]


def test_a_cancelled_call_is_answered_only_once_the_device_has_read_its_inputs(monkeypatch):
    worker = Worker(monkeypatch, replaying(graph_api := HostGraphApi()))
    for _ in range(4):
        worker.reply(worker.ask("a", samples(1)))
    call_id = worker.ask("a", samples(1))
    worker.turns(1)
    assert graph_api.queue and worker.role.cancel(call_id) and not worker.role.replies
    assert worker.reply(call_id).error and not graph_api.queue and worker.is_empty()


def test_requests_go_round_a_worker_that_is_in_a_long_call():
    def link(models, is_stalled):
        return Mock(load=0, is_stalled=is_stalled, status=Mock(role="inference", state="ready", models=models))

    links = [link(["a"], True), link([], False)]
    assert Pool(links, Limits()).least_busy("inference", "a") is links[1]


@pytest.mark.parametrize("target", TARGETS)
def test_a_batch_that_is_slower_than_its_pace_gives_way_between_rows(worker, target):
    def loops(limits):
        return {"x": np.ones((len(limits), 2), np.float32), "limit": np.int32(limits)}

    worker.reply(worker.ask("loop", loops([1] * 8), target))
    diverging = worker.ask("loop", loops([1, 2, 3, 4]), target)
    worker.turns(1)
    worker.reply(worker.ask("b", samples(1), target))
    assert worker.role.requests[diverging].queued.rows_started == 4
    assert worker.reply(diverging).result.outputs["y"][:, 0].tolist() == [2, 4, 8, 16]


def test_a_loop_on_torch_reports_each_turn_to_the_supervisor(worker):
    worker.reply(worker.ask("loop", {"x": np.ones(2, np.float32), "limit": np.int32([50]).reshape(())}))
    assert worker.role.heartbeat.beat.call_count > 50


def test_a_comparison_takes_turns_and_stops_when_its_caller_leaves(worker):
    job = Compare("split", "default", None, TargetOptions(), Precision.EXACT)
    for call_id in 100, 101:
        worker.role.accept(Call(call_id, job, time.monotonic(), time.monotonic() + 600), None)
    worker.turns(2)
    small = worker.ask("split", {"x": np.ones((1, 8, 8, 4), np.float32)})
    worker.turns(1)
    assert list(worker.replies) == [small]
    worker.role.cancel(100)
    assert b'"agrees":true' in worker.reply(101).result
    assert worker.is_empty() and 100 not in worker.replies
