"""Numbering the nodes of an edited model by their new positions."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from litesplit.engine.tflite.control_dependencies import CONTROL_METADATA, encode_edges, stated_edges
from litesplit.engine.tflite.graph import NO_ORIGIN, Graph, TfliteModel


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
