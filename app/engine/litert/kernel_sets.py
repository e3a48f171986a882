"""Which of LiteRT's kernel sets can run a graph, and which one defines its answer."""

from functools import cache

from litesplit.engine.litert.interpreter import LITERT_ERRORS, open_interpreter
from litesplit.engine.tflite.custom_operators import IN_REFERENCE_KERNELS, NEED_XNNPACK
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, Node, TfliteModel
from litesplit.engine.tflite.writer import write_model

_QUANTIZED = (DType.INT8, DType.UINT8, DType.INT16)


def is_integer_op(node: Node, graph: Graph) -> bool:
    return any(t.dtype in _QUANTIZED and t.quantization and not t.is_constant for t in graph.operands(node))


def has_reference_kernel(node: Node, graph: Graph) -> bool:
    if node.is_custom:
        return node.op in IN_REFERENCE_KERNELS
    return not any(tensor.blocks for tensor in graph.operands(node)) and _is_registered(node.op, node.version)


@cache
def _is_registered(op: str, version: int) -> bool:
    """Whether the reference kernels have this operator and version. They lack a few, and the newest of some."""
    node = Node(origin=0, op=op, inputs=(), outputs=(), has_options=False, version=version)
    single_node = Graph(tensors=(), nodes=(node,), inputs=(), outputs=())
    try:
        open_interpreter(write_model(TfliteModel((single_node,))), reference=True)
    except LITERT_ERRORS as error:
        return "find op" not in str(error)
    return True


def _nodes_of(model: TfliteModel, piece: Graph) -> list[tuple[Node, Graph]]:
    """The nodes of the piece and of the subgraphs that it calls, each with its graph."""
    graphs = [piece, *(model.graphs[index] for index in model.reachable(piece.nodes))]
    return [(node, graph) for graph in graphs for node in graph.nodes]


def operators_of(model: TfliteModel, piece: Graph) -> set[str]:
    return {node.op for node, _ in _nodes_of(model, piece)}


def needs_xnnpack(model: TfliteModel, piece: Graph) -> bool:
    return not NEED_XNNPACK.isdisjoint(operators_of(model, piece))


def has_reference_kernels(model: TfliteModel, piece: Graph) -> bool:
    return all(has_reference_kernel(node, graph) for node, graph in _nodes_of(model, piece))


def lacks_depthwise_bias(model: TfliteModel, piece: Graph) -> bool:
    """Whether a DEPTHWISE_CONV_2D has no bias, on which XNNPACK and the optimised kernel crash."""
    return any(node.op == "DEPTHWISE_CONV_2D" and len(node.inputs) < 3 for node, _ in _nodes_of(model, piece))


def needs_reference(model: TfliteModel, piece: Graph, floats_too: bool = False) -> bool:
    """Whether `exact` runs the piece on the reference kernels, which are too slow for one without integer operators."""
    is_wanted = floats_too or any(is_integer_op(node, graph) for node, graph in _nodes_of(model, piece))
    return is_wanted and has_reference_kernels(model, piece)
