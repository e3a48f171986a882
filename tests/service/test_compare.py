import pytest
from pydantic import TypeAdapter

from examples.model import demo_model
from litesplit.api.codec.schemas.inference import ComparisonReply
from litesplit.api.codec.schemas.models import ReportReply
from litesplit.engine.results.encoding import to_plain
from tests.files import npy
from tests.graphs import GraphBuilder, overflowing, packed, scaler
from tests.service.client import ok, refused


def test_a_plan_that_agrees_has_a_small_error_on_every_tensor(api):
    reply = api.http.post(f"/models/{api.upload(demo_model())}/compare")
    compared = TypeAdapter(ComparisonReply).validate_python(ok(reply))
    assert compared.agrees and compared.first_divergence is None
    assert [tensor.node for tensor in compared.tensors] == list(range(6))
    assert 0 < max(tensor.relative_error for tensor in compared.tensors) < 1e-5
    assert {ran.backend for ran in compared.partitions} == {"torch"}


def test_the_node_that_half_precision_cannot_hold_is_named(api):
    route = f"/models/{api.upload(overflowing())}/compare"
    assert ok(api.http.post(route, json={"inputs": {"x": [[1, 2]]}}))["agrees"]
    compared = ok(api.http.post(route, data={"precision": "fp16"}, files={"x": npy([[1.0, 2.0]])}))
    assert (compared["agrees"], compared["first_divergence"]["node"]) == (False, 1)
    assert ok(api.http.post(route, json={"precision": "fp16", "inputs": {"x": [[-290, -280]]}}))["agrees"]


@pytest.mark.parametrize("precision", ["exact", "fp16"])
def test_an_infinite_mask_is_no_divergence(api, precision):
    net = GraphBuilder()
    masked = net.op("ADD", net.input((1, 3), name="x"), net.constant([0, 0, float("-inf")]))
    model = api.upload(packed(net.graph(net.op("SOFTMAX", masked, beta=1.0, name="y"))))
    compared = ok(api.http.post(f"/models/{model}/compare", json={"precision": precision}))
    assert (compared["agrees"], compared["first_divergence"], len(compared["tensors"])) == (True, None, 2)


def test_a_batch_is_not_compared(api):
    reply = api.http.post(f"/models/{api.upload(scaler())}/compare", json={"inputs": {"x": [[1, 2], [3, 4]]}})
    refused(reply, 422, "input_mismatch", "2 samples")


def test_auto_shows_its_times_and_runs_the_plan_that_it_chose(api):
    model = api.upload(demo_model())
    report = TypeAdapter(ReportReply).validate_python(ok(api.http.get(f"/models/{model}/partitions?target=auto")))
    (chosen,) = (candidate for candidate in report.timings[0].candidates if candidate.chosen)
    assert len([candidate for candidate in report.timings[0].candidates if candidate.ms]) >= 2
    ran = ok(api.infer(model, {"image": [[[[0] * 3] * 32] * 32]}, target="auto"))["execution"]["partitions"]
    assert sum(part["nodes"] for part in ran if part["backend"] == "torch") == chosen.delegated_nodes
    assert report.summary.delegated_nodes == chosen.delegated_nodes
    assert ok(api.http.get(f"/models/{model}/partitions?target=auto"))["timings"] == to_plain(report.timings)
