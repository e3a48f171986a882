"""Cutting a graph into the pieces that the backends run."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from litesplit.engine.litert.kernel_sets import has_reference_kernel, is_integer_op
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.grouping import Edge, group, stateful_edges
from litesplit.engine.tflite.dtypes import OPAQUE, PACKED, DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node

_CANNOT_CROSS = {*OPAQUE, *PACKED, DType.BFLOAT16, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2} - {DType.STRING}


@dataclass(frozen=True, slots=True)
class SegmentPlan:
    on_torch: bool
    graph: Graph
    note: str | None = None


def cut(graph: Graph, on_torch: Container[int], lowerable: Container[int], exact: bool) -> list[SegmentPlan]:
    """Cut the graph into pieces, in running order.

    `on_torch` and `lowerable` hold node positions. Variable tensors must be among the graph's inputs and outputs.
    """
    copied = _copied_nodes(graph, lowerable, any(position in on_torch for position in range(len(graph.nodes))))
    own = [position for position in range(len(graph.nodes)) if position not in copied]
    groups: list[tuple[bool, list[int]]] = []
    for members in _grouped(graph, own, on_torch):
        if members[0] in on_torch:
            groups.append((True, members))
        else:
            groups += ((False, part) for part in (_by_kernel_set(graph, members) if exact else [members]))
    if not own and any(position in on_torch for position in copied):
        groups = [(True, [])]
    if len(groups) <= 1 and not any(is_torch for is_torch, _ in groups):
        return [SegmentPlan(False, graph)] if graph.nodes else []
    pieces = _pieces(graph, groups, copied)
    if blocker := _why_unsplittable(graph, pieces):
        return [SegmentPlan(False, graph, f"The whole graph ran on LiteRT, whatever the plan, because {blocker}.")]
    return pieces


def _copied_nodes(graph: Graph, lowerable: Container[int], uses_torch: bool) -> set[int]:
    """Nodes that are copied into every piece that needs them, so that their results never cross a boundary.

    XNNPACK fails on a piece that outputs a dequantised constant, and a handle means nothing in another interpreter.
    """
    copied = {position for position, node in enumerate(graph.nodes) if node.op in ("HASHTABLE", "CALL_ONCE")}
    unfolded: set[int] = set()
    for position in sorted(constant_nodes(graph)):
        node = graph.nodes[position]
        if (position in lowerable or not uses_torch) and unfolded.isdisjoint(node.inputs):
            copied.add(position)
        else:
            unfolded.update(node.outputs)
    return copied


def _grouped(graph: Graph, positions: Sequence[int], chosen: Container[int]) -> list[list[int]]:
    part = replace(graph, nodes=tuple(graph.nodes[position] for position in positions))
    edges = [*stateful_edges(part), *_variable_edges(part)]
    groups = group(part.nodes, {local for local, position in enumerate(positions) if position in chosen}, edges)
    assert groups is not None, "the nodes are in running order, and every edge points forward"
    return [sorted(positions[local] for local in members) for members in groups]


def _variable_edges(graph: Graph) -> Iterable[Edge]:
    users = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        for tensor in set(node.present_inputs):
            if graph.tensors[tensor].is_variable:
                users[tensor].append(position)
    return (edge for positions in users.values() for edge in pairwise(positions))


def _by_kernel_set(graph: Graph, members: list[int]) -> list[list[int]]:
    """The nodes in groups, such that integer operators are apart from the few that have no reference kernel."""
    if not any(is_integer_op(graph.nodes[position], graph) for position in members):
        return [members]
    return _grouped(graph, members, {p for p in members if has_reference_kernel(graph.nodes[p], graph)})


def _pieces(graph: Graph, groups: Sequence[tuple[bool, list[int]]], copied: set[int]) -> list[SegmentPlan]:
    producers = {tensor: position for position in copied for tensor in graph.nodes[position].outputs}
    initializers = [position for position in copied if graph.nodes[position].op == "CALL_ONCE"]
    constant_outputs = [tensor for tensor in graph.outputs if tensor in producers]
    constants_group = max(range(len(groups)), key=lambda index: groups[index][0])
    supplied = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
    wanted = set(graph.outputs)
    pieces = []
    for index, (on_torch, members) in reversed(list(enumerate(groups))):
        extra = constant_outputs if index == constants_group else []
        positions = _with_producers(graph, members if on_torch else members + initializers, extra, producers)
        nodes = tuple(graph.nodes[position] for position in positions)
        inputs = _inputs(nodes, supplied)
        written = [tensor for position in members for tensor in graph.nodes[position].outputs if tensor in wanted]
        variables = [tensor for tensor in inputs if graph.tensors[tensor].is_variable]
        outputs = tuple(dict.fromkeys([*written, *variables, *extra]))
        if outputs:
            pieces.append(SegmentPlan(on_torch, replace(graph, nodes=nodes, inputs=inputs, outputs=outputs)))
            wanted.update(inputs)
    return pieces[::-1]


def _with_producers(graph: Graph, members: list[int], outputs: list[int], producers: dict[int, int]) -> list[int]:
    positions = set(members)
    needed = [*outputs, *(tensor for position in members for tensor in graph.nodes[position].inputs)]
    for tensor in needed:
        if tensor in producers and producers[tensor] not in positions:
            positions.add(producers[tensor])
            needed += graph.nodes[producers[tensor]].inputs
    return sorted(positions)


def _inputs(nodes: Sequence[Node], supplied: set[int]) -> tuple[int, ...]:
    own = {ABSENT, *(tensor for node in nodes for tensor in node.outputs)}
    return tuple(dict.fromkeys(t for node in nodes for t in node.inputs if t in supplied and t not in own))


def _why_unsplittable(graph: Graph, pieces: Sequence[SegmentPlan]) -> str | None:
    for tensor in (tensor for piece in pieces if len(pieces) > 1 for tensor in piece.graph.inputs):
        if graph.tensors[tensor].dtype in _CANNOT_CROSS:
            return f"the {graph.tensors[tensor].dtype} tensor {tensor} cannot cross between backends"
    if any(node.op == "HASHTABLE_IMPORT" for node in graph.nodes):
        return "it fills a hash table as it runs"
    writers = Counter(tensor for node in graph.nodes for tensor in node.outputs if tensor != ABSENT)
    return next((f"{count} nodes write tensor {tensor}" for tensor, count in writers.items() if count > 1), None)
