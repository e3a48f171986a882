"""Running one rewrite on a node, and connecting what it gives to the node's readers."""

from collections.abc import Callable, Container

from litesplit.engine.mobile.fix.editing.draft import Draft
from litesplit.engine.mobile.fix.editing.site import Declined, Site, require, same_quantization
from litesplit.engine.mobile.fix.rewrites.registry import Cost, Rewrite
from litesplit.engine.tflite.extract import remapped_node
from litesplit.engine.tflite.graph import ABSENT, Node


def replace_node(
    draft: Draft, node: Node, rewrite: Rewrite, is_useful: Callable[[Node], bool] = lambda _: True
) -> list[Node] | None:
    """Add the nodes that stand for `node` and return them, or leave the draft as it was and return None."""
    first_node = len(draft.nodes)
    first_tensor = len(draft.tensors)
    site = Site(draft, node)
    try:
        require(ABSENT not in node.outputs)
        require(rewrite.cost is Cost.NOTHING or draft.unsettled.isdisjoint(node.outputs))
        given = rewrite.function(site)
        results = [given] if isinstance(given, int) else list(given)
        require(len(results) == len(node.outputs))
        renamed, substitutes = dict[int, int](), dict[int, int]()
        for output, result in zip(node.outputs, results, strict=True):
            require(
                site.dtype(result) is site.dtype(output) and same_quantization(site.tensor(result), site.tensor(output))
            )
            x = result if rewrite.cost is Cost.NOTHING else site.reshape(result, site.shape(output))
            fits = output in draft.unsettled or x in draft.unsettled or site.shape(x) == site.shape(output)
            is_new = fits and x >= first_tensor and x in draft.writers and x not in renamed
            if is_new or output in draft.outputs:
                renamed[x if is_new else site.copy(x)] = output
            else:
                substitutes[output] = renamed.get(x, x)
        require(all(map(is_useful, draft.nodes[first_node:])))
    except Declined:
        draft.truncate(first_node, first_tensor)
        return None
    added = [remapped_node(new, renamed) for new in draft.nodes[first_node:]]
    draft.truncate(first_node, len(draft.tensors))
    for new in added:
        draft.append(new)
    draft.substitutes.update(substitutes | site.for_readers)
    draft.unsettled.update(output for x, output in renamed.items() if x in draft.unsettled)
    return added


def replace_nodes(draft: Draft, rewrite: Rewrite, chosen: Container[Node]) -> list[Node]:
    """Copy the whole graph into the draft, with the rewrite applied to the chosen nodes. Returns those it matched."""
    matched = []
    for node in draft.original.nodes:
        is_due = node in chosen and (not rewrite.ops or node.op in rewrite.ops)
        if is_due and replace_node(draft, draft.rewired(node), rewrite) is not None:
            matched.append(node)
        else:
            draft.append(draft.rewired(node))
    return matched
