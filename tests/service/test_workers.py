import os
import signal

import pytest

from tests.graphs import counting_loop, scaler
from tests.service.client import is_alive, own_server, refused
from tools.local_server import wait_for


@pytest.fixture(scope="module")
def api():
    with own_server() as api:
        yield api


pytestmark = pytest.mark.xdist_group("workers")


@pytest.mark.parametrize("role", ["inference", "inspection"])
def test_a_dead_worker_is_replaced_and_requests_wait_for_it(api, role):
    (worker,) = wait_for(lambda: list(filter(None, api.pids(role))))
    os.kill(worker, signal.SIGKILL)
    assert api.answer(api.upload(scaler(5)), {"x": [[1, 2]]}) == [[5, 10]]
    assert api.pids(role) != [worker]


@pytest.mark.parametrize(("target", "is_replaced"), [("torch", False), ("cpu", True)])
def test_a_loop_that_never_ends_meets_its_deadline(api, target, is_replaced):
    endless, fine = api.upload(counting_loop(step=0)), api.upload(scaler())
    assert api.answer(endless, {"x": [1, 1], "limit": 0}, target=target) == [1, 1]
    (worker,) = api.pids()
    refused(api.infer(endless, {"x": [1, 1], "limit": 1}, target=target, timeout_ms=500), 504, "deadline_exceeded")
    assert api.answer(fine, {"x": [[1, 2]]}) == [[2, 4]]
    assert is_alive(worker) != is_replaced
