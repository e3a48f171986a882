"""Keeping apart nodes that the accelerator merges wrongly. A MUL by 1 changes no value, and joins a kernel for free."""

from litesplit.engine.mobile.fix.editing.site import Site, require
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites


@rewrites(cost=Cost.MANY_NODES, only_if_wrong=True)
def separate_from_writer(site: Site) -> int:
    """A MUL by 1 goes before the node, so that it is not merged with the one that feeds it."""
    fed = [x for x in site.node.present_inputs if site.is_float(x) and site.stored(x) is None]
    require(fed)
    copies = {x: site.apply("MUL", x, 1.0) for x in dict.fromkeys(fed)}
    return site.again(*(copies.get(x, x) for x in site.node.inputs))


@rewrites(cost=Cost.MANY_NODES, only_if_wrong=True)
def separate_from_readers(site: Site) -> int:
    """A MUL by 1 goes after the node, so that it is not merged with those that read it."""
    require(site.is_float(site.result))
    return site.apply("MUL", site.again(*site.node.inputs), 1.0)


@rewrites(only_if_wrong=True)
def give_out_a_copy(site: Site) -> int:
    """The model gives out a MUL by 1 of the result, so that merging the node with its reader loses no output."""
    require(site.is_float(site.result) and site.result in site.draft.outputs and site.draft.readers[site.result])
    site.for_readers[site.result] = (inner := site.again(*site.node.inputs))
    return site.apply("MUL", inner, 1.0)
