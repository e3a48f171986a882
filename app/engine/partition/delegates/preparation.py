"""Which tensors LiteRT's CPU kernels compute while they are prepared, before any delegate is asked."""

from litesplit.engine.tflite.graph import ABSENT, Graph

_FROM_SHAPES = ("SHAPE", "RANK")
_FROM_KNOWN_INPUTS = (
    "BROADCAST_ARGS",
    "CONCATENATION",
    "GATHER",
    "MUL",
    "RANGE",
    "REDUCE_PROD",
    "RESHAPE",
    "STRIDED_SLICE",
    "TILE",
)


def computed_while_preparing(graph: Graph) -> set[int]:
    """The tensors that have values by then, though the file holds none."""
    computed: set[int] = set()
    for node in graph.nodes:
        known = (index == ABSENT or index in computed or graph.tensors[index].is_constant for index in node.inputs)
        if node.op in _FROM_SHAPES or (node.op in _FROM_KNOWN_INPUTS and all(known)):
            computed.update(node.outputs)
    return computed
