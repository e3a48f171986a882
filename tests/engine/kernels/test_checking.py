"""What the first-use check catches, with faults planted in right kernels, and what it must let pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import litesplit
from litesplit.doctor.models import SAMPLES
from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.torch.own_kernels.checking import PATTERNS, KernelChecker, patterns
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.backends.torch.tracing.recording import Spec
from litesplit.engine.runtime.kernels.launch import Launch
from litesplit.engine.runtime.kernels.vectors import Suppress
from litesplit.engine.runtime.kernels.windows import Depthwise, FloatDepthwise
from litesplit.engine.tensors.measuring import random_sample
from tests.engine.cases.layers import sliding
from tests.engine.harness import Engine, assert_same, oracle_for
from tests.engine.kernels.cases import IMAGE, QuantizedNet, of_graph
from tests.engine.kernels.harness import selector_of
from tests.engine.kernels.test_selection import BLOCK, RUN
from tests.engine.stand_ins import HostGraphApi, SmallMemory
from tests.graphs import packed

ORACLE = oracle_for(BLOCK.content)
ON_A_REQUEST = "node 1 (DEPTHWISE_CONV_2D) gave other results on a request"


def float_depthwise(net):
    x = net.input(IMAGE)
    return net("DEPTHWISE_CONV_2D", x, net.weights(1, 3, 3, 19), net.weights(19), **sliding(depth_multiplier=1))


def plant(monkeypatch, is_struck, strike=lambda result: result.add_(1)):
    """Spoil the depthwise kernel's result wherever `is_struck` holds for its input."""

    def run(launch, tile, rows, tensors):
        result = RUN(launch, tile, rows, tensors)
        if isinstance(launch.kernel, Depthwise | FloatDepthwise) and is_struck(tensors[0].view(rows, *IMAGE[1:])):
            strike(result)
        return result

    monkeypatch.setattr(Launch, "run", run)


def in_a_row(holds):
    return lambda rows: any(map(holds, rows))


def has_border(edge, inside):
    return in_a_row(lambda x: (x[0] == edge).all() and (x[:, -1] == edge).all() and (x[1:-1, 1:-1] == inside).all())


