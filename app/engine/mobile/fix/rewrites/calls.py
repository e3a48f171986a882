"""Putting a subgraph's nodes in the place of the node that calls it."""

from collections.abc import Sequence
from dataclasses import replace

from litesplit.engine.litert.shapes import open_shapes
from litesplit.engine.mobile.fix.search.registry import Cost, rewrites
from litesplit.engine.mobile.fix.search.site import Site, require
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

    def moved(indices: Sequence[int]) -> tuple[int, ...]:
        return tuple(placed.get(index, ABSENT) for index in indices)

    for tensor in graph.tensors:
        if blocks := tensor.blocks:
            scales, zero_points = moved([blocks.scales, blocks.zero_points])
            blocks = replace(blocks, scales=scales, zero_points=zero_points)
        site.draft.add(replace(tensor, blocks=blocks))
    if not fits or open_shapes(graph):
        site.draft.unsettled.update(placed[x] for node in graph.nodes for x in node.outputs if x != ABSENT)
    for node in graph.nodes:
        tensors = {side: moved(getattr(node, side)) for side in ("inputs", "outputs", "intermediates")}
        site.draft.append(replace(node, origin=site.node.origin, **tensors))  # type: ignore[arg-type]
    return list(moved(graph.outputs))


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
    carried, start = list(site.node.inputs), len(site.draft.nodes)
    while site.array(_inlined(site, site.options["cond_subgraph_index"], carried)[0]).any():
        carried = _inlined(site, site.options["body_subgraph_index"], carried)
        require(len(site.draft.nodes) - start <= _MAX_UNROLLED_NODES)
    return carried
