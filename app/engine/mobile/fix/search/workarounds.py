"""Rewrites for nodes that the real accelerator was seen to get wrong, though no known fault explains it."""

from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, replace

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.mobile.fix.search.draft import Draft
from litesplit.engine.mobile.fix.search.registry import Rewrite
from litesplit.engine.mobile.fix.search.replacing import replace_nodes
from litesplit.engine.mobile.fix.search.search import Applied
from litesplit.engine.tflite.graph import Graph, Node, TfliteModel


@dataclass(frozen=True, slots=True)
class Workaround:
    """A rewrite for every node of one kind, since a network repeats its blocks."""

    kind: Hashable
    rewrite: Rewrite


def kind_of(node: Node, graph: Graph) -> Hashable:
    return node.op, repr(node.options), *((tensor.dtype, tensor.shape) for tensor in graph.operands(node))


def worked_around(
    model: TfliteModel, unsettled: Sequence[Set[int]], workaround: Workaround
) -> tuple[TfliteModel, list[Applied]]:
    graphs, applied, rewrite = list(model.graphs), list[Applied](), workaround.rewrite
    why = f"The accelerator was seen to get such a node wrong. {rewrite.why}"
    for index, graph in enumerate(model.graphs):
        chosen = {node for node in graph.nodes if kind_of(node, graph) == workaround.kind}
        draft = Draft(model, index, set(unsettled[index]), set(), Evaluator())
        if matched := replace_nodes(draft, rewrite, chosen.__contains__):
            graphs[index] = draft.finished()
            applied += (Applied(rewrite.name, why, index, node.origin) for node in matched)
    return replace(model, graphs=tuple(graphs)), applied
