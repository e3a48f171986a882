"""A run's need for memory is worked out from its shapes, and held against what the process may take."""

import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from litesplit.config import GIB, MIB, Limits
from litesplit.engine.options import Precision, RunOptions, TargetOptions
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.measure.compare import compare
from litesplit.engine.runtime.memory import needs as memory_needs
from litesplit.engine.runtime.memory.run_shapes import with_run_shapes
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import TooLarge
from litesplit.system import memory
from litesplit.system.memory import PROCESS_MEMORY, ProcessMemory, Room, Supply
from tests.engine.stand_ins import HostGraphApi, replaying
from tests.graphs import GraphBuilder, packed
from tests.shared_models import Oracle, content_of, each_model, named, needs_models, sample_for


def pairwise():
    """Sums the products of every pair of its n values, and so needs 4 n^2 bytes on the way, in a computed shape."""
    net = GraphBuilder()
    x = net.input((-1,), name="x")
    length = net.op("SHAPE", x, shape=(1,), dtype="int32", out_type=2)
    square = net.op("CONCATENATION", length, length, shape=(2,))
    rows = net.op("BROADCAST_TO", x, square, shape=(-1, -1), version=2)
    products = net.op("MUL", rows, net.op("TRANSPOSE", rows, net.constant([1, 0], "int32")))
    return packed(net.graph(net.op("SUM", products, net.constant([0, 1], "int32"), shape=(), name="y")))


def ones(*shape):
    return {"x": np.ones(shape, np.float32)}


def runner_of(content, device=None, **limits):
    return ModelRunner(read_model(content), device or open_device("cpu"), limits=Limits(**limits))


def on(target):
    return RunOptions(target_options=TargetOptions(target))


@pytest.fixture
def room(monkeypatch):
    """Sets what the process has left, now and once it has freed what it holds."""

    def leave(now, at_most=None):
        monkeypatch.setattr(ProcessMemory, "measure", lambda _: Room(now, at_most or now, "a test's limit"))
        monkeypatch.setattr(PROCESS_MEMORY, "_measured_at", -np.inf)

    return leave


def test_shapes_are_found_for_tensors_that_no_machine_could_hold():
    model = read_model(pairwise())
    (graph,) = with_run_shapes(model, 0, {0: (1_000_000,)})
    assert [graph.tensors[node.outputs[0]].shape for node in graph.nodes][2:5] == [(1_000_000, 1_000_000)] * 3


@each_model(lambda case: len(case.get("shapes", ())) > 1)
def test_the_outputs_shapes_are_litert_s(case):
    model = read_model(content_of(case))
    signature = model.entry_points[0]
    sample = sample_for(case, model, signature, 1)
    given = {signature.inputs[name]: array.shape for name, array in sample.items()}
    graph = with_run_shapes(model, signature.subgraph, given)[0]
    wanted = Oracle(content_of(case), signature)(sample)
    assert {name: graph.tensors[i].shape for name, i in signature.outputs.items()} == {
        name: array.shape for name, array in wanted.items()
    }


@pytest.mark.parametrize("target", ["auto", "cpu", "torch", "litert-gpu"])
def test_a_sample_past_the_limit_is_refused_before_anything_is_built(target):
    runner = runner_of(pairwise(), max_model_memory_bytes=100 * MIB)
    with pytest.raises(TooLarge, match=r"\[\[4000\]\].*104,857,600 \(LITESPLIT_MAX_MODEL_MEMORY_BYTES\)"):
        runner.run(ones(4000), on(target))
    assert not runner.executables
    assert runner.run(ones(500), on(target)).outputs["y"] == 250_000


def test_small_shapes_and_known_ones_are_not_worked_out(monkeypatch, room):
    room(GIB)
    monkeypatch.setattr(memory_needs, "with_run_shapes", spy := Mock(wraps=with_run_shapes))
    runner = runner_of(pairwise())
    for length in 10, 20, 4000, 4000, 30:
        runner.request(ones(length), on("cpu"))
    assert spy.call_count == 1


def test_samples_that_fit_only_one_at_a_time_are_not_mapped(room):
    runner = runner_of(pairwise())
    need = runner.memory.exact(runner.signature(None), ((600,),), TargetOptions(), Precision.EXACT)
    for share, is_mapped in (10, True), (1.5, False):
        room(int(share * need.peak))
        result = runner.run(ones(3, 600))
        assert (result.outputs["y"].tolist(), result.partitions[0].mapped) == ([360_000] * 3, is_mapped)


def test_a_large_need_is_not_judged_by_an_old_measurement(monkeypatch):
    memory, clock = ProcessMemory(), Mock(return_value=0.0)
    monkeypatch.setattr("litesplit.system.memory.time", Mock(monotonic=clock))
    free = Mock(return_value=[Supply("a test's limit", 1000 * GIB, 1000 * GIB)])
    monkeypatch.setattr("litesplit.system.memory.supplies", free)
    assert memory.is_ample_for(GIB)
    free.return_value, clock.return_value = [Supply("a test's limit", GIB, 0)], 0.5
    assert memory.is_ample_for(2 * MIB) and not memory.is_ample_for(GIB)


def test_auto_takes_one_backend_if_too_little_can_be_freed_for_both(room, monkeypatch):
    runner = runner_of(pairwise())
    both = runner.memory.exact(runner.signature(None), ((2000,),), TargetOptions("auto"), Precision.FAST)
    room(both.peak - 1, at_most=10 * both.peak)
    monkeypatch.setattr(PROCESS_MEMORY, "reclaim", lambda: [None])
    assert runner.request(ones(2000), on("auto")).target_options.target == "cpu"


