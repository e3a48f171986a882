from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import TypeAdapter

from litesplit.api.codec.schemas.inference import VerificationReply
from tests.files import npy
from tests.graphs import counting_loop, overflowing, scaler
from tests.processes import descendants, has_ended
from tests.service.client import ok, refused
from tools.local_server import wait_for

ACCELERATOR = "litesplit.engine.mobile.verify.accelerator.child"


@pytest.mark.vulkan
def test_an_uploaded_input_is_run_and_its_first_wrong_node_named(api):
    route = f"/models/{api.upload(overflowing())}/verify"
    reply = api.http.post(route, data={"precision": "fp16"}, files={"x": npy([[1.0, 2.0]])})
    result = TypeAdapter(VerificationReply).validate_python(ok(reply))
    assert (result.whole, result.agrees, result.samples, result.first_wrong_node.index) == (True, False, 1, 1)


def accelerators_that_hang(api, route, timeout_ms, other_model, server_pid):
    """The accelerator's processes, if they were seen, and another model answered, before the request timed out."""
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(api.http.post, route, json={"timeout_ms": timeout_ms})
        wait_for(lambda: descendants(server_pid, ACCELERATOR) or hanging.done())
        ok(api.infer(other_model, {"x": [[1, 2]]}))
        children = descendants(server_pid, ACCELERATOR)
        is_in_time = not hanging.done()
        refused(hanging.result(), 504, "deadline_exceeded")
    return children if is_in_time else []


@pytest.mark.vulkan
def test_a_hang_holds_up_nobody_and_ends_with_its_deadline(api, shared_server):
    route = f"/models/{api.upload(counting_loop(limit=1, step=0))}/verify"
    other = api.upload(scaler(7.5))
    # On a busy machine a short deadline may pass before the accelerator's process has started.
    for timeout_ms in 4000, 12_000, 36_000:
        if children := accelerators_that_hang(api, route, timeout_ms, other, shared_server.process.pid):
            break
    assert children, "the accelerator's process was never seen while the request hung"
    wait_for(lambda: all(map(has_ended, children)))


def test_a_precision_that_the_accelerator_lacks_is_refused(api):
    reply = api.http.post(f"/models/{api.upload(scaler())}/verify", json={"precision": "fast"})
    refused(reply, 400, "malformed_request", "precision")
