from litesplit.workers.worker.batcher import Batcher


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
