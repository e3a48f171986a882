import pytest

from litesplit.workers.worker.batcher import Batcher
from litesplit.workers.worker.scheduler import NewBatch, Pace, Queued, Scheduler


def filled(*requests):
    batcher = Batcher()
    for call_id, (model, kind, rows) in enumerate(requests):
        batcher.add(call_id, model, kind, call_id, rows)
    return batcher


def drained(batcher, max_rows):
    batches = []
    while batcher:
        batches.append(batcher.take(lambda _: max_rows))
    return batches


def test_requests_of_one_kind_merge_in_order_while_their_rows_fit():
    assert drained(filled(*(("a", 0, rows) for rows in (1, 2, 2, 9, 1))), 4) == [[0, 1], [2], [3], [4]]


def test_a_flood_for_one_model_does_not_starve_another():
    flood = [("a", kind, 1) for kind in (0, 0, 0, 0, 1, 2)]
    assert drained(filled(*flood, ("b", 0, 1)), 2) == [[0, 1], [6], [4], [5], [2, 3]]


def test_a_removed_request_never_runs():
    batcher = filled(("a", 0, 1), ("b", 0, 1))
    assert (batcher.remove(0), batcher.remove(0), drained(batcher, 8)) == (0, None, [[1]])


def test_what_arrives_during_a_turn_goes_before_that_queues_next():
    batcher = filled(("a", 0, 1), ("a", 0, 1))
    assert batcher.take(lambda _: 1) == [0]
    batcher.add(2, "b", 0, 2, 1)
    assert drained(batcher, 1) == [[2], [1]]


def slices(fixed, each, rows=4000, learnt=None):
    """The slices of a request, where a batch takes `fixed` seconds, and `each` more for each row."""
    (learnt := learnt or Pace()).record(1, 8, fixed + each, is_mapped=True)
    sizes = []
    while rows:
        sizes.append(size := learnt.slice_rows(rows, 8))
        learnt.record(size, 8, fixed + each * size, is_mapped=True)
        rows -= size
    return sizes


@pytest.mark.parametrize(
    ("fixed", "each", "size"),
    [(0.005, 0.0001, 256), (0.5, 0.0001, 256), (0, 0.01, 8), (0, 0.09, 2)],
    ids=["a gpu", "a slow call whatever its rows", "a small model on a cpu", "a large one"],
)
def test_slices_settle_at_the_size_that_suits_the_device(fixed, each, size):
    assert slices(fixed, each)[-2] == size


def test_single_requests_do_not_shrink_a_gpus_slices_and_larger_samples_do():
    slices(0.02, 0.0001, learnt=(learnt := Pace()))
    assert slices(0.02, 0.0001, learnt=learnt)[0] == 256
    assert learnt.slice_rows(1000, 8 * 16) == 16


def queued(call_id, rows=1, deadline=100, **fields):
    return Queued(call_id=call_id, model_id="m", kind="k", rows=rows, sample_bytes=8, deadline=deadline, **fields)


def paced(rows):
    """A scheduler that has learnt that so many rows make a batch."""
    scheduler = Scheduler(lambda: 400)
    scheduler.add(queued(-1))
    scheduler.next_turn(0).pace.record(rows // 2, 8, 0.1, is_mapped=True)
    return scheduler


def taken(turn):
    return [(request.call_id, start, stop) for request, start, stop in turn.slices]


def test_one_sample_is_timed_before_a_large_request_is_sliced():
    (scheduler := Scheduler(lambda: 0)).add(large := queued(0, rows=100))
    trial = scheduler.next_turn(0)
    assert (taken(trial), trial.is_trial, large.rows_started) == ([(0, 0, 1)], True, 0)


def test_expired_requests_are_handed_back_and_never_run():
    scheduler = paced(4)
    for call_id, deadline in enumerate([5, 50, 10]):
        scheduler.add(queued(call_id, deadline=deadline))
    turn = scheduler.next_turn(now=10)
    assert (taken(turn), [request.call_id for request in turn.expired]) == ([(1, 0, 1)], [0, 2])


def test_a_small_request_passes_the_many_calls_of_a_large_one():
    scheduler = paced(2)
    for call_id in range(8):
        scheduler.add(queued(call_id, is_long=True))
    assert taken(scheduler.next_turn(0)) == [(0, 0, 1), (1, 0, 1)]
    scheduler.add(queued(9))
    assert taken(scheduler.next_turn(0)) == [(9, 0, 1)]


def test_a_second_batch_is_launched_before_the_first_is_collected_but_no_third():
    scheduler = paced(2)
    for call_id in range(6):
        scheduler.add(queued(call_id))
    for name in "first", "second":
        assert isinstance(scheduler.next_turn(0), NewBatch)
        scheduler.in_flight.append(name)
    assert scheduler.next_turn(0) == "first"


def test_a_request_that_holds_too_much_waits_for_the_oldest_to_end():
    scheduler = paced(2)
    oldest, later = (queued(call_id, rows=10, held_bytes=60) for call_id in (0, 1))
    scheduler.add(oldest)
    scheduler.add(later)
    assert [taken(scheduler.next_turn(0)) for _ in range(2)] == [[(0, 0, 2)], []]
    scheduler.remove(oldest)
    assert taken(scheduler.next_turn(0)) == [(1, 0, 2)]
