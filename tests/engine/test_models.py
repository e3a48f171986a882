"""Real models, held against LiteRT and against the recorded choices of the real GPU delegate."""

import json

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from litesplit.engine.litert.delegate_check import check_delegate
from litesplit.engine.litert.description import describe
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.partition.advice import advise
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tests.engine.harness import Engine, assert_matches_litert, oracle_for, run_on_meta
from tests.shared_models import (
    FOLDER,
    assert_right,
    content_of,
    each_model,
    named,
    needs_models,
    relative_error,
    sample_for,
)


def runs(case):
    return "arithmetic" in case


def check(case, device, target, rows, steps=1):
    content = content_of(case)
    kernel_sets = (
        [OpResolverType.AUTO] if case.get("needs_xnnpack") else [OpResolverType.BUILTIN_REF, OpResolverType.AUTO]
    )
    for key in case["signatures"]:
        engine, states = Engine(content, device, target, key=key), [None] * rows
        oracles = [[oracle_for(content, kernels, key) for kernels in kernel_sets] for _ in range(rows)]
        for step in range(steps):
            # Each row has values of its own, so that rows which are mixed up show, and all have the same shapes.
            seeds = [(rows * step + row) * len(case.get("shapes", [{}])) for row in range(rows)]
            samples = [sample_for(case, engine.loaded.file, engine.signature, seed) for seed in seeds]
            done = engine.rows(samples, states)
            states = [row.state for row in done]
            for row, sample, own_oracles in zip(done, samples, oracles, strict=True):
                assert_right(case, engine.outputs(row), [oracle(sample) for oracle in own_oracles])
                assert not any(ran.note for ran in row.ran)
    return row


@each_model(runs)
def test_runs_wholly_on_torch(case, device):
    model = read_model(content_of(case))
    judged = zip(model.graphs, plan_for(model, TargetOptions("torch")).verdicts, strict=True)
    left = {
        node.op for graph, verdicts in judged for node, verdict in zip(graph.nodes, verdicts, strict=True) if verdict
    }
    assert not left
    steps = 4 if case["group"] == "stateful" else RUNS_BEFORE_CAPTURE if device.graph_api else 1
    row = check(case, device, "torch", rows=2, steps=steps)
    assert [ran.backend for ran in row.ran] == ["torch"]


@each_model(runs, one_in=3)
def test_runs_as_a_phone_would_split_it(case):
    check(case, None, "litert-gpu", rows=1, steps=3 if case["group"] == "stateful" else 1)


@each_model(lambda case: case["group"] in ("float", "dynamic", "stateful") and "values" not in case)
def test_needs_neither_the_host_nor_what_cuda_lacks(case):
    model = read_model(content_of(case))
    for signature in model.entry_points:
        assert len(run_on_meta(content_of(case), sample_for(case, model, signature, 0), key=signature.key))


@each_model(lambda case: case.get("arithmetic") == "float" and case["name"] != "lyra_quantizer", one_in=3)
def test_half_precision_stays_close(case, device):
    exact, half = (
        Engine(content_of(case), device, precision=precision) for precision in (Precision.EXACT, Precision.FP16)
    )
    sample = sample_for(case, exact.loaded.file, exact.signature, 0)
    (wanted,), (got,) = exact.rows([sample]), half.rows([sample])
    assert [ran.backend for ran in got.ran] == [ran.backend for ran in wanted.ran]
    for name, right in exact.outputs(wanted).items():
        assert right.dtype.kind != "f" or relative_error(half.outputs(got)[name], right) < 0.05


@each_model(lambda case: case.get("placement"))
def test_litert_gpu_claims_what_the_real_delegate_claimed(case):
    model = read_model(content_of(case))
    for run in json.loads((FOLDER / "placement.json").read_text())[case["name"]]:
        plan = plan_for(model, TargetOptions("litert-gpu", run["max_delegated_partitions"], run["allow_quant_ops"]))
        for index, recorded in run["ops_to_replace"].items():
            assert sorted(plan.splits[int(index)].claimed) == sorted(recorded)
    if "delegate_applies" in case:
        assert advise(model, plan, check_delegate(model)).summary.delegate_applies == case["delegate_applies"]


@each_model(lambda case: "classic" in case)
def test_gpu_classic_claims_what_the_case_states(case):
    for run in case["classic"]:
        plan = plan_for(
            read_model(content_of(case)),
            TargetOptions("gpu-classic", run["max_delegated_partitions"], run["allow_quant_ops"]),
        )
        assert plan.splits[0].claimed == run["ops_to_replace"]["0"]


@each_model(lambda case: runs(case) or "cause" in case)
def test_is_described_alike_after_writing_it_again(case):
    model = read_model(content_of(case))
    described = describe(model)
    assert described.runnable if runs(case) else case["cause"] in described.problem
    assert describe(read_model(write_model(model))) == described


@needs_models
def test_person_detection_runs_although_litert_rejects_the_file(device):
    engine, sample = Engine(named("person_detect_int8"), device), {"input": np.zeros((1, 96, 96, 1), np.int8)}
    (mended,) = assert_matches_litert(write_model(engine.loaded.lifted.model), [sample], device)
    np.testing.assert_array_equal(*(list(engine.on_torch(row).values()) for row in (*engine.rows([sample]), mended)))


@needs_models
def test_a_detectors_stale_output_shapes_are_corrected():
    (signature,) = describe(read_model(named("ssd_mobilenet_v1_uint8"))).signatures
    assert [list(output.shape) for output in signature.outputs] == [[1, 10, 4], [1, 10], [1, 10], [1]]
