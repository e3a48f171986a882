"""Which kernels serve: checking, dropping, tuning and remembering, with stand-ins for a GPU's timer and graphs."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.torch.agreement import largest_finite
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.backends.torch.own_kernels import selection, toolchain
from litesplit.engine.runtime.backends.torch.own_kernels.toolchain import OwnKernels
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.kernels.launch import Launch
from litesplit.engine.runtime.kernels.windows import Depthwise
from litesplit.errors import BadConfiguration
from tests.engine.harness import Engine, assert_matches_litert, assert_same, oracle_for
from tests.engine.kernels.cases import QuantizedNet, inverted_residual, of_graph
from tests.engine.stand_ins import HostGraphApi
from tests.engine.test_compiled import Compiler
from tests.graphs import packed

BLOCK = of_graph(inverted_residual, 3, 4)
RUN = Launch.run


def one_code_off(launch, *args):
    result = RUN(launch, *args)
    result.view(-1)[-1] ^= isinstance(launch.kernel, Depthwise)
    return result


def uncompilable(launch, *args):
    if isinstance(launch.kernel, Depthwise):
        raise SyntaxError("at 3:14:\n    some source\nout of resource: shared memory")
    return RUN(launch, *args)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [(one_code_off, "gave other results"), (uncompilable, "failed (SyntaxError: out of resource: shared memory)")],
)
def test_a_bad_kernel_is_dropped_alone_and_once_with_a_log_line_a_count_and_a_note(
    broken, cause, with_kernels, monkeypatch, caplog
):
    monkeypatch.setattr(Launch, "run", broken)
    engine, note = Engine(BLOCK.content, with_kernels), f"kernel for node 1 (DEPTHWISE_CONV_2D) {cause}"
    for count in 1, 3, 1:
        row, *_ = engine.rows(BLOCK.samples[:count])
        assert_same(engine.outputs(row), oracle_for(BLOCK.content)(BLOCK.samples[0]))
        assert (row.ran[0].backend, row.ran[0].fused_nodes) == ("torch", 3)
        assert note in row.ran[0].note
    assert (with_kernels.kernels.dropped, caplog.text.count(note)) == (1, 1)


def test_a_compiler_that_cannot_start_leaves_every_node_to_torch(on_card, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(OwnKernels, "compile", no_compiler)
    (row,) = Engine(BLOCK.content, on_card).rows(BLOCK.samples[:1])
    assert (row.ran[0].backend, row.ran[0].fused_nodes, on_card.kernels.dropped) == ("torch", 0, 3)
    assert "Failed to find C compiler" in row.ran[0].note


def test_a_layer_that_the_gpu_has_no_room_to_check_is_left_to_torch(on_card):
    on_card.usable_bytes = 1000
    engine = Engine(BLOCK.content, on_card)
    (row,) = engine.rows(BLOCK.samples[:1])
    assert_same(engine.outputs(row), oracle_for(BLOCK.content)(BLOCK.samples[0]))
    assert (row.ran[0].backend, row.ran[0].fused_nodes, row.ran[0].note) == ("torch", 0, None)


@pytest.mark.cuda
def test_finding_a_tolerances_scale_takes_little_memory():
    x = torch.tensor([-3, 2, torch.inf, torch.nan], device="cuda").repeat(64, 64, 64, 4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert largest_finite(x) == 3
    assert torch.cuda.max_memory_allocated() - before < 3 * x.nbytes


class Timer:
    """Finds the largest tile the fastest, and runs none."""

    def __init__(self, graph_api=None):
        self.timed, self.graph_api = [], graph_api

    def __call__(self, work):
        assert not getattr(self.graph_api, "is_capturing", False)
        tile, rows, _ = work.args
        self.timed.append(rows)
        return 1 / tile.m


class WatchedGraphApi(HostGraphApi):
    def capture(self, work):
        self.is_capturing = True
        replay = super().capture(work)
        self.is_capturing = False
        return replay


def timed(device, folder=None, conditions="a card", graph_api=None):
    return replace(device, graph_api=graph_api, kernels=OwnKernels(Timer(graph_api), conditions, folder))


def tiles_of(engine, rows):
    (trace,) = engine.executable.segments[0].program.traces.values()
    return [(planned.launch.kernel.tiles(), tile) for planned, tile in trace.selector.tiles[rows].items()]


def test_tiles_are_tuned_once_for_each_batch_size_and_never_inside_a_capture(on_card):
    device = timed(on_card, graph_api=WatchedGraphApi())
    engine = Engine(BLOCK.content, device)
    for count in [1, 3] * (RUNS_BEFORE_CAPTURE + 1):
        row, *_ = engine.rows(BLOCK.samples[:count])
    assert (row.ran[0].tier, row.ran[0].fused_nodes, device.graph_api.captures) == ("graph", 4, 2)
    tried = sum(len(set(candidates)) for candidates, _ in tiles_of(engine, 4))
    assert device.kernels.timer.timed == [1] * tried + [4] * tried
    assert all(tile == candidates[-1] for candidates, tile in tiles_of(engine, 4))


def test_another_process_on_the_same_card_remembers_the_tiles(on_card, tmp_path):
    def tunings(conditions):
        device = timed(on_card, tmp_path / "tiles", conditions)
        assert_matches_litert(BLOCK.content, BLOCK.samples[:1], device)
        return len(device.kernels.timer.timed)

    first = tunings("a card")
    assert (first > 0, tunings("a card"), tunings("another card")) == (True, 0, first)
    for file in filter(Path.is_file, (tmp_path / "tiles").iterdir()):
        file.write_bytes(b"\xff half a fi")
    assert tunings("a card") == first


def test_a_cache_that_cannot_be_written_costs_a_log_line(on_card, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert_matches_litert(BLOCK.content, BLOCK.samples[:1], timed(on_card, tmp_path / "file" / "tiles"))
    assert caplog.text.count("cannot be written") == 1


def test_compiling_leaves_a_request_time_to_be_answered_and_goes_on_with_the_next(on_card, monkeypatch):
    """Each kernel takes 100 s on a clock of the test's own, and each request has 300."""
    now, compile_now = [time.monotonic()], OwnKernels.compile

    def slowly(*args):
        now[0] += 100
        compile_now(*args)

    monkeypatch.setattr(OwnKernels, "compile", slowly)
    monkeypatch.setattr(selection, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(selection, "_COMPILED_TOGETHER", 1)
    engine, ran = Engine(BLOCK.content, replace(on_card, graph_api=HostGraphApi())), []
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        row = replace(engine.row(BLOCK.samples[0]), deadline=now[0] + 300)
        complete(engine.executable.run([row]))
        assert_same(engine.outputs(row), oracle_for(BLOCK.content)(BLOCK.samples[0]))
        ran += row.ran
    assert [(each.fused_nodes, each.tier) for each in ran] == [(0, "eager"), (4, "eager"), (4, "eager"), (4, "graph")]
    assert ["not compiled yet" in (each.note or "") for each in ran] == [True, False, False, False]


def test_ever_new_shapes_are_not_compiled_for_until_they_come_back(on_card):
    net = QuantizedNet()
    x = net.codes(1, -1)
    engine, (name,) = Engine(packed(net.graph(net.to("ADD", x, x))), timed(on_card)), net.samples()[0]
    fused = [engine.rows([{name: np.ones((1, n), np.int8)}])[0].ran[0].fused_nodes for n in (1, 2, 3, 4, 5, 6, 6, 6, 6)]
    assert fused == [1, 1, 1, 1, 0, 0, 0, 0, 1]


def test_kernels_run_on_both_sides_of_a_node_that_needs_the_host(with_kernels):
    net = QuantizedNet()
    y = net.layer(net.codes(1, 2, 2, 19))
    is_positive = net("GREATER", net.op("DEQUANTIZE", y, dtype="float32"), 0.0, dtype="bool")
    picked = net.op("GATHER_ND", y, net.op("WHERE", is_positive, shape=(-1, 4), dtype="int64"), shape=(-1,))
    rows = assert_matches_litert(packed(net.graph(net.to("MUL", picked, picked, scale=9))), net.samples(), with_kernels)
    assert {row.ran[0].fused_nodes for row in rows} == {3}


def test_the_compiled_tier_calls_our_kernels(with_kernels, tmp_path):
    device = replace(with_kernels, compiler=Compiler(tmp_path))
    (row, *_) = assert_matches_litert(BLOCK.content, BLOCK.samples, device, steps=RUNS_BEFORE_CAPTURE)
    assert (row.ran[0].tier, row.ran[0].fused_nodes) == ("compiled", 4)


def test_auto_takes_them_on_a_gpu_alone():
    assert [open_device("cpu", kernels=target_options).kernels for target_options in (Kernels.AUTO, Kernels.TORCH)] == [
        None,
        None,
    ]


@pytest.mark.parametrize(("capability", "is_used"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_a_card_before_sm_80_keeps_torch_s_kernels(capability, is_used, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert toolchain.are_enabled(Kernels.AUTO, torch.device("cuda:0")) == is_used
    assert ("compute capability 7.5" in caplog.text) != is_used
    if not is_used:
        with pytest.raises(BadConfiguration, match=r"capability 7\.5, and they need 8\.0"):
            toolchain.are_enabled(Kernels.TRITON, torch.device("cuda:0"))


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setattr(toolchain, "find_spec", lambda _: None)
    with pytest.raises(BadConfiguration, match="Triton is not installed"):
        open_device("cpu", kernels=Kernels.TRITON)
