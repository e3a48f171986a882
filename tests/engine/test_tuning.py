import numpy as np
import pytest

from app.engine.partition.report import report
from app.engine.partition.survey import Survey
from app.engine.precision import Precision
from app.engine.requests import Choice
from app.engine.runtime import tuning
from app.engine.runtime.targets import plan_for
from app.engine.runtime.torch_segment import TorchSegment
from app.engine.tflite.builder import GraphBuilder
from app.errors import ExecutionFault
from tests.engine.harness import Engine
from tests.graphs import lookup, packed

AUTO = Choice("auto")


@pytest.fixture
def loaded(device):
    """A dense layer, a node that stays on LiteRT, and an island after it."""
    net = GraphBuilder()
    x = net.op("FULLY_CONNECTED", net.input((1, 8)), net.constant(np.eye(8)))
    x = net.op("STABLEHLO_ADD", x, x)
    return Engine(packed(net.graph(net.op("NEG", x))), device).loaded


def tuned(loaded, monkeypatch, *seconds):
    monkeypatch.setattr(tuning, "median_seconds", lambda actions, _: seconds[: len(actions)])
    return tuning.tune(loaded, "default", AUTO, Precision.FAST)


@pytest.mark.parametrize(
    ("seconds", "claimed"), [((1, 2, 2), []), ((1, 0.95, 2), []), ((1, 0.5, 0.6), [0, 2]), ((1, 0.6, 0.5), [0])]
)
def test_the_fastest_plan_wins_if_it_clearly_beats_litert(loaded, monkeypatch, seconds, claimed):
    result = tuned(loaded, monkeypatch, *seconds)
    assert result["ops_to_replace"] == claimed
    assert [candidate["ms"] for candidate in result["candidates"]] == [1000 * taken for taken in seconds]
    assert not loaded.weights.remembered


def test_a_plan_that_disagrees_with_litert_never_wins(loaded, monkeypatch):
    deliver = TorchSegment._deliver
    monkeypatch.setattr(
        TorchSegment, "_deliver", lambda self, rows, results, tier: deliver(self, rows, [2 * x for x in results], tier)
    )
    result = tuned(loaded, monkeypatch, 1, 0.1, 0.1)
    assert result["ops_to_replace"] == []
    assert "differs from LiteRT's" in result["candidates"][1]["problem"]


def test_nothing_is_concluded_from_a_sample_that_litert_rejects():
    with pytest.raises(ExecutionFault):
        tuning.tune(Engine(lookup()).loaded, "default", AUTO, Precision.FAST, {"i": np.int32([7])})


def test_the_report_tells_a_node_given_back_from_an_unsupported_one(loaded):
    nodes = report(loaded.file, plan_for(loaded.file, AUTO, {0: [0]}), Survey())["subgraphs"][0]["nodes"]
    assert [(node["supported"], node["delegated"]) for node in nodes] == [(True, True), (False, False), (True, False)]
    assert "measured" in nodes[2]["reason"]
