"""All around CUDA graphs, with a stand-in for the few calls that need a GPU."""

import gc

import numpy as np
import pytest
import torch
from cachetools import LRUCache

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.torch.agreement import agree_up_to_rounding
from litesplit.engine.runtime.backends.torch.device import resolve_devices
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import MAX_ROWS, RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.backends.torch.tracing.recording import bucket_for
from litesplit.errors import BadConfiguration
from tests.engine.cases import CASES
from tests.engine.cases.layers import sliding
from tests.engine.cases.quantized import KINDS, layer
from tests.engine.harness import Engine, assert_matches_litert
from tests.engine.stand_ins import HostGraphApi, replaying
from tests.graphs import lookup, scaler


class FrozenGraphApi(HostGraphApi):
    """Replays nothing, as a graph does where its work happened on the host."""

    def capture(self, work):
        super().capture(work)
        return lambda: None


class FailingGraphApi(HostGraphApi):
    def capture(self, work):
        self.captures += 1
        raise RuntimeError("operation not permitted when stream is capturing")


def numbered(count, start=0, width=2):
    return [{"x": np.full((1, width), start + row, np.float32)} for row in range(count)]


def doubled(engine, rows):
    return [engine.on_torch(row)["y"][0, 0] / 2 for row in rows]


def warmed(content, device, samples):
    engine = Engine(content, device)
    for _ in range(RUNS_BEFORE_CAPTURE):
        engine.rows(samples)
    return engine


def test_buckets():
    assert [bucket_for(rows) for rows in (1, 2, 3, 4, 5, 129)] == [1, 2, 4, 4, 8, 256]


def test_a_graph_takes_over_and_earlier_results_outlive_its_replays(capturing):
    engine = Engine(scaler(), capturing)
    runs = [engine.rows(numbered(3 + run % 2, start=10 * run)) for run in range(RUNS_BEFORE_CAPTURE + 2)]
    assert [rows[0].ran[0].tier for rows in runs] == ["eager"] * (RUNS_BEFORE_CAPTURE - 1) + ["graph"] * 3
    for run, rows in enumerate(runs):
        assert doubled(engine, rows) == list(range(10 * run, 10 * run + len(rows)))


@pytest.mark.parametrize(
    "case", [case for case in CASES if not (case.refused or case.fault or case.host)][::7], ids=str
)
def test_operators_of_every_type_pass_through_the_staging_buffers(case):
    samples = [case.sample(seed) for seed in range(3)]
    assert_matches_litert(
        case.content, samples, replaying(), case.kernels, case.tolerance, steps=RUNS_BEFORE_CAPTURE + 1
    )


def test_a_fault_in_a_replay_fails_its_row_and_no_later_one(capturing):
    def indices(*values):
        return [{"i": np.array([value], np.int32)} for value in values]

    engine = warmed(lookup(), capturing, indices(0, 1, 2, 1))
    assert [bool(row.error) for row in engine.rows(indices(0, 1, 2, 7))] == [False, False, False, True]
    assert [(row.error, row.ran[0].tier) for row in engine.rows(indices(0, 1, 2))] == [(None, "graph")] * 3


@pytest.mark.parametrize(
    ("graph_api", "logged"), [(FrozenGraphApi, "other results"), (FailingGraphApi, "not permitted")]
)
def test_a_bad_capture_is_dropped_once_with_a_log_line(graph_api, logged, caplog):
    device = replaying(graph_api())
    engine = warmed(scaler(), device, numbered(1, start=4))
    rows = engine.rows(numbered(1, start=7))
    assert (doubled(engine, rows), rows[0].ran[0].tier, device.graph_api.captures) == ([7], "eager", 1)
    assert logged in caplog.text


class RoundingGraphApi(HostGraphApi):
    """Gives every `stride`-th byte of the results one higher, as a kernel that rounds otherwise would."""

    def __init__(self, stride, step=1):
        super().__init__()
        self.stride, self.step = stride, step

    def submit(self, buffers, uploads, static_in, replay, static_out):
        def replay_and_round():
            replay()
            static_out[:: self.stride] += self.step

        return super().submit(buffers, uploads, static_in, replay_and_round, static_out)