FAULTS = {
    "low codes": in_a_row(lambda x: x.min() < x.max() < -60),
    "high codes": in_a_row(lambda x: x.max() > x.min() > 60),
    "the lowest code": in_a_row(lambda x: x.max() == -128),
    "the highest code": in_a_row(lambda x: x.min() == 127),
    "a low border": has_border(-128, 127),
    "a high border": has_border(127, -128),
    "one row": lambda rows: len(rows) == 1,
    "several rows": lambda rows: len(rows) > 1,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_rare_inputs_is_found_before_any_request_meets_it(fault, on_card, monkeypatch):
    plant(monkeypatch, FAULTS[fault])
    (row,) = Engine(BLOCK.content, on_card).rows(BLOCK.samples[:1])
    assert (row.ran[0].fused_nodes, on_card.kernels.dropped) == (3, 1)
    assert "node 1 (DEPTHWISE_CONV_2D) gave other results, so" in row.ran[0].note


@pytest.mark.parametrize("holds", [lambda x: x.max() <= 0, lambda x: x.min() == 1, lambda x: x[0].max() < x[1, 1, 0]])
def test_floats_are_checked_on_the_same_patterns(holds, on_card, monkeypatch):
    case = of_graph(float_depthwise, 1, 1)
    plant(monkeypatch, in_a_row(holds))
    assert "gave other results, so" in Engine(case.content, on_card).rows(case.samples[:1])[0].ran[0].note


def test_a_wrong_index_among_floats_is_found_under_fast_too(on_card, monkeypatch):
    def run(launch, *args):
        result = RUN(launch, *args)
        if isinstance(launch.kernel, Suppress):
            result[:, launch.kernel.rounds] += 1
        return result

    monkeypatch.setattr(Launch, "run", run)
    model = SAMPLES["suppression of boxes"].model()
    engine = Engine(model.source, on_card, precision=Precision.FAST)
    assert "gave other results, so" in engine.rows([random_sample(model, engine.signature)])[0].ran[0].note


def test_wide_integers_reach_both_ends_and_the_small_indices():
    (rows,) = patterns([Spec((400,), torch.int32)])
    assert (rows.min(), rows.max()) == (-256, 255)
    assert ((rows[0] >= 0) & (rows[0] < 8)).sum() > 40


def test_a_binary_is_checked_once_for_all_batch_sizes_and_models(on_card, monkeypatch):
    seen = []
    plant(monkeypatch, lambda rows: seen.append(len(rows)))
    for count in 2, 3:
        Engine(BLOCK.content, on_card).rows(BLOCK.samples[:count])
    assert seen == [1, PATTERNS - 1, 2, 3]


def prepared(device, count, precision=Precision.EXACT):
    """An engine whose kernels have passed their checks and, on made-up rows, reached their last tier."""
    engine = Engine(BLOCK.content, device, precision=precision)
    for _ in range(RUNS_BEFORE_CAPTURE):
        rows = [replace(engine.row(x), is_trial=True) for x in BLOCK.samples[:count]]
        complete(engine.executable.run(rows))
    assert (rows[0].ran[0].fused_nodes, device.kernels.dropped) == (4, 0)
    return engine


def answered(engine, samples):
    rows = engine.rows(samples)
    for row, sample in zip(rows, samples, strict=True):
        assert_same(engine.outputs(row), ORACLE(sample))
    return rows[0].ran[0]


@pytest.mark.parametrize(("count", "precision"), [(1, Precision.EXACT), (3, Precision.EXACT), (1, Precision.FAST)])
def test_a_fault_that_only_a_request_shows_gets_torch_s_answer_and_costs_that_kernel(
    count, precision, on_card, monkeypatch, caplog
):
    engine = prepared(replace(on_card, graph_api=HostGraphApi()), count, precision)
    plant(monkeypatch, lambda _: True)
    ran = [answered(engine, BLOCK.samples[:count]) for _ in range(1 + RUNS_BEFORE_CAPTURE)]
    assert [(each.fused_nodes, each.tier) for each in ran] == [(0, "eager"), (3, "eager"), (3, "eager"), (3, "graph")]
    assert all(ON_A_REQUEST in each.note for each in ran)
    assert (on_card.kernels.dropped, caplog.text.count(ON_A_REQUEST)) == (1, 1)


def test_a_dropped_kernel_leaves_the_graphs_of_other_batch_sizes(on_card, monkeypatch):
    engine = prepared(replace(on_card, graph_api=HostGraphApi()), 1)
    assert [answered(engine, BLOCK.samples[:1]).tier for _ in range(2)] == ["eager", "graph"]
    plant(monkeypatch, lambda _: True)
    answered(engine, BLOCK.samples)
    assert [answered(engine, BLOCK.samples[:1]).fused_nodes for _ in range(2)] == [3, 3]


def test_all_are_dropped_where_no_launch_is_wrong_alone(on_card, monkeypatch):
    """Only the end of a large batch is wrong, which the few rows that name a culprit cannot show."""
    plant(monkeypatch, lambda rows: len(rows) > PATTERNS, lambda result: result[-1].add_(9))
    ran = answered(Engine(BLOCK.content, on_card), BLOCK.samples * 3)
    assert (ran.fused_nodes, on_card.kernels.dropped) == (0, 3)
    assert "or one of 2 more in its partition, gave other results on a request" in ran.note


def test_a_trace_that_runs_with_the_host_is_checked_on_a_request_too(on_card, monkeypatch):
    net = QuantizedNet()
    y = net.layer(net.codes(*IMAGE), 3, "DEPTHWISE_CONV_2D")
    is_positive = net("GREATER", net.op("DEQUANTIZE", y, dtype="float32"), 0.0, dtype="bool")
    content = packed(net.graph(y, net.op("WHERE", is_positive, shape=(-1, 4), dtype="int64")))
    sample = {name: np.full_like(x, 17) for name, x in net.samples()[0].items()}
    plant(monkeypatch, in_a_row(lambda x: (x == 17).all()))
    engine = Engine(content, on_card)
    (row,) = engine.rows([sample])
    assert_same(engine.outputs(row), oracle_for(content)(sample))
    assert "node 0 (DEPTHWISE_CONV_2D) gave other results on a request" in row.ran[0].note


@pytest.mark.parametrize("special", [0, np.inf], ids=["finite", "infinite"])
def test_rounding_that_moves_codes_and_indices_drops_nothing(special, on_card, monkeypatch):
    def rounded(net):
        y = float_depthwise(net)
        codes = net.to("QUANTIZE", y, scale=0.002)
        return y, codes, net("ARG_MAX", codes, net.ints(3), dtype="int64", output_type=4)

    case, searches, search = of_graph(rounded, 3, 3), [], KernelChecker._wrong_launches
    monkeypatch.setattr(KernelChecker, "_wrong_launches", lambda *args: searches.append(1) or search(*args))
    plant(monkeypatch, lambda _: True, lambda result: result.add_(2e-4).nan_to_num_(0, np.nan, np.nan))
    (x,) = case.samples[0].values()
    x.flat[0] = special
    ran = Engine(case.content, on_card).rows(case.samples)[0].ran[0]
    assert (ran.fused_nodes, ran.note, searches) == (3, None, [1])


def test_a_caller_s_own_vmap_passes_through_a_stage_that_is_still_to_be_checked(card):
    model = litesplit.load(BLOCK.content, "torch", device="cpu", kernels="triton", strict=True)
    codes = torch.stack([torch.from_numpy(x) for sample in BLOCK.samples for x in sample.values()])
    (batched,) = model.run(codes).values()
    (mapped,) = torch.vmap(model.module())(codes).values()
    assert torch.equal(mapped, batched)


def test_a_large_batch_is_checked_in_the_memory_of_a_small_one(on_card):
    device = replace(on_card, graph_api=HostGraphApi())
    engine = prepared(device, 1)
    selector = selector_of(engine)
    device.batch_bytes = selector.checker.torch_stage.peak_bytes
    (codes,) = BLOCK.samples[0].values()
    inputs = [torch.from_numpy(codes).expand(16, *codes.shape)]
    # torch's steps hold the sums of a row in int64.
    with SmallMemory(3 * 8 * codes.size):
        selection, _ = selector.run(selector.select(16), 16, inputs, is_trial=False)
    assert (len(selection.stage.fused), selector.needs_check(selection, 16, is_trial=False)) == (4, False)
