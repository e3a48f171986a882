"""Choosing among candidates: the groups of supported nodes. Each rule gives the claimed nodes in order."""

from collections.abc import Callable, Sequence

from litesplit.engine.partition.constants import constant_nodes, fp16_weight_nodes
from litesplit.engine.tflite.graph import Graph

Candidates = Sequence[Sequence[int]]
Rule = Callable[[Graph, Candidates, int], list[int]]
Run = list[Sequence[int]]

# libc++ sorts shorter runs by insertion, which keeps equals in order.
_SHORT = 24
# In longer runs the pivot is a median of three medians.
_LONG = 128
_MOST_INSERTIONS = 8


def largest(candidates: Candidates, limit: int) -> Candidates:
    """The `limit` candidates with most nodes, largest first. A limit of 0 keeps all."""
    return sorted(candidates, key=len, reverse=True)[: limit or None]


def pick_mobile(graph: Graph, candidates: Candidates, limit: int) -> list[int]:
    """The choice of `litert-gpu`: the largest candidates, or all nodes if only float16 weights are unsupported."""
    if len(set(fp16_weight_nodes(graph)).union(*candidates)) == len(graph.nodes):
        return list(range(len(graph.nodes)))
    return [node for candidate in largest(candidates, limit) for node in candidate]


def pick_classic(graph: Graph, candidates: Candidates, limit: int) -> list[int]:
    """The choice of `gpu-classic`: the largest candidates, and the float16 weights that only the first reads."""
    if not candidates:
        return []
    first, *others = largest(candidates, limit)
    inside = set(first)
    readers = graph.readers()
    weights = [
        position
        for position, node in fp16_weight_nodes(graph).items()
        if readers[node.outputs[0]] and inside.issuperset(readers[node.outputs[0]])
    ]
    return [*first, *weights, *(node for candidate in others for node in candidate)]


def pick_server(graph: Graph, candidates: Candidates, limit: int) -> list[int]:
    """The largest candidates, not counting constant-folded nodes.

    Under a limit, a folded node is claimed only if all its readers are.
    """
    folded = constant_nodes(graph) & set().union(*candidates)
    computing = [rest for candidate in candidates if (rest := [node for node in candidate if node not in folded])]
    claimed: set[int] = set().union(*largest(computing, limit))
    readers = graph.readers()
    for position in sorted(folded, reverse=True):
        if not limit or all(claimed.issuperset(readers[tensor]) for tensor in graph.nodes[position].outputs):
            claimed.add(position)
    return sorted(claimed)


def pick_drift(graph: Graph, candidates: Candidates, limit: int) -> list[int]:
    """The choice of `ml-drift`: that of `litert-gpu`, but the candidate that libc++ sorts to the front wins a tie."""
    first = _sorted_first(candidates)
    return pick_mobile(graph, sorted(candidates, key=lambda candidate: candidate is not first), limit)


def _sorted_first(candidates: Candidates) -> Sequence[int]:
    """The candidate that comes first when libc++ sorts them from largest to smallest.

    Deep models often have many equal candidates, one in each layer, and that sort decides between them. So the steps
    of its introsort are followed here, as far as they decide which element comes first.
    """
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
    return max(run, key=len, default=())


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
