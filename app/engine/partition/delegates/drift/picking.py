"""ML Drift's choice among candidates. It sorts them by size, and its C++ library's sort decides between equals.

Deep models often have many equal candidates, one in each layer. So the steps of libc++'s introsort are followed here,
as far as they decide which element comes first.
"""

from collections.abc import Sequence

from litesplit.engine.partition.picking import Candidates, pick_mobile
from litesplit.engine.tflite.graph import Graph

# Shorter runs are sorted by insertion, which keeps equals in order.
_SHORT = 24
# In longer runs the pivot is a median of three medians.
_LONG = 128
_MOST_INSERTIONS = 8

Run = list[Sequence[int]]


def pick_drift(graph: Graph, candidates: Candidates, limit: int) -> list[int]:
    """The choice of `litert-gpu`, but with the candidate that libc++ sorts to the front winning any tie."""
    if not candidates:
        return pick_mobile(graph, candidates, limit)
    first = sorted_first(candidates)
    return pick_mobile(graph, [first, *(other for other in candidates if other is not first)], limit)


def sorted_first(candidates: Candidates) -> Sequence[int]:
    """The candidate that comes first when libc++ sorts them from largest to smallest."""
    run = list(candidates)
    for _ in range(2 * len(run).bit_length()):
        if len(run) < _SHORT:
            break
        _move_pivot_to_front(run)
        pivot = run[0]
        run, was_partitioned = _larger_than_pivot(run)
        if not run:
            return pivot
        if was_partitioned and _nearly_sort(run):
            break
    return max(run, key=len)


def _order(run: Run, *places: int) -> None:
    for place, candidate in zip(places, sorted((run[place] for place in places), key=len, reverse=True), strict=True):
        run[place] = candidate


def _move_pivot_to_front(run: Run) -> None:
    middle = len(run) // 2
    if len(run) <= _LONG:
        _order(run, middle, 0, -1)
        return
    for places in (0, middle, -1), (1, middle - 1, -2), (2, middle + 1, -3), (middle - 1, middle, middle + 1):
        _order(run, *places)
    run[0], run[middle] = run[middle], run[0]


def _larger_than_pivot(run: Run) -> tuple[Run, bool]:
    """The candidates larger than the first, in the order that partitioning leaves, and whether none had to move."""
    larger = [len(candidate) > len(run[0]) for candidate in run]
    count = sum(larger)
    # Each gap in front is filled by the last of those that lie too far back. The pivot's own gap is filled last.
    late = [run[place] for place in range(count + 1, len(run)) if larger[place]]
    was_partitioned = not late
    front = [run[place] if larger[place] else late.pop() for place in range(1, count + 1)]
    return front[-1:] + front[:-1], was_partitioned


def _nearly_sort(run: Run) -> bool:
    """Sort by insertion, but give up after a few moves. True if the run is then sorted."""
    moves = 0
    for end in range(1, len(run)):
        if len(run[end]) > len(run[end - 1]):
            _order(run, *range(end + 1))
            moves += end >= 3
            if moves == _MOST_INSERTIONS:
                return end == len(run) - 1
    return True
