"""Grouping a graph's nodes into delegated and undelegated partitions, as the TFLite runtime does."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import pairwise

from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel
from litesplit.engine.tflite.origins import stated_edges

Edge = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Partition:
    delegated: bool
    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def group(nodes: Sequence[Node], chosen: Container[int], edges: Iterable[Edge] = ()) -> list[list[int]] | None:
    """Positions in `nodes`, in running order, in groups that are wholly chosen or wholly not.

    An edge makes its second node wait for its first. Gives None where no order exists.

    The runtime sweeps over all nodes again and again, which is quadratic. A heap of (sweep, position) for each kind
    meets the ready nodes in the same order.
    """
    written = {tensor for node in nodes for tensor in node.outputs} - {ABSENT}
    waiting_for_tensor, waiting_for_node = defaultdict(list), defaultdict(list)
    missing = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for tensor in node.inputs:
            if tensor in written:
                waiting_for_tensor[tensor].append(position)
                missing[position] += 1
    for earlier, later in edges:
        if not (0 <= earlier < len(nodes) and 0 <= later < len(nodes)):
            return None
        waiting_for_node[earlier].append(later)
        missing[later] += 1

    ready: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
    for position, count in enumerate(missing):
        if not count:
            ready[position in chosen].append((0, position))
    groups = []
    while ready[True] or ready[False]:
        kind = min((heap[0], kind) for kind, heap in ready.items() if heap)[1]
        members = []
        while ready[kind]:
            sweep, position = heappop(ready[kind])
            members.append(position)
            dependents = waiting_for_node.pop(position, [])
            for tensor in nodes[position].outputs:
                dependents += waiting_for_tensor.pop(tensor, ())
            for other in dependents:
                missing[other] -= 1
                if not missing[other]:
                    same_kind = (other in chosen) == kind
                    heappush(ready[other in chosen], (sweep + (other < position) if same_kind else 0, other))
        groups.append(members)
    return groups if sum(map(len, groups)) == len(nodes) else None


def to_partitions(
    nodes: Sequence[Node], groups: Sequence[Sequence[int]], chosen: Container[int], outputs: Iterable[int]
) -> list[Partition]:
    """A `Partition` for each group, with the tensors that enter and leave it."""
    writes = [{tensor for position in members for tensor in nodes[position].outputs} - {ABSENT} for members in groups]
    reads = [
        {tensor for position in members for tensor in nodes[position].inputs} - own - {ABSENT}
        for members, own in zip(groups, writes, strict=True)
    ]
    wanted = set(outputs).union(*reads)
    return [
        Partition(
            delegated=members[0] in chosen,
            nodes=tuple(members),
            inputs=tuple(sorted(read)),
            outputs=tuple(sorted(own & wanted)),
        )
        for members, read, own in zip(groups, reads, writes, strict=True)
    ]


_CONTROL_FLOW = {"IF", "WHILE", "CALL_ONCE"}


def control_edges(model: TfliteModel) -> list[list[Edge]]:
    """For each subgraph, the edges that the model's metadata states, or else those among its stateful nodes."""
    stated = stated_edges(model)
    return [stateful_edges(graph) for graph in model.graphs] if stated is None else stated


def stateful_edges(graph: Graph) -> list[Edge]:
    handles = {index for index, tensor in enumerate(graph.tensors) if tensor.dtype is DType.RESOURCE}
    stateful = (
        position
        for position, node in enumerate(graph.nodes)
        if node.op in _CONTROL_FLOW or (handles and not handles.isdisjoint(node.inputs + node.outputs))
    )
    return list(pairwise(stateful))
