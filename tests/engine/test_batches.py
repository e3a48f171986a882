"""Several samples as one array, from the runner's inputs to its outputs."""

import mmap
from collections import deque
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litesplit.engine.options import RunOptions, TargetOptions
from litesplit.engine.runtime.backends.batch import Batch, leaves, row_count, take_rows
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tensors.outputs import BatchOutputs, rows_of
from litesplit.engine.tflite.reader import read_model
from tests.graphs import interrupted, lookup, nonzero, scaler


def runner_of(content, device=None):
    return ModelRunner(read_model(content), device or open_device("cpu"), strict=True)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_taking_rows_keeps_each_once_and_in_order(sizes, takes):
    starts = np.cumsum([0, *sizes])
    batches = [Batch({0: np.arange(start, start + rows)}, rows) for start, rows in zip(starts, sizes, strict=False)]
    waiting, taken = deque(batches), []
    while waiting:
        rows, left = takes[len(taken) % len(takes)], row_count(waiting)
        taken += (chunk := take_rows(waiting, rows))
        assert row_count(chunk) == min(rows, left)
    assert taken == leaves(batches)
    assert np.concatenate([batch.values[0] for batch in taken]).tolist() == list(range(sum(sizes)))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.data())
def test_any_rows_can_be_cut_from_parts(sizes, data):
    whole = np.arange(sum(sizes))
    parts = [BatchOutputs(len(x), {"y": x}) for x in np.split(whole, np.cumsum(sizes)[:-1])]
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = data.draw(st.integers(start + 1, len(whole)))
    cut = rows_of(parts, start, stop)
    assert [part.sample(row)["y"] for part in cut for row in range(part.rows)] == list(range(start, stop))


@pytest.mark.parametrize("target", ["torch", "cpu", "litert-gpu"])
def test_samples_that_run_alike_get_no_object_each(monkeypatch, target):
    runner, options = runner_of(interrupted()), RunOptions(None, TargetOptions(target))
    x = np.random.default_rng(0).random((50, 8, 8, 4), np.float32)
    alone = [runner.run({"x": sample}, options).outputs for sample in x]
    monkeypatch.setattr(Batch, "copy", copy := Mock())
    for name, got in runner.run({"x": x}, options).outputs.items():
        np.testing.assert_allclose(got, np.concatenate([each[name] for each in alone]), rtol=1e-5)
    assert not copy.called


@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_rows_part_only_where_they_fault_or_differ_in_shape(target):
    def parts(content, inputs):
        runner = runner_of(content)
        complete(runner.start([request := runner.request(inputs, RunOptions(None, TargetOptions(target)))]))
        return request.outputs()

    faulted = parts(lookup(), {"i": np.int32([[0], [1], [9], [2], [0]])})
    assert [(part.rows, bool(part.error)) for part in faulted] == [(2, False), (1, True), (2, False)]
    ragged = parts(nonzero(), {"x": np.array([np.arange(3) < n for n in (1, 1, 2)])})
    assert [len(x) for part in ragged for row in range(part.rows) for x in part.sample(row).values()] == [1, 1, 2]


def test_samples_in_pinned_memory_go_to_the_device_from_where_they_lie(capturing, monkeypatch):
    runner, graph_api = runner_of(scaler(shape=(1, 1 << 14)), capturing), capturing.graph_api
    graph_api.pin(memory := np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8))
    sources, submit = [], graph_api.submit

    def noting(buffers, uploads, *others):
        sources.append([source.data_ptr() for source, _ in uploads])
        return submit(buffers, uploads, *others)

    monkeypatch.setattr(graph_api, "submit", noting)
    rows = memory.view(np.float32).reshape(16, -1)
    for turn in range(RUNS_BEFORE_CAPTURE + 2):
        rows[...] = np.arange(16)[:, None] + turn
        pieces = rows[9:11], rows[2:3]
        complete(runner.start(requests := [runner.request({"x": x}, RunOptions()) for x in pieces]))
        for request, x in zip(requests, pieces, strict=True):
            np.testing.assert_array_equal(runner.result(request).outputs["y"], 2 * x)
    assert runner.result(requests[0]).partitions[0].tier == "graph"
    assert sources[-1] == [x.ctypes.data for x in pieces]
    np.testing.assert_array_equal(runner.run({"x": rows[:3].copy()}).outputs["y"], 2 * rows[:3])
    assert len(sources[-1]) == 1
