import time

import pytest

from tests.graphs import accumulator
from tests.service.client import at_once, ok, own_server, refused


def stepper(api):
    model = api.upload(accumulator())
    return lambda sequence, i=0, **fields: api.infer(model, {"i": [i]}, signature="add", sequence_id=sequence, **fields)


def total(reply):
    return ok(reply)["outputs"]["total"]["data"][0]


@pytest.mark.parametrize("target", ["torch", "cpu", "litert-gpu"])
def test_state_lasts_from_start_to_end_and_nowhere_else(api, target):
    step = stepper(api)
    assert total(step("a", 0, sequence_start=True, target=target)) == 101
    assert total(step(None, 0, target=target)) == 101
    refused(step("a", 9), 422, "execution_fault")
    assert total(step("a", 2)) == 104
    assert api.answer(api.upload(accumulator()), {"x": [2]}, signature="peek", sequence_id="a") == [208]
    assert total(step("a", 1, sequence_start=True, target=target)) == 102
    assert total(step("a", 1, sequence_end=True)) == 104
    refused(step("a"), 404, "unknown_sequence", "'a'")


def test_a_sequence_keeps_its_target_and_takes_single_samples(api):
    step = stepper(api)
    ok(step("b", sequence_start=True, target="cpu"))
    refused(step("b", target="torch"), 409, "sequence_conflict", "cpu")
    refused(
        api.infer(api.upload(accumulator()), {"i": [[0], [0]]}, signature="add", sequence_id="b"), 422, "input_mismatch"
    )
    refused(step(None, sequence_start=True), 400, "malformed_request", "sequence_id")


def test_steps_that_arrive_together_run_one_by_one_and_never_mix(api):
    step = stepper(api)
    for i in range(3):
        ok(step(f"c{i}", i, sequence_start=True))
    totals = at_once(lambda n: total(step(f"c{n % 3}", n % 3)), range(30))
    for i in range(3):
        assert sorted(totals[i::3]) == [100 + (i + 1) * count for count in range(2, 12)]


def test_sequences_are_limited_and_expire():
    with own_server(max_sequences=1, sequence_idle_seconds=3) as api:
        step = stepper(api)
        ok(step("first", sequence_start=True))
        refused(step("second", sequence_start=True), 429, "too_many_sequences", "LITESPLIT_MAX_SEQUENCES")
        time.sleep(3.1)
        refused(step("first"), 404, "unknown_sequence")
