import pytest
import torch

from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.ops.registry import variants
from litesplit.engine.runtime.ops.routines.quantization import is_quantized
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import ExecutionFault
from tests.engine.cases import CASES
from tests.engine.harness import Engine, assert_matches_litert, oracle_for, run_on_meta
from tests.shared_models import relative_error
from tests.slices import in_turn

RUNNING = [case for case in CASES if not case.refused and not case.fault]
ON_DEVICE = [case for case in RUNNING if not case.host]
# These take whole models, in test_control_flow.py and test_reader.py.
TESTED_ELSEWHERE = {"WHILE", "IF", "STABLEHLO_COMPOSITE", "DENSIFY"}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def check(case, device, rows, steps=None):
    samples = [case.sample(seed) for seed in range(rows)]
    stateful = any(spec and spec.fields.get("is_variable") for spec in case.inputs)
    return assert_matches_litert(case.content, samples, device, case.kernels, case.tolerance, steps or 1 + 2 * stateful)


@each(RUNNING)
def test_one_row_equals_litert(case, device):
    check(case, device, rows=1)


@each(RUNNING)
def test_mapped_rows_equal_litert(case, device):
    rows = check(case, device, rows=3)
    assert case.host or all(row.ran[0].mapped for row in rows)


@pytest.mark.parametrize(
    ("case", "precision"), in_turn([case for case in ON_DEVICE if not case.prolongs], Precision), ids=str
)
def test_needs_nothing_that_cuda_lacks(case, precision):
    run_on_meta(case.content, case.sample(0), precision)


@pytest.mark.parametrize(("case", "precision"), in_turn(RUNNING, [Precision.FAST, Precision.FP16]), ids=str)
def test_other_precisions_stay_close(case, precision, device):
    sample = case.sample(0)
    exact, loose = Engine(case.content, device), Engine(case.content, device, precision=precision)
    wanted, got = exact.on_torch(exact.rows([sample])[0]), loose.on_torch(loose.rows([sample] * 2)[0])
    for name, right in wanted.items():
        assert (got[name].dtype, got[name].shape) == (right.dtype, right.shape)
        if right.dtype.kind in "fiu" and not case.cancels:
            steps = abs(got[name].astype(float) - right).max(initial=0) if right.dtype.kind != "f" else 2
            assert steps <= 1 or relative_error(got[name], right) < 0.02


@pytest.mark.cuda
@each(ON_DEVICE)
@pytest.mark.parametrize("rows", [1, 3])
def test_captured_equals_litert(case, rows, gpu):
    (ran,) = check(case, gpu, rows, steps=RUNS_BEFORE_CAPTURE + 1)[0].ran
    assert ran.tier == "graph" or not len(run_on_meta(case.content, case.sample(0)))


@pytest.mark.cuda
@each(ON_DEVICE)
def test_never_waits_for_the_device(case, gpu):
    engine = Engine(case.content, gpu)
    engine.on_torch(engine.rows([case.sample(0)])[0])
    (trace,) = engine.executable.segments[0].program.traces.values()
    inputs = [torch.zeros(2, *spec.shape, dtype=spec.dtype, device="cuda") for spec in trace.recording.inputs]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(result.is_cuda for result in trace.selector.select(2).stage.mapped(2, *inputs))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each([case for case in CASES if case.fault])
def test_fails_the_request_as_litert_does(case, device):
    sample = case.sample(0)
    with pytest.raises((RuntimeError, ValueError)):
        oracle_for(case.content)(sample)
    (row,) = Engine(case.content, device).rows([sample])
    assert isinstance(row.error, ExecutionFault)
    assert f"node 0 ({case.op})" in str(row.error)
    assert case.fault in str(row.error)


@each([case for case in CASES if case.refused])
def test_refusal_names_its_cause(case):
    ((verdict,),) = plan_for(read_model(case.content), TargetOptions("torch")).verdicts
    assert case.refused in verdict.reason


def test_every_form_has_a_row():
    graphs = [read_model(case.content).graphs[0] for case in RUNNING]
    seen = {(graph.nodes[0].op, any(map(is_quantized, graph.operands(graph.nodes[0])))) for graph in graphs}
    missing = {
        (name, variant.quantized)
        for name, registered in variants().items()
        for variant in registered
        if name not in TESTED_ELSEWHERE
        and (name, True) not in seen
        and (variant.quantized or (name, False) not in seen)
    }
    assert not missing
