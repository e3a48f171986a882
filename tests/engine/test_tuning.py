import numpy as np
import pytest

import litesplit
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.partition.report import report
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.runtime import autotune
from litesplit.engine.runtime.backends.litert import LiteRtFunction
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.segment import TorchSegment
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import TieredTrace
from litesplit.engine.runtime.ops.registry import variants
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.errors import ExecutionFault
from tests.engine.harness import Engine
from tests.engine.stand_ins import replaying
from tests.graphs import lookup, packed, scaler
from tests.shared_models import named, needs_models, photo

AUTO = TargetOptions("auto")


@pytest.fixture
def loaded(device):
    """A dense layer, a node that stays on LiteRT, and an island after it."""
    net = GraphBuilder()
    x = net.op("FULLY_CONNECTED", net.input((1, 8)), net.constant(np.eye(8)))
    x = net.op("STABLEHLO_ADD", x, x)
    return Engine(packed(net.graph(net.op("NEG", x))), device).loaded


def tune(loaded):
    sample = random_sample(loaded.file, loaded.signatures["default"])
    return autotune.tune(loaded, "default", AUTO, Precision.FAST, sample)


def tuned(loaded, monkeypatch, *seconds, batched=()):
    """In a batch a sample takes as long as alone, unless `batched` gives the times of the plans on torch."""
    each = iter(batched or seconds[1:])
    monkeypatch.setattr(autotune, "run_times", lambda actions, _: [[each] for each in seconds[: len(actions)]])
    monkeypatch.setattr(autotune, "_seconds_per_row", lambda *_: next(each))
    return tune(loaded)


@pytest.mark.parametrize(
    ("seconds", "claimed"), [((1, 2, 2), []), ((1, 0.95, 2), []), ((1, 0.5, 0.6), [0, 2]), ((1, 0.6, 0.5), [0])]
)
def test_the_fastest_plan_wins_if_it_clearly_beats_litert(loaded, monkeypatch, seconds, claimed):
    result = tuned(loaded, monkeypatch, *seconds)
    assert list(result.ops_to_replace) == claimed
    assert [candidate.ms for candidate in result.candidates] == [1000 * taken for taken in seconds]
    assert not loaded.weights.cache


def test_runs_that_the_other_librarys_threads_slowed_do_not_count(loaded, monkeypatch):
    monkeypatch.setattr(autotune, "run_times", lambda *_: [[13, 9, 7], [8, 8, 8], [8, 8, 8]])
    assert not tune(loaded).ops_to_replace


@pytest.mark.parametrize(("batched", "claimed"), [((1e-4, 2e-4), [0, 2]), ((8e-4, 9e-4), [])])
def test_on_a_gpu_a_plan_that_loses_on_one_sample_can_win_by_its_batches(loaded, monkeypatch, batched, claimed):
    loaded.device = replaying()
    result = tuned(loaded, monkeypatch, 1e-3, 2e-3, 2e-3, batched=batched)
    assert list(result.ops_to_replace) == claimed
    assert [candidate.batched_ms for candidate in result.candidates] == [1, *(1000 * each for each in batched)]


def test_a_gpu_is_timed_on_captured_batches_and_a_cpu_on_none(monkeypatch):
    sizes, launch = set(), TieredTrace.launch

    def watched(tiers, columns, count, is_trial):
        sizes.add((count, (launched := launch(tiers, columns, count, is_trial)).tier))
        return launched

    monkeypatch.setattr(TieredTrace, "launch", watched)
    tune(Engine(scaler()).loaded)
    assert sizes == {(1, "eager")}
    tune(Engine(scaler(), replaying()).loaded)
    assert (autotune.BATCH_ROWS, "graph") in sizes


def spoil_torch(monkeypatch, factor):
    deliver = TorchSegment._deliver
    monkeypatch.setattr(
        TorchSegment,
        "_deliver",
        lambda self, rows, results, *rest: deliver(self, rows, [factor * x for x in results], *rest),
    )


