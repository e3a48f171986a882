"""A graph while one pass of rewrites copies it, node by node."""

from dataclasses import replace

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.mobile.fix.editing.pruning import without_dead_nodes
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.extract import rewire
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel


class Draft(GraphBuilder):
    """The copy of a subgraph. Tensors are only ever added, so an index means the same in it as in the original."""

    def __init__(
        self, model: TfliteModel, subgraph: int, *, unsettled: set[int], masks: set[int], evaluator: Evaluator
    ) -> None:
        """`unsettled` tensors have shapes that only a run tells, and `masks` are floats that hold only 0 and 1."""
        super().__init__((graph := model.graphs[subgraph]).tensors)
        self.model = model
        self.original = graph
        self.evaluator = evaluator
        self.unsettled = unsettled
        self.masks = masks
        named = (t for each in model.signatures if each.subgraph == subgraph for t in each.outputs.values())
        self.outputs = {*graph.outputs, *named}
        self.writers: dict[int, Node] = {}
        # Tensors that no node writes any more, with those that hold their values.
        self.substitutes: dict[int, int] = {}
        self.readers = graph.readers()

    def rewired(self, node: Node) -> Node:
        return rewire(node, self.substitutes)

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.writers.update((tensor, node) for tensor in node.outputs if tensor != ABSENT)

    def truncate(self, nodes: int, tensors: int) -> None:
        """Remove the latest nodes and tensors, so that these many of each remain."""
        for tensor in (tensor for node in self.nodes[nodes:] for tensor in node.outputs):
            self.writers.pop(tensor, None)
        for marked in self.masks, self.unsettled:
            marked.difference_update(range(tensors, len(self.tensors)))
        del self.nodes[nodes:], self.tensors[tensors:]

    def finished(self) -> Graph:
        graph = replace(self.original, tensors=tuple(self.tensors), nodes=tuple(self.nodes))
        return without_dead_nodes(graph, self.outputs)
