import hashlib

from pydantic import TypeAdapter

from litesplit.api.codec import verify_schemas
from tests.graphs import interrupted, one_node
from tests.service.client import ok, refused


def test_the_fixed_model_is_stored_and_can_be_downloaded(api):
    original = api.upload(interrupted())
    reply = api.http.post(f"/models/{original}/fix", json={"verify": False, "name": "mended"})
    report = TypeAdapter(verify_schemas.FixReport).validate_python(ok(reply))
    assert (report.whole, report.original_model_id, report.tail_model_id) == (True, original, None)
    assert ok(api.http.get("/models/mended/partitions?target=ml-drift"))["summary"]["whole"]
    assert hashlib.sha256(api.http.get("/models/mended/content").content).hexdigest() == report.model_id != original


def test_bad_requests_are_refused(api):
    route = f"/models/{api.upload(interrupted())}/fix"
    refused(api.http.post(route, json={"target": "torch"}), 400, "malformed_request", "target")
    refused(api.http.post(route, json={"shapes": {"z": [1]}}), 422, "input_mismatch", "no input 'z'")
    refused(api.http.post(f"/models/{api.upload(one_node('FlexErf'))}/fix"), 422, "model_not_runnable", "Flex")
