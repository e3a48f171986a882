"""A worker whose kernels are still to be compiled and tuned, with stand-ins for a GPU's timer, graphs and compiler."""

import gc
import os
import signal
import time
from concurrent.futures import Future
from functools import partial

import numpy as np
import orjson
import pytest
import torch
import triton

from benchmarks.counting import traced_with_kernels
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.runtime.backends.torch.own_kernels.toolchain import OwnKernels
from litesplit.engine.runtime.backends.torch.tiers.compiling import CompilingFailed
from litesplit.engine.runtime.kernels.windows import Depthwise
from litesplit.workers.compilers import triton_kernels as kernel_compiler
from litesplit.workers.compilers.triton_kernels import KernelCompiler, compile_for
from litesplit.workers.ipc.messages import Call, Compare, Tune, Warm
from litesplit.workers.worker import model_cache
from tests.emulated_card.driver import select_card
from tests.engine.harness import oracle_for
from tests.engine.kernels.cases import QuantizedNet
from tests.engine.kernels.harness import planned_launches
from tests.engine.kernels.test_selection import BLOCK, Timer
from tests.engine.stand_ins import replaying
from tests.graphs import packed, scaler
from tests.service import test_turns
from tests.service.client import is_alive
from tools.local_server import wait_for

SAMPLE = BLOCK.samples[0]
(RIGHT,) = oracle_for(BLOCK.content)(SAMPLE).values()
PAIR = {"x": np.float32([[1, 2]])}


class HeldCompiler:
    """Finishes nothing until it is told to."""

    def __init__(self):
        self.jobs, self.is_held = [], True

    def __call__(self, launch, tile):
        self.jobs.append((launch, future := Future()))
        if not self.is_held:
            future.set_result(None)
        return future

    def finish(self, failing=()):
        self.is_held = False
        for launch, future in self.jobs:
            if isinstance(launch.kernel, failing):
                future.set_exception(CompilingFailed("at 3:14:\nout of registers"))
            else:
                future.set_result(None)


def with_the_host():
    net = QuantizedNet()
    real = net.op("DEQUANTIZE", net.layer(net.codes(1, 5, 7, 19)), dtype="float32")
    return packed(net.graph(net.op("WHERE", net("GREATER", real, 0.0, dtype="bool"), shape=(-1, 4), dtype="int64")))


class ColdWorker(test_turns.Worker):
    def __init__(self, monkeypatch):
        monkeypatch.setattr(test_turns, "MODELS", {"block": BLOCK.content, "other": scaler(), "host": with_the_host()})
        self.compiler, self.timer = HeldCompiler(), Timer()
        self.kernels = OwnKernels(self.timer, compiler=self.compiler)
        batch_bytes = 4 * (traced_with_kernels(BLOCK.content, Precision.EXACT).planned_stage.peak_bytes + RIGHT.nbytes)
        super().__init__(monkeypatch, replaying(kernels=self.kernels, batch_bytes=batch_bytes))

    def served(self, count=1):
        inputs = {name: np.stack([x] * count) for name, x in SAMPLE.items()}
        inferred = self.reply(self.ask("block", inputs)).result
        np.testing.assert_array_equal(*inferred.outputs.values(), [RIGHT] * count)
        return inferred.execution["partitions"][0]

    def start(self, job):
        self.role.accept(Call(call_id := next(self.ids), job, time.monotonic(), time.monotonic() + 600), None)
        return call_id

    def go_idle(self):
        while self.role.has_work:
            self.turns(1)


@pytest.fixture
def worker(card, monkeypatch):
    return ColdWorker(monkeypatch)


def test_torch_answers_until_the_kernels_are_ready_and_the_idle_worker_gets_them_so(worker):
    ran = worker.served()
    assert (ran["fused_nodes"], "not compiled yet" in ran["note"], worker.role.has_work) == (0, True, True)
    worker.compiler.finish()
    worker.turns(1)
    assert len(worker.kernels.matched) == 1, "a turn takes one launch"
    worker.go_idle()
    ran = worker.served()
    assert (ran["fused_nodes"], ran.get("note")) == (4, None)


def test_a_batch_size_that_is_not_tuned_takes_another_s_tiles_at_once(worker, monkeypatch):
    worker.compiler.finish()
    worker.served()
    worker.go_idle()
    with monkeypatch.context() as busy:
        busy.setattr(worker.role.backlog, "take_turn", lambda is_idle: None)
        ran = worker.served(2)
    assert (ran["fused_nodes"], ran.get("note"), set(worker.timer.timed)) == (4, None, {1})
    worker.go_idle()
    assert set(worker.timer.timed) == {1, 2}


def test_a_busy_worker_keeps_most_of_its_time_for_requests(worker, monkeypatch):
    """Each step takes 1 s, on a clock of the test's own."""
    worker.served()
    worker.compiler.finish()
    start, waited, steps = time.monotonic() + 10, 0, []
    monkeypatch.setattr(time, "monotonic", lambda: start + waited + len(worker.kernels.matched))
    for waited in range(5):  # noqa: B007
        worker.role.backlog.take_turn(is_idle=False)
        steps.append(len(worker.kernels.matched))
    assert steps == [1, 1, 1, 2, 2]


