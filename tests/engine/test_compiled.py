"""The compiled tier, with a compiler in this process. The service's tests cover the child process."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cachetools import LRUCache

from benchmarks.counting import graph_breaks
from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.tiers import compiling
from litesplit.engine.runtime.backends.torch.tiers.compiling import depthwise_as_sums
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.tflite.builder import GraphBuilder, affine
from tests.engine.cases import CASES
from tests.engine.harness import Engine, assert_matches_litert, assert_same, case, f32, oracle_for
from tests.engine.stand_ins import replaying
from tests.engine.test_fusion import attention, built, torch_layer_norm
from tests.engine.test_tiers import doubled, numbered, warmed
from tests.graphs import packed, scaler
from tests.slices import sliced


class Compiler:
    def __init__(self, folder):
        self.folder = folder

    def poll(self, job):
        compiling.compile_to(job, self.folder / job.key)
        return self.folder / job.key


def test_a_whole_partition_is_compiled_then_captured(device, tmp_path):
    content, samples = built(lambda net, x: attention(net, torch_layer_norm(net, net.conv(x))))
    device = replace(device if device.graph_api else replaying(), compiler=Compiler(tmp_path), graphs=LRUCache(8))
    engine = Engine(content, device)
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        for row, sample in zip(rows := engine.rows(samples), samples, strict=True):
            assert_same(engine.on_torch(row), oracle_for(content)(sample), 1e-4)
    assert (rows[0].ran[0].tier, len(device.graphs)) == ("compiled", 1)


@pytest.mark.parametrize("taps", [(3, 3), (1, 5), (2, 1)])
@pytest.mark.parametrize(("strides", "padding", "dilations"), [([1], [0], [1]), ([2, 3], [1, 2], [2, 1])])
@pytest.mark.parametrize("bias", [None, torch.arange(5.0)], ids=["plain", "biased"])
def test_a_depthwise_convolution_as_sums_gives_the_same_integers(taps, strides, padding, dilations, bias):
    x, weights = (torch.randint(-255, 256, shape).float() for shape in ((2, 5, 9, 11), (5, 1, *taps)))
    arguments = x, weights, bias, strides, padding, dilations, False, [0], 5
    assert torch.equal(depthwise_as_sums(*arguments), torch.convolution(*arguments))
    assert depthwise_as_sums(x, weights.repeat(2, 1, 1, 1), None, *arguments[3:]) is NotImplemented


def test_a_mobile_layer_is_compiled_for_the_cpu_with_no_call_to_a_convolution():
    layer = case("DEPTHWISE_CONV_2D", f32(1, 6, 6, 4), f32(1, 3, 3, 4).const, f32(4).const, stride_h=2, stride_w=2)
    engine = Engine(layer.content)
    engine.rows([layer.sample(0)])
    (trace,) = engine.executable.segments[0].program.traces.values()
    job, _ = compiling.export(trace.selector.torch_stage, [torch.zeros(2, 1, 6, 6, 4)], Precision.EXACT, "")
    assert "aten.convolution" not in job.source
    assert "aten.mul" in job.source


def test_the_extremes_of_bytes_that_all_lie_on_one_side_of_zero_survive_compiling(device, tmp_path):
    """A request with values on both sides would let a wrong kernel through its check."""
    net = GraphBuilder()
    below, above = (net.input((2, 99), "int8", name, quantization=affine(0.1)) for name in ("below", "above"))
    axis = net.constant([1], "int32")
    results = (
        *(net.op(op, x, axis, shape=(2,)) for op, x in (("REDUCE_MAX", below), ("REDUCE_MIN", above))),
        *(net.op(op, x, axis, dtype="int32", output_type=2) for op, x in (("ARG_MAX", below), ("ARG_MIN", above))),
        net.op("SOFTMAX", below, quantization=affine(2**-8, -128), beta=1.0),
    )
    values = np.random.default_rng(0).integers(5, 100, (2, 99), np.int8)
    device = replace(device, compiler=Compiler(tmp_path))
    samples = [{"below": -values, "above": values}]
    (row,) = assert_matches_litert(packed(net.graph(*results)), samples, device, steps=RUNS_BEFORE_CAPTURE)
    assert row.ran[0].tier == "compiled"


class Slow:
    def __init__(self, polls):
        self.polls = iter(polls)

    def poll(self, job):
        if isinstance(outcome := next(self.polls), Exception):
            raise outcome
        return outcome


@pytest.mark.parametrize(
    ("outcome", "factor", "tier", "logged"),
    [
        ("file", 2, "compiled", ""),
        ("file", 3, "graph", "other results"),
        (compiling.CompilingFailed("no g++"), 2, "graph", "no g++"),
    ],
)
def test_the_tier_below_serves_until_the_compiled_one_has_proved_itself(
    outcome, factor, tier, logged, monkeypatch, caplog
):
    monkeypatch.setattr(compiling, "load", lambda path, constants: lambda x: [factor * x])
    engine = warmed(scaler(), replaying(compiler=Slow([None, None, outcome])), numbered(3))
    runs = [engine.rows(numbered(3, start=5)) for _ in range(3)]
    assert [(rows[0].ran[0].tier, doubled(engine, rows)) for rows in runs] == [
        (t, [5, 6, 7]) for t in ("graph", tier, tier)
    ]
    assert logged in caplog.text


@pytest.mark.parametrize(
    "case",
    sliced({case.op: case for case in CASES if not (case.refused or case.fault or case.host)}.values(), one_in=3),
    ids=str,
)
def test_no_operator_breaks_the_graph(case):
    engine = Engine(case.content)
    engine.on_torch(engine.rows([case.sample(0)])[0])
    ((_, trace),) = engine.executable.segments[0].program.traces.items()
    assert graph_breaks(trace.selector.torch_stage, Precision.EXACT, torch.device("cpu")) == 0