@pytest.mark.parametrize(
    ("precision", "graph_api", "tier"),
    [
        (Precision.EXACT, RoundingGraphApi(1000), "eager"),
        (Precision.FAST, RoundingGraphApi(3), "graph"),
        (Precision.FP16, RoundingGraphApi(3), "graph"),
        (Precision.FAST, RoundingGraphApi(3, step=20), "eager"),
        (Precision.FP16, FrozenGraphApi(), "eager"),
    ],
)
def test_codes_may_differ_by_a_level_only_where_rounding_is_free(precision, graph_api, tier):
    row = layer("CONV_2D", KINDS[0], (1, 9, 9, 4), (8, 1, 1, 4), **sliding())
    engine = Engine(row.content, replaying(graph_api), precision=precision)
    *_, (last,) = (engine.rows([row.sample(0)]) for _ in range(RUNS_BEFORE_CAPTURE))
    assert last.ran[0].tier == tier


def test_a_near_tie_may_flip_few_indices_and_one_level_may_show_in_floats():
    indices, scores = torch.arange(200), torch.linspace(0, 1, 200)
    assert agree_up_to_rounding([indices * (indices != 7)], [indices], 0, is_quantized=False)
    assert not agree_up_to_rounding([indices + 1], [indices], 0, is_quantized=False)
    assert [agree_up_to_rounding([scores + 2**-8], [scores], 2e-3, has) for has in (False, True)] == [False, True]


def test_ever_new_shapes_capture_nothing():
    device = replaying()
    engine = Engine(scaler(shape=(1, -1)), device)
    for width in range(1, 200):
        engine.rows(numbered(1, width=width))
    assert device.graph_api.captures == 0


def test_graphs_are_bounded_and_an_evicted_one_must_earn_its_place_again():
    device = replaying(graphs=LRUCache(2))
    engine = Engine(scaler(shape=(1, -1)), device)
    for width in sorted([1, 2, 3] * RUNS_BEFORE_CAPTURE):
        engine.rows(numbered(1, width=width))
    assert (device.graph_api.captures, len(device.graphs)) == (3, 2)
    assert engine.rows(numbered(1, width=1))[0].ran[0].tier == "eager"


def test_the_least_recently_used_graph_goes_first_however_often_their_memory_is_counted():
    device = replaying(graphs=LRUCache(2))
    engine = Engine(scaler(shape=(1, -1)), device)

    def tier(width):
        ran = engine.rows(numbered(1, width=width))[0].ran[0]
        assert device.pinned_bytes or not device.graphs
        return ran.tier

    for width in *sorted([1, 2] * RUNS_BEFORE_CAPTURE), 1, *[3] * RUNS_BEFORE_CAPTURE:
        tier(width)
    assert [tier(width) for width in (1, 2, 3)] == ["graph", "eager", "graph"]


def test_a_graph_whose_model_is_gone_evicts_no_other_and_leaves_the_cache_only_between_updates():
    device = replaying(graphs=LRUCache(2))
    kept = warmed(scaler(), device, numbered(1))
    warmed(scaler(), device, numbered(1))
    gc.collect()
    assert len(device.graphs) == 2
    newest = warmed(scaler(), device, numbered(1))
    assert [engine.rows(numbered(1))[0].ran[0].tier for engine in (kept, newest)] == ["graph", "graph"]
    del kept, newest
    gc.collect()
    assert (device.pinned_bytes, len(device.graphs)) == (0, 0)


def test_a_long_batch_goes_in_chunks_that_overlap(capturing, monkeypatch):
    engine = warmed(scaler(), capturing, numbered(MAX_ROWS))
    events, submit = [], capturing.graph_api.submit

    def watched(*arguments):
        events.append("submit")
        wait = submit(*arguments)
        return lambda: (events.append("wait"), wait())

    monkeypatch.setattr(capturing.graph_api, "submit", watched)
    assert doubled(engine, engine.rows(numbered(3 * MAX_ROWS))) == list(range(3 * MAX_ROWS))
    assert events == ["submit", "submit", "wait", "submit", "wait", "wait"]


def test_two_batches_in_flight_do_not_mix(capturing):
    engine = warmed(scaler(), capturing, numbered(2))
    batches = [[Batch.of_sample({0: sample["x"]}) for sample in numbered(2, start)] for start in (10, 20)]
    works = [engine.executable.run(rows) for rows in batches]
    assert [next(work, "ended") for work in works * 2] == [None, None, "ended", "ended"]
    assert [doubled(engine, rows) for rows in batches] == [[10, 11], [20, 21]]


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(BadConfiguration, match="cuda:99"):
        resolve_devices("cuda:99")
