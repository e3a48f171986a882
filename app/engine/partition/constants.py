"""Finding the nodes that compute only from constants, and bypassing the DEQUANTIZE of float16 weights."""

from collections.abc import Container

from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.extract import rewire
from litesplit.engine.tflite.graph import ABSENT, Graph, Node

RANDOM_OPS = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", "STABLEHLO_RNG_BIT_GENERATOR"}
# These unpack weights that are stored small, which folding would undo.
UNPACKING_OPS = ("DEQUANTIZE", "DENSIFY")


def fp16_weight_nodes(graph: Graph) -> dict[int, Node]:
    """Each DEQUANTIZE of a float16 constant, by its position."""
    return {
        position: node
        for position, node in enumerate(graph.nodes)
        if node.op == "DEQUANTIZE"
        and node.inputs
        and node.outputs
        and node.inputs[0] != ABSENT
        and graph.tensors[node.inputs[0]].is_constant
        and graph.tensors[node.inputs[0]].dtype is DType.FLOAT16
    }


def rewired(graph: Graph, claimed: Container[int]) -> tuple[Node, ...]:
    """The graph's nodes, where each claimed one reads float16 constants in place of their float32 copies."""
    constants = {node.outputs[0]: node.inputs[0] for node in fp16_weight_nodes(graph).values()}
    return tuple(rewire(node, constants) if position in claimed else node for position, node in enumerate(graph.nodes))


def constant_nodes(graph: Graph) -> set[int]:
    """Positions of the nodes that compute from constants alone."""
    constants = {index for index, tensor in enumerate(graph.tensors) if tensor.is_constant}.difference(graph.inputs)
    constants.add(ABSENT)
    found = set()
    for position, node in enumerate(graph.nodes):
        if node.inputs and constants.issuperset(node.inputs):
            never_folds = node.is_custom or node.op in RANDOM_OPS or node.subgraphs
            if node.outputs and not never_folds:
                found.add(position)
                constants.update(node.outputs)
    return found
