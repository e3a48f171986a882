"""Putting a subgraph's nodes in the place of the node that calls it."""

from collections.abc import Sequence
from dataclasses import replace

from litesplit.engine.litert.shapes import open_shapes
from litesplit.engine.mobile.fix.editing.site import Site, require
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.tflite.extract import remapped_node, remapped_tensor
from litesplit.engine.tflite.graph import ABSENT

_MAX_UNROLLED_NODES = 4000


def _inlined(site: Site, subgraph: int, arguments: Sequence[int]) -> list[int]:
    graph = site.draft.model.graphs[subgraph]
    require(len(graph.inputs) == len(arguments) and ABSENT not in arguments)
    require(not any(tensor.is_variable for tensor in graph.tensors))
    pairs = [(graph.tensors[own], x) for own, x in zip(graph.inputs, arguments, strict=True)]
    fits = all(x not in site.draft.unsettled and site.shape(x) == own.declared_shape for own, x in pairs)
    first = len(site.draft.tensors)
    placed = {own: first + own for own in range(len(graph.tensors))} | dict(zip(graph.inputs, arguments, strict=True))
    for tensor in graph.tensors:
        site.draft.add(remapped_tensor(tensor, placed))
    if not fits or open_shapes(graph):
        site.draft.unsettled.update(placed[x] for node in graph.nodes for x in node.outputs if x != ABSENT)
    for node in graph.nodes:
        site.draft.append(replace(remapped_node(node, placed), origin=site.node.origin))
    return [placed[x] for x in graph.outputs]


@rewrites("STABLEHLO_COMPOSITE", cost=Cost.NOTHING)
def inline_composite(site: Site) -> list[int]:
    """A composite is replaced by the operators inside it."""
    return _inlined(site, site.options["decomposition_subgraph_index"], site.node.inputs)


@rewrites("IF", cost=Cost.NOTHING)
def inline_branch(site: Site) -> list[int]:
    """The condition is a constant, so only one branch ever runs."""
    branch = "then_subgraph_index" if site.array(site[0]).any() else "else_subgraph_index"
    return _inlined(site, site.options[branch], site.node.inputs[1:])


@rewrites("WHILE", cost=Cost.NOTHING)
def unroll_loop(site: Site) -> list[int]:
    """The loop's condition follows from constants, so its turns are written out."""
    carried = list(site.node.inputs)
    start = len(site.draft.nodes)
    while site.array(_inlined(site, site.options["cond_subgraph_index"], carried)[0]).any():
        carried = _inlined(site, site.options["body_subgraph_index"], carried)
        require(len(site.draft.nodes) - start <= _MAX_UNROLLED_NODES)
    return carried
