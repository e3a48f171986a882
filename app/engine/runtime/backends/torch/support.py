"""Which nodes torch can run. A verdict is the node's own lowering, run as far as it goes without a request."""

from typing import Any, NoReturn

from litesplit.engine.litert.kernel_sets import is_integer_op
from litesplit.engine.litert.normalize import normalize
from litesplit.engine.options import PartitionSettings, Precision
from litesplit.engine.partition.verdicts import Cause, Refusal, Verdict
from litesplit.engine.runtime.ops.context import NeedsRequest, Op, Operand, Refused
from litesplit.engine.runtime.ops.lowering import lower
from litesplit.engine.runtime.passes.state import Unliftable, lift_state
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel


class _NoRequest:
    """A `Recorder` that stops a lowering at the first step that needs a request."""

    precision = Precision.EXACT
    has_kernels = False

    def __init__(self, model: TfliteModel) -> None:
        self.model = model

    def _stop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsRequest

    apply = offer = cached = guard = inline = can_unroll = _stop


class Support:
    """Verdicts on the graphs of a model whose state has been lifted."""

    def __init__(self, model: TfliteModel, allow_quant_ops: bool = True) -> None:
        self.model = model
        self.allow_quant_ops = allow_quant_ops
        self.recorder = _NoRequest(model)
        self.judged: dict[int, list[Verdict]] = {}

    def of_graph(self, index: int) -> list[Verdict]:
        if index not in self.judged:
            # A placeholder, which a recursive call finds while the subgraph is being judged.
            self.judged[index] = [Refusal(Cause.OPERANDS, "it calls itself")]
            graph = self.model.graphs[index]
            self.judged[index] = [self.of_node(node, graph) for node in graph.nodes]
        return self.judged[index]

    def of_node(self, node: Node, graph: Graph) -> Verdict:
        if not self.allow_quant_ops and is_integer_op(node, graph):
            return Refusal(
                Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops, because it computes on quantised tensors"
            )
        operands = [None if index == ABSENT else Operand(graph.tensors[index]) for index in node.inputs]
        try:
            lower(Op(node=node, graph=graph, operands=operands, recorder=self.recorder))
        except NeedsRequest:
            pass
        except Refused as refused:
            return Refusal(Cause.OPERATOR, f"{node.op} stays on LiteRT: {refused}", node.op)
        for index in node.subgraphs:
            if inner := next(filter(None, self.of_graph(index)), None):
                return Refusal(inner.cause, f"{node.op} calls a subgraph in which {inner.reason}", inner.subject)
        return None


def judge_for_torch(model: TfliteModel, settings: PartitionSettings) -> list[list[Verdict]]:
    """A verdict for each node of each of the file's subgraphs. A node that lifting removes counts as supported."""
    try:
        lifted = lift_state(normalize(model))
    except Unliftable as why:
        refusal = Refusal(Cause.TARGET, f"the whole model stays on LiteRT, because {why}")
        return [[refusal] * len(graph.nodes) for graph in model.graphs]
    support = Support(lifted.model, settings.allow_quant_ops)
    verdicts: list[list[Verdict]] = [[None] * len(graph.nodes) for graph in model.graphs]
    superseded = set(lifted.origins[len(model.graphs) :])
    for index, (graph, origin) in enumerate(zip(lifted.model.graphs, lifted.origins, strict=True)):
        if index not in superseded:
            for node, verdict in zip(graph.nodes, support.of_graph(index), strict=True):
                verdicts[origin][node.origin] = verdicts[origin][node.origin] or verdict
    return verdicts
