"""Choosing among candidates: the groups of supported nodes. Each rule gives the claimed nodes in order."""

from collections.abc import Callable, Sequence

from litesplit.engine.partition.constants import constant_nodes, fp16_weight_nodes
from litesplit.engine.tflite.graph import Graph

Candidates = Sequence[Sequence[int]]
Rule = Callable[[Graph, Candidates, int], list[int]]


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
