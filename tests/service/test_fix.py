import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import TypeAdapter

from litesplit.api.codec.schemas.inference import FixReply
from tests.graphs import endless, interrupted, one_node, overflowing, wrong_at_node_1
from tests.processes import assert_none_outlives, busy
from tests.service.client import ok, own_server, refused


def test_the_fixed_model_is_stored_and_can_be_downloaded(api):
    original = api.upload(interrupted())
    reply = api.http.post(f"/models/{original}/fix", json={"verify": False, "name": "repaired"})
    report = TypeAdapter(FixReply).validate_python(ok(reply))
    assert (report.whole, report.original_model_id, report.tail_model_id) == (True, original, None)
    assert ok(api.http.get("/models/repaired/partitions?target=ml-drift"))["summary"]["whole"]
    assert hashlib.sha256(api.http.get("/models/repaired/content").content).hexdigest() == report.model_id != original


def test_an_overflow_is_warned_of_and_mended_unless_float32_is_asked_for(api):
    original = api.upload(overflowing())

    def codes(model):
        return [each["code"] for each in ok(api.http.get(f"/models/{model}/partitions?target=ml-drift"))["warnings"]]

    in_fp16 = ok(api.http.post(f"/models/{original}/fix", json={"verify": False}))
    assert (codes(original), codes(in_fp16["model_id"]), in_fp16["right"]) == (["overflows_in_fp16"], [], True)
    exact = ok(api.http.post(f"/models/{original}/fix", json={"verify": False, "precision": "exact"}))
    assert exact["model_id"] == original


def test_bad_requests_are_refused(api):
    route = f"/models/{api.upload(interrupted())}/fix"
    refused(api.http.post(route, json={"target": "torch"}), 400, "malformed_request", "target")
    refused(api.http.post(route, json={"shapes": {"z": [1]}}), 422, "input_mismatch", "no input 'z'")
    refused(api.http.post(f"/models/{api.upload(one_node('FlexErf'))}/fix"), 422, "model_not_runnable", "Flex")


def test_an_endless_loop_ends_at_the_deadline_and_takes_no_name(api):
    reply = api.http.post(f"/models/{api.upload(endless())}/fix", json={"timeout_ms": 1000, "name": "looping"})
    refused(reply, 504, "deadline_exceeded")
    assert api.http.get("/models/looping").status_code == 404


@pytest.mark.long
@pytest.mark.vulkan
def test_waiting_in_the_queue_changes_no_verdict(api):
    route = f"/models/{api.upload(wrong_at_node_1())}/fix"
    alone = ok(api.http.post(route))
    with ThreadPoolExecutor(24) as threads:
        replies = list(threads.map(lambda _: api.http.post(route, json={"timeout_ms": 15_000}), range(24)))
    assert {reply.status_code for reply in replies} - {504} == {200}
    for report in (reply.json() for reply in replies if reply.is_success):
        assert report["model_id"] == alone["model_id"]
        assert report["right"] == bool(report["verified_on_accelerator"]) != report["timed_out"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("route", "label"),
    [
        ("fix", "litesplit.engine.mobile.fix.fix"),
        pytest.param("verify", "litesplit.engine.mobile.verify.accelerator.child", marks=pytest.mark.vulkan),
    ],
)
def test_no_child_outlives_the_server(route, label):
    # A child ends itself soon after its deadline, so that must lie beyond the wait for its end.
    with own_server("--timeout", "600") as api, ThreadPoolExecutor() as threads:
        threads.submit(api.http.post, f"/models/{api.upload(endless())}/{route}")
        busy(api.server.process.pid, label)
        assert_none_outlives(api.server.process.pid)
