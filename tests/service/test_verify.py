from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import TypeAdapter

from litesplit.api.codec import verify_schemas
from tests.files import npy
from tests.graphs import counting_loop, overflowing, scaler
from tests.processes import descendants, has_ended
from tests.service.client import ok, refused
from tools.local_server import wait_for

ACCELERATOR = "litesplit.engine.mobile.verify.child"


@pytest.mark.vulkan
def test_an_uploaded_input_is_run_and_its_first_wrong_node_named(api):
    route = f"/models/{api.upload(overflowing())}/verify"
    reply = api.http.post(route, data={"precision": "fp16"}, files={"x": npy([[1.0, 2.0]])})
    result = TypeAdapter(verify_schemas.Verification).validate_python(ok(reply))
    assert (result.whole, result.agrees, result.samples, result.first_wrong_node.index) == (True, False, 1, 1)


@pytest.mark.vulkan
def test_a_hang_holds_up_nobody_and_ends_with_its_deadline(api, shared_server):
    route = f"/models/{api.upload(counting_loop(limit=1, step=0))}/verify"
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(api.http.post, route, json={"timeout_ms": 4000})
        running = wait_for(lambda: descendants(shared_server.process.pid, ACCELERATOR) or hanging.done())
        ok(api.infer(api.upload(scaler(7.5)), {"x": [[1, 2]]}))
        refused(hanging.result(), 504, "deadline_exceeded")
    if running is not True:
        wait_for(lambda: has_ended(running[0]))


def test_a_precision_that_the_accelerator_lacks_is_refused(api):
    reply = api.http.post(f"/models/{api.upload(scaler())}/verify", json={"precision": "fast"})
    refused(reply, 400, "malformed_request", "precision")
