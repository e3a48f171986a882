"""How large a batch may be, and what happens when the GPU's memory runs out all the same."""

import gc

import numpy as np
import pytest
import torch

from litesplit.engine.runtime.backends.torch.cuda import GraphApi
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE, RUNS_BEFORE_GROWING
from tests.engine.cases.layers import sliding
from tests.engine.cases.quantized import KINDS, layer
from tests.engine.harness import Engine, assert_matches_litert
from tests.engine.stand_ins import CudaRuntime, HostGraphApi, SmallMemory, replaying
from tests.engine.test_tiers import doubled, numbered, warmed
from tests.graphs import nonzero, scaler

WIDTH = 256
ROW_BYTES = 4 * WIDTH


def test_dropping_a_graph_leaves_the_others_their_cublas_workspace(monkeypatch):
    runtime = CudaRuntime(monkeypatch)
    graph_api = GraphApi(torch.device("cpu"))
    kept, dropped = graph_api.capture(runtime.multiply), graph_api.capture(runtime.multiply)
    del dropped
    gc.collect()
    kept()
    assert [workspace.is_in_pool for workspace in kept.__self__.workspaces] == [True]
    assert runtime.workspace is None, "eager work would go on using the pool's memory"


@pytest.mark.parametrize("ends_failed_captures", [False, True], ids=["torch 2.11", "later"])
def test_a_failed_capture_leaves_the_next_a_pool_and_the_allocator_free(ends_failed_captures, monkeypatch):
    runtime = CudaRuntime(monkeypatch, ends_failed_captures)
    graph_api = GraphApi(torch.device("cpu"))
    earlier = graph_api.capture(runtime.multiply)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        graph_api.capture(runtime.wait_for_the_host)
    gc.collect()
    graph_api.capture(runtime.multiply)()
    earlier()
    assert (runtime.device_recording, runtime.pool_users[0]) == ({}, 1)


def test_a_capture_that_only_ran_out_of_memory_keeps_the_pool(monkeypatch):
    def allocate():
        if runtime.capturing:
            raise torch.OutOfMemoryError

    runtime = CudaRuntime(monkeypatch, ends_failed_captures=False)
    graph_api = GraphApi(torch.device("cpu"))
    with pytest.raises(torch.OutOfMemoryError):
        graph_api.capture(allocate)
    graph_api.capture(runtime.multiply)
    assert list(runtime.pool_users) == [0]


def test_the_graphs_pool_counts_as_used(monkeypatch):
    runtime = CudaRuntime(monkeypatch)
    graph_api = GraphApi(torch.device("cpu"))
    graph_api.capture(runtime.multiply)
    assert graph_api.memory == (32 << 20, 1 << 30)


def test_a_batch_is_sized_by_the_temporaries_within_its_steps():
    """Requantising holds the float32 sums and two int64 tensors, which is 20 bytes for each byte of its result."""
    row = layer("CONV_2D", KINDS[0], (1, 32, 32, 4), (64, 1, 1, 4), **sliding(fused_activation_function=1))
    engine = Engine(row.content, replaying(batch_bytes=40 * 65536 * 4))
    engine.on_torch(engine.rows([row.sample(0)])[0])
    (tiers,) = engine.executable.segments[0].tiers.values()
    assert 20 * 65536 <= tiers.selector.planned_stage.peak_bytes <= 29 * 65536
    assert tiers.max_rows == 4


def test_a_batch_that_does_not_fit_runs_in_halves_and_grows_back(caplog):
    engine = Engine(scaler(shape=(1, WIDTH)), replaying())
    with SmallMemory(4 * ROW_BYTES) as memory:
        rows = engine.rows(numbered(29, width=WIDTH))
    assert (doubled(engine, rows), rows[0].ran[0].mapped, memory.refusals) == (list(range(29)), True, 3)
    assert "memory ran out at batch size 29" in caplog.text
    (tiers,) = engine.executable.segments[0].tiers.values()
    assert tiers.max_rows == 4
    for _ in range(RUNS_BEFORE_GROWING):
        engine.rows(numbered(1, width=WIDTH))
    assert tiers.max_rows == 8


def test_rows_that_need_the_host_run_in_halves_too():
    samples = [{"x": np.array([True, False, True])}] * 8
    with SmallMemory(48) as memory:
        rows = assert_matches_litert(nonzero(), samples * 8, replaying())
    assert memory.refusals
    assert [len(row.ran) for row in rows] == [1] * 64


def test_one_row_that_does_not_fit_costs_the_graphs_first_and_only_then_the_process():
    device = replaying()
    other = warmed(scaler(), device, numbered(1))
    assert len(device.graphs) == 1
    with SmallMemory(ROW_BYTES - 1), pytest.raises(MemoryError, match="CUDA out of memory"):
        Engine(scaler(shape=(1, WIDTH)), device).rows(numbered(1, width=WIDTH))
    assert (len(device.graphs), device.graph_api.pools) == (0, 2)
    assert doubled(other, other.rows(numbered(1, start=5))) == [5]


class FullAtFirst(HostGraphApi):
    def capture(self, work):
        replay = super().capture(work)
        if self.captures == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return replay


def test_a_capture_that_found_no_memory_is_tried_again(caplog):
    engine = Engine(scaler(), replaying(FullAtFirst()))
    runs = [engine.rows(numbered(1, start=run)) for run in range(2 * RUNS_BEFORE_CAPTURE)]
    assert [rows[0].ran[0].tier for rows in runs] == ["eager"] * (2 * RUNS_BEFORE_CAPTURE - 1) + ["graph"]
    assert [doubled(engine, rows) for rows in runs] == [[run] for run in range(len(runs))]
    assert "memory ran out" in caplog.text
