"""Numbering an edited model's nodes anew, with the control dependencies that its metadata states among them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from litesplit.engine.tflite.graph import NO_ORIGIN, Graph, TfliteModel

# The entry in which a converter lists the nodes that must run before others.
CONTROL_METADATA = "model_control_dependencies"
_VERSION = 1


def stated_edges(model: TfliteModel) -> list[list[tuple[int, int]]] | None:
    """For each subgraph, its (earlier, later) pairs of node origins. None if the entry is absent or malformed."""
    data = model.metadata.get(CONTROL_METADATA)
    subgraphs = len(model.graphs)
    if not data or data[-1] & 0x80:
        return None
    numbers = _varints(data)

    def node() -> int:
        zigzag = next(numbers)
        return (zigzag >> 1) ^ -(zigzag & 1)

    try:
        if (next(numbers), next(numbers)) != (_VERSION, subgraphs):
            return None
        edges = [[(node(), node()) for _ in range(next(numbers))] for _ in range(subgraphs)]
    except StopIteration:
        return None
    return edges if next(numbers, None) is None else None


def encode_edges(subgraphs: Sequence[Sequence[tuple[int, int]]]) -> memoryview:
    numbers = [_VERSION, len(subgraphs)]
    for edges in subgraphs:
        numbers += (len(edges), *(2 * node if node >= 0 else -2 * node - 1 for edge in edges for node in edge))
    encoded = bytearray()
    for number in numbers:
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return memoryview(bytes(encoded))


def _varints(data: memoryview) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, min(shift + 7, 64)
        if byte < 0x80:
            yield value
            value = shift = 0


def numbered(model: TfliteModel) -> TfliteModel:
    """The model with each node's origin set to its position, or the same object if that is so already."""
    graphs = tuple(graph.numbered() for graph in model.graphs)
    return model if graphs == model.graphs else replace(model, graphs=graphs, metadata=metadata_by_position(model))


def metadata_by_position(model: TfliteModel) -> Mapping[str, memoryview]:
    """The model's metadata, with control dependencies that name nodes by position in place of origin."""
    stated = stated_edges(model)
    if stated is None or all(graph.is_numbered for graph in model.graphs):
        return model.metadata
    edges = [_edges_by_position(graph, own) for graph, own in zip(model.graphs, stated, strict=True)]
    return {**model.metadata, CONTROL_METADATA: encode_edges(edges)}


def _edges_by_position(graph: Graph, edges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    if graph.is_numbered:
        return edges
    named = {origin for edge in edges for origin in edge} - {NO_ORIGIN}
    positions = [position for position, node in enumerate(graph.nodes) if node.origin in named]
    moved = {graph.nodes[position].origin: position for position in positions}
    if len(positions) == len(moved) == len(named):
        return [(moved[earlier], moved[later]) for earlier, later in edges if NO_ORIGIN not in (earlier, later)]
    # A named node was removed or split. Chaining the others in their order keeps what ran through it.
    return list(pairwise(positions))