def test_the_outputs_of_all_samples_count(room):
    net = GraphBuilder()
    tiled = net.op("TILE", net.input((1,), name="x"), net.constant([100_000], "int32"), shape=(100_000,), name="y")
    room(100 * MIB)
    with pytest.raises(TooLarge, match=r"for 1,000 samples.* a test's limit leaves 104,857,600"):
        runner_of(packed(net.graph(tiled))).request(ones(1000, 1), on("cpu"))


def test_a_request_for_which_room_is_gone_when_it_runs_fails_alone(room):
    runner = runner_of(pairwise())
    room(8 * MIB, at_most=GIB)
    large, small = (runner.request(ones(length), on("cpu")) for length in (2000, 10))
    complete(runner.start([large, small]))
    assert runner.result(small).outputs["y"] == 100
    with pytest.raises(TooLarge, match="leaves 8,388,608"):
        runner.result(large)


def test_auto_takes_one_backend_where_it_has_no_room_for_both(room):
    runner = runner_of(pairwise())
    room(int(1.1 * runner.memory.exact(runner.signature(None), ((1000,),), TargetOptions("cpu"), Precision.FAST).peak))
    result = runner.run(ones(1000), on("auto"))
    assert result.outputs["y"] == 1_000_000
    assert "needs less memory" in result.partitions[0].note
    assert not runner.is_timed("default", TargetOptions("auto"), Precision.FAST)


def test_a_comparison_needs_room_for_every_tensor(room):
    runner = runner_of(pairwise())
    room(40 * MIB)
    with pytest.raises(TooLarge, match="Comparing"):
        compare(runner, runner.request(ones(1000), on("cpu")))


def test_a_gpu_s_memory_is_shared_between_its_workers(monkeypatch):
    monkeypatch.setattr(HostGraphApi, "memory", (0, 200 * MIB), raising=False)
    device = replaying(HostGraphApi())
    device.torch_device, device.sharers = SimpleNamespace(type="cuda"), 2
    needs = memory_needs.MemoryNeeds(model := read_model(pairwise()), device, Limits())
    assert needs.admit(model.entry_points[0], ((3000,),), TargetOptions("auto"), Precision.FAST)[0] == TargetOptions(
        "cpu"
    )
    with pytest.raises(TooLarge, match="the GPU's memory leaves 104,857,600"):
        needs.admit(model.entry_points[0], ((3000,),), TargetOptions("torch"), Precision.FAST)


V1 = {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": 3 * GIB}
V2 = {"pod/memory.max": 4 * GIB, "pod/memory.current": 3 * GIB, "pod/a/memory.max": "max", "pod/a/memory.current": 1}


@pytest.mark.parametrize(
    ("groups", "files", "workers", "gibibytes", "limit"),
    [
        ("0::/\n", {}, 1, 40, "machine"),
        ("0::/\n", {}, 8, 6.4, "machine"),
        ("0::/pod/a\n", V2, 1, 1, "memory.max"),
        ("0::/pod/a\n", V2 | {"pod/memory.stat": f"anon 5\ninactive_file {2 * GIB}\n"}, 2, 1.6, "memory.max"),
        ("4:memory:/x\n", V1 | {"memory/memory.stat": f"total_active_file {GIB}\n"}, 1, 2, "memory.limit_in_bytes"),
    ],
)
def test_the_room_is_a_workers_share_of_the_tightest_limit(
    monkeypatch, tmp_path, groups, files, workers, gibibytes, limit
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=40 * GIB))
    monkeypatch.setattr(memory, "_private_bytes", lambda _: 0)
    monkeypatch.setattr(memory, "_left_under_own_limits", lambda _: ())
    for name, text in (
        {f"sys/fs/cgroup/{name}": x for name, x in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    (process := ProcessMemory(tmp_path)).begin_serving(workers, list)
    assert process.recent.now == pytest.approx(0.9 * gibibytes * GIB) and limit in process.recent.limit


MEASURING = """
import sys, numpy as np
from litesplit.engine.options import RunOptions, TargetOptions
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tflite.reader import read_model
from litesplit.workers.process_setup import open_own_device
def status(name):
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))
runner = ModelRunner(read_model(sys.stdin.buffer.read()), open_own_device("cpu", 1))
((name, tensor),) = runner.inputs[runner.signature(None).key].tensors.items()
x = np.ones(list(map(int, sys.argv[2:])), tensor.dtype.numpy)
options = TargetOptions(sys.argv[1])
before = status("VmRSS")
runner.run({name: x}, RunOptions(target_options=options))
need = runner.memory.exact(runner.signature(None), (x.shape,), options, options.default_precision)
print(need.peak / (status("VmHWM") - before))
"""


@pytest.mark.long
@needs_models
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("target", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("keras_unet_dynamic", (1, 1024, 1024, 3)),
        ("keras_transformer_dynamic", (1000, 64)),
        ("keras_mobilenet_dynrange", (1500, 32, 32, 3)),
        ("keras_conv3d", (2000, 6, 12, 12, 2)),
    ],
)
def test_the_estimate_is_near_the_measured_peak(name, shape, target):
    command = [sys.executable, "-c", MEASURING, target, *map(str, shape)]
    measured = subprocess.run(command, input=named(name), capture_output=True, check=True)
    assert 0.85 < float(measured.stdout) < 2.5