def spoil_xnnpack(monkeypatch, spoil):
    call = LiteRtFunction.__call__
    monkeypatch.setattr(
        LiteRtFunction, "__call__", lambda self, arrays: [x if self.reference else spoil(x) for x in call(self, arrays)]
    )


@pytest.mark.parametrize(("factor", "is_gross"), [(1.02, False), (2, True)])
def test_a_plan_that_disagrees_with_litert_never_wins(loaded, monkeypatch, factor, is_gross):
    spoil_torch(monkeypatch, factor)
    result = tuned(loaded, monkeypatch, 1, 0.1, 0.1)
    assert list(result.ops_to_replace) == []
    assert "differs from LiteRT's" in result.candidates[1].problem
    assert (result.candidates[1].differs_grossly, bool(result.note)) == (is_gross, is_gross)


def test_a_gross_disagreement_is_in_the_log_and_in_every_reply(monkeypatch, caplog):
    spoil_torch(monkeypatch, 2)
    model = litesplit.load(scaler(), "auto", device="cpu")
    for _ in range(2):
        with pytest.warns(litesplit.FallbackWarning, match="all on torch. Its answer differs from LiteRT's by 1,"):
            (output,) = model.run([[1, 2]]).values()
        assert output.tolist() == [[2, 4]]
    assert caplog.text.count("Its answer differs") == 1


def integer_negation():
    net = GraphBuilder()
    x = net.input((1, 64), "int8", quantization=affine(1))
    return packed(net.graph(net.op("SUB", net.constant([0], "int8", quantization=affine(1)), x, shape=(1, 64))))


@pytest.mark.parametrize(
    ("content", "x", "factor"), [(scaler(), [[1, 2]], 2), (integer_negation(), [list(range(64))], -1)], ids=["f", "i"]
)
def test_torch_answers_where_the_reference_kernels_bear_it_out(monkeypatch, content, x, factor):
    spoil_xnnpack(monkeypatch, np.negative)
    model = litesplit.load(content, "auto", device="cpu")
    with pytest.warns(litesplit.FallbackWarning, match="all on LiteRT. Its answer differs from that of LiteRT's ref"):
        (output,) = model.run(x).values()
    assert output.tolist() == (factor * np.array(x)).tolist()
    assert [part.backend for part in model.last_run] == ["torch"]


def test_literts_kernel_sets_may_lie_far_apart_on_an_integer_model(monkeypatch):
    spoil_xnnpack(monkeypatch, lambda x: x - x // 4)
    result = tuned(Engine(integer_negation()).loaded, monkeypatch, 1, 2)
    assert [(each.chosen, each.problem) for each in result.candidates] == [(True, None), (False, None)]


@needs_models
@pytest.mark.filterwarnings("error::litesplit.FallbackWarning")
def test_a_quantised_detector_whose_boxes_differ_stays_on_litert_with_no_warning(monkeypatch, caplog):
    spoil_torch(monkeypatch, 2)
    model = litesplit.load(named("ssd_mobilenet_v1_uint8"), "auto", device="cpu")
    assert [part.backend for part in model.predict(photo()).partitions] == ["litert"]
    assert "Its answer differs" not in caplog.text


def test_nothing_is_concluded_from_a_sample_that_litert_rejects():
    with pytest.raises(ExecutionFault):
        autotune.tune(Engine(lookup()).loaded, "default", AUTO, Precision.FAST, {"i": np.int32([7])})


def test_the_report_tells_a_node_given_back_from_an_unsupported_one(loaded):
    nodes = report(loaded.file, plan_for(loaded.file, AUTO, {0: [0]}), DelegateCheck()).subgraphs[0].nodes
    assert [(node.supported, node.delegated) for node in nodes] == [(True, True), (False, False), (True, False)]
    assert "measured" in nodes[2].reason


def test_a_stored_timing_does_not_outlive_a_change_in_what_torch_runs(monkeypatch):
    def conditions():
        return autotune.conditions(Engine(scaler()).loaded, "default", AUTO, Precision.FAST)

    before = conditions()
    assert conditions() == before
    monkeypatch.delitem(variants(), "MUL")
    assert conditions() != before
