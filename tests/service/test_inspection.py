"""Slow jobs in the inspection worker, which is driven here with jobs that only wait."""

import os
import signal
import time
from unittest.mock import Mock

import pytest

from litesplit.config import Config
from litesplit.engine.litert import description
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import DeadlineExceeded, InvalidModel, WorkerLost
from litesplit.workers.ipc.messages import Call, Describe, Reply
from litesplit.workers.worker import inspection
from tests.graphs import chain
from tests.service.client import is_alive

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
RAISED = {"invalid": InvalidModel("It is no model."), "bug": KeyError("the cause")}


def pretend(config, call, file, known):
    if call.job.model_id.startswith("slow"):
        time.sleep(600)
    if call.job.model_id == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if call.job.model_id in RAISED:
        raise RAISED[call.job.model_id]
    return call.job.model_id, None


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(inspection, "inspect", pretend)
    monkeypatch.setattr(inspection, "QUICK_SECONDS", 0.2)
    yield (worker := inspection.InspectionWorker(Config(""), Mock()))
    for call_id in list(worker.jobs):
        worker.cancel(call_id)


def ask(worker, call_id, model_id, seconds=60):
    worker.accept(Call(call_id, Describe(model_id), time.monotonic(), time.monotonic() + seconds), None)


def next_reply(worker):
    while not (replies := list(worker.advance())):
        pass
    (reply,) = replies
    return reply


def forks(worker):
    return [job.fork.pid for job in worker.jobs.values() if job.fork]


def test_any_number_of_slow_jobs_leave_room_for_a_quick_one(worker):
    for call_id in range(inspection.MAX_RUNNING + 1):
        ask(worker, call_id, f"slow {call_id}")
    ask(worker, 99, "quick")
    assert next_reply(worker) == Reply(99, "quick")
    assert len(forks(worker)) <= inspection.MAX_RUNNING and len(worker.jobs) == inspection.MAX_RUNNING + 1


def test_a_job_ends_with_its_caller_or_its_deadline(worker):
    ask(worker, 0, "slow")
    list(worker.advance())
    (abandoned,) = forks(worker)
    worker.cancel(0)
    ask(worker, 1, "slow", seconds=0.1)
    assert isinstance(next_reply(worker).error, DeadlineExceeded)
    assert not is_alive(abandoned) and not worker.has_work


def test_a_crash_costs_only_its_own_job(worker):
    ask(worker, 0, "crash")
    assert isinstance(error := next_reply(worker).error, WorkerLost) and "SIGKILL" in str(error)
    ask(worker, 1, "quick")
    assert next_reply(worker) == Reply(1, "quick")


def test_a_refusal_reaches_the_caller_and_a_bug_only_the_log(worker, caplog):
    ask(worker, 0, "invalid")
    assert isinstance(error := next_reply(worker).error, InvalidModel) and str(error) == "It is no model."
    ask(worker, 1, "bug")
    assert (error := next_reply(worker).error).code == "internal_error" and "the cause" not in str(error)
    assert "the cause" in caplog.text and "in pretend" in caplog.text


def test_a_model_of_many_nodes_is_described_without_xnnpacks_partitioning(monkeypatch):
    monkeypatch.setattr(description, "open_interpreter", opened := Mock(wraps=description.open_interpreter))
    described = description.describe(read_model(chain(2002, ["TANH", "L2_NORMALIZATION"])))
    assert described.runnable and described.signatures[0].outputs[0].shape == (1, 4, 4, 4)
    assert [call.kwargs for call in opened.call_args_list] == [{"xnnpack": False}]
