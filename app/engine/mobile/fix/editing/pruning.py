"""Dropping the nodes, tensors and subgraphs that rewrites have left unused."""

from collections.abc import Collection
from dataclasses import replace

from litesplit.engine.tflite.extract import remapped_signature, with_callees, without_unused_tensors
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel
from litesplit.engine.tflite.origins import CONTROL_METADATA, encode_edges, numbered, stated_edges


def without_dead_nodes(graph: Graph, outputs: Collection[int]) -> Graph:
    """The graph without the nodes that have no effect, and whose results reach none of these tensors."""
    needed = set(outputs)
    kept = []
    for node in reversed(graph.nodes):
        if _may_have_effects(node, graph) or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.present_inputs)
    return graph if len(kept) == len(graph.nodes) else replace(graph, nodes=tuple(kept[::-1]))


def _may_have_effects(node: Node, graph: Graph) -> bool:
    calls = node.subgraphs and node.op != "STABLEHLO_COMPOSITE"
    return bool(calls or node.is_custom or not set(node.outputs) - {ABSENT}) or any(
        tensor.is_variable for tensor in graph.operands(node)
    )


def compacted(model: TfliteModel, original: TfliteModel) -> TfliteModel:
    """The model as a file would hold it: numbered, without unused tensors or the subgraphs that it no longer calls."""
    model = numbered(model)
    orphans = original.running_subgraphs - model.running_subgraphs
    kept = {old: new for new, old in enumerate(i for i in range(len(model.graphs)) if i not in orphans)}
    graphs = []
    moved = {}
    for index in kept:
        named = [t for s in model.signatures if s.subgraph == index for t in (*s.inputs.values(), *s.outputs.values())]
        graph, moved[index] = without_unused_tensors(model.graphs[index], named)
        graphs.append(replace(graph, nodes=tuple(with_callees(node, kept) for node in graph.nodes)))
    signatures = tuple(
        replace(remapped_signature(each, moved[each.subgraph]), subgraph=kept[each.subgraph])
        for each in model.signatures
    )
    metadata = dict(model.metadata)
    if orphans and (edges := stated_edges(model)):
        metadata[CONTROL_METADATA] = encode_edges([edges[index] for index in kept])
    return replace(model, graphs=tuple(graphs), signatures=signatures, metadata=metadata)