def test_a_kernel_that_does_not_compile_is_dropped_alone(worker):
    worker.served()
    worker.turns(1)
    worker.compiler.finish(failing=Depthwise)
    worker.go_idle()
    ran = worker.served()
    assert (ran["fused_nodes"], worker.role.dropped_kernels) == (3, 1)
    assert "failed (CompilingFailed: out of registers)" in ran["note"]


def test_tuning_that_runs_out_of_memory_waits_for_the_next_request(worker, caplog):
    def no_room(_):
        raise torch.OutOfMemoryError

    worker.compiler.finish()
    for timer in no_room, worker.timer:
        worker.kernels.timer = timer
        assert worker.served()["fused_nodes"] == 0
        worker.go_idle()
    assert (worker.served()["fused_nodes"], caplog.text.count("memory ran out")) == (4, 1)


def test_a_model_that_is_unloaded_leaves_the_backlog(worker):
    worker.served()
    worker.role.forget("block")
    gc.collect()
    worker.turns(1)
    assert not worker.role.has_work


@pytest.mark.parametrize("model", ["block", "host"])
def test_a_warm_up_waits_for_the_compiler_while_requests_are_served_and_tunes_every_batch_size(model, worker):
    warm_up = worker.start(Warm(model, ["default"], [(TargetOptions(), Precision.EXACT)], 600))
    worker.turns(10)
    assert worker.reply(worker.ask("other", PAIR)).result.outputs["y"].tolist() == [[2, 4]]
    assert worker.reply(worker.ask(model, SAMPLE)).result.execution["partitions"][0]["fused_nodes"] == 0
    assert warm_up not in worker.replies
    worker.compiler.finish()
    assert worker.reply(warm_up).result == []
    assert (set(worker.timer.timed) >= {1, 2}, worker.role.has_work) == (True, False)
    if model == "block":
        assert set(worker.timer.timed) == {1, 2, 4}
        assert [worker.served()["tier"] for _ in range(2)] == ["eager", "graph"], "a request checks it first"


def test_a_comparison_waits_for_the_kernels_that_will_serve(worker):
    comparison = worker.start(Compare("block", "default", SAMPLE, TargetOptions(), Precision.EXACT))
    worker.turns(20)
    worker.compiler.finish()
    assert orjson.loads(worker.reply(comparison).result)["partitions"][0]["fused_nodes"] == 4


def test_the_timing_of_auto_gives_way_until_its_kernels_are_compiled(worker):
    tuning = worker.start(Tune("block", TargetOptions("auto")))
    worker.turns(10)
    assert worker.compiler.jobs and tuning not in worker.replies
    assert worker.reply(worker.ask("other", PAIR)).error is None


def test_a_first_request_for_auto_waits_for_the_compiler_and_no_other_does(worker, monkeypatch):
    monkeypatch.setattr(model_cache, "stored_timing", lambda store, model_id, conditions, measure: measure())
    first = worker.ask("block", SAMPLE, target="auto")
    worker.turns(10)
    assert worker.reply(worker.ask("other", PAIR)).error is None
    assert worker.compiler.jobs and first not in worker.replies
    worker.compiler.finish()
    np.testing.assert_array_equal(*worker.reply(first).result.outputs.values(), RIGHT)


def compile_for_the_card(launch, tile):
    select_card(90)
    compile_for((9, 0), launch, tile)


def test_a_child_compiles_the_binary_that_the_worker_would(card, monkeypatch, tmp_path):
    net = QuantizedNet()
    # A shape that no other test has left in this process's memory.
    (launch,) = planned_launches(packed(net.graph(net.to("ADD", net.codes(1, 1013), net.codes(1, 1013)))))
    tile, hits = launch.kernel.tiles()[0], []
    # Unlike the child, this process has met other kernels first.
    for other in planned_launches(BLOCK.content):
        other.compile(other.kernel.tiles()[0])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    KernelCompiler(compile_for_the_card, 1)(launch, tile).result()
    launch.compile(tile)
    assert hits == [True]


def obey(pids, order, _):
    with pids.open("a") as file:
        print(os.getpid(), file=file)
    if order == "raise":
        raise SyntaxError("no such thing")
    if order == "crash":
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_child_that_fails_is_reported_and_one_that_has_left_is_replaced(tmp_path):
    compiler = KernelCompiler(partial(obey, pids := tmp_path / "pids"), 1)
    with pytest.raises(CompilingFailed, match="no such thing"):
        compiler("raise", None).result()
    with pytest.raises(CompilingFailed, match="ended with signal SIGKILL"):
        compiler("crash", None).result()
    compiler("nothing", None).result()
    first, same, replacement = pids.read_text().split()
    assert first == same != replacement


def test_an_idle_child_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_compiler, "_IDLE_SECONDS", 0.1)
    KernelCompiler(partial(obey, pids := tmp_path / "pids"), 1)("nothing", None).result()
    wait_for(lambda: not is_alive(int(pids.read_text())))


def test_a_child_that_never_answers_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_compiler, "_COMPILE_SECONDS", 0)
    with pytest.raises(CompilingFailed, match="did not finish"):
        KernelCompiler(partial(obey, tmp_path / "pids"), 1)("nothing", None).result()
