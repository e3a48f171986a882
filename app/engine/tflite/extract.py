"""Extracting a set of nodes as a model of its own, and renumbering the tensors and subgraphs that they name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Signature, Tensor, TfliteModel, names_subgraphs


def extract(model: TfliteModel, piece: Graph) -> tuple[TfliteModel, dict[int, int]]:
    """A model whose main graph is `piece`, with only the tensors and subgraphs that it uses.

    Also gives the new index of each tensor that was kept.
    """
    bare = Graph(tensors=piece.tensors, nodes=piece.nodes, inputs=piece.inputs, outputs=piece.outputs)
    main, kept = without_unused_tensors(bare)
    called = {old: new for new, old in enumerate(model.reachable(piece.nodes), 1)}
    graphs = [main, *(model.graphs[index] for index in called)]
    small = TfliteModel(
        tuple(replace(g, nodes=tuple(with_callees(node, called) for node in g.nodes)) for g in graphs),
        external_buffers=model.external_buffers,
        external_buffer_groups=model.external_buffer_groups,
    )
    return small, kept


def without_unused_tensors(graph: Graph, also_used: Sequence[int] = ()) -> tuple[Graph, dict[int, int]]:
    """The graph with only the tensors that it uses, and the new index of each."""
    used = [*graph.inputs, *graph.outputs, *also_used]
    for node in graph.nodes:
        used += (*node.inputs, *node.outputs, *node.intermediates)
    for blocks in [graph.tensors[index].blocks for index in used if index != ABSENT]:
        used += (blocks.scales, blocks.zero_points) if blocks else ()
    kept = {old: new for new, old in enumerate(dict.fromkeys(index for index in used if index != ABSENT))}
    tensors = tuple(remapped_tensor(graph.tensors[old], kept) for old in kept)
    nodes = tuple(remapped_node(node, kept) for node in graph.nodes)
    inputs, outputs = remapped(graph.inputs, kept), remapped(graph.outputs, kept)
    return replace(graph, tensors=tensors, nodes=nodes, inputs=inputs, outputs=outputs), kept


def remapped(indices: Sequence[int], places: Mapping[int, int]) -> tuple[int, ...]:
    """The tensor indices mapped through `places`. One that it lacks stays as it is."""
    return tuple(places.get(index, index) for index in indices)


def remapped_node(node: Node, places: Mapping[int, int]) -> Node:
    inputs, outputs, intermediates = (remapped(x, places) for x in (node.inputs, node.outputs, node.intermediates))
    return replace(node, inputs=inputs, outputs=outputs, intermediates=intermediates)


def rewire(node: Node, places: Mapping[int, int]) -> Node:
    """The node with only its inputs mapped through `places`, or the same object if that changes none."""
    return node if places.keys().isdisjoint(node.inputs) else replace(node, inputs=remapped(node.inputs, places))


def remapped_tensor(tensor: Tensor, places: Mapping[int, int]) -> Tensor:
    if not tensor.blocks:
        return tensor
    scales, zero_points = remapped([tensor.blocks.scales, tensor.blocks.zero_points], places)
    return replace(tensor, blocks=replace(tensor.blocks, scales=scales, zero_points=zero_points))


def remapped_signature(signature: Signature, places: Mapping[int, int]) -> Signature:
    sides = signature.inputs, signature.outputs
    inputs, outputs = ({name: places.get(index, index) for name, index in side.items()} for side in sides)
    return replace(signature, inputs=inputs, outputs=outputs)


def with_callees(node: Node, called: Mapping[int, int]) -> Node:
    """The node with its subgraph indices mapped through `called`."""

    def moved(value: Any) -> Any:
        return tuple(called[index] for index in value) if isinstance(value, tuple) else called.get(value)

    if not node.subgraphs:
        return node
    return replace(node, options={name: moved(v) if names_subgraphs(name) else v for name, v in node.options.items()})
