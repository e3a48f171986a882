"""The nodes at which values first leave the range of fp16, told from those that masks and saturation make harmless."""

from collections.abc import Callable, Container, Iterator
from dataclasses import KW_ONLY, dataclass

from litesplit.engine.mobile.comparison import FP16_MAX
from litesplit.engine.mobile.input_kinds import LEAST_MASK
from litesplit.engine.mobile.ranges.measuring import FP16_MIN, Ranges
from litesplit.engine.partition.constants import constant_nodes, fp16_weight_nodes
from litesplit.engine.partition.delegates.conditions import COMPARISONS
from litesplit.engine.results.mobile import Fp16Cause
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, Node
from litesplit.engine.tflite.schema import RESHAPING

# These give out their operands' values, in other places.
MOVING = frozenset(
    {*RESHAPING, "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", "PACK", "CONCATENATION", "TILE"}
    | {"BROADCAST_TO", "GATHER", "GATHER_ND", "PAD", "PADV2", "MIRROR_PAD", "REVERSE_V2", "SELECT", "SELECT_V2"}
    | {"DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "RESIZE_NEAREST_NEIGHBOR", "DYNAMIC_UPDATE_SLICE"}
)
SOFTMAXES = ("SOFTMAX", "LOG_SOFTMAX")
# An infinite operand gives these an infinite result, or none.
_CARRYING = MOVING | {"ADD", "SUB", "MUL", "NEG", "ABS", "MAXIMUM", "MINIMUM"}
# These answer infinity as they do any large value.
_SATURATING = frozenset({"TANH", "LOGISTIC", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "SIGN", *COMPARISONS})
# A value that overflows still saturates them once it is divided by this.
_MOST_SHRINKING = 1000
# These pass over what is masked.
_UNMASKING = _SATURATING | {*SOFTMAXES, "EXP", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN", "TOPK_V2"}
# Under this, fp16 keeps four bits or fewer.
FP16_LOST = FP16_MIN / 64
_WEIGHTED = ("MUL", "DIV", "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL")
# These make much of a last operand that is near 0.
_MAGNIFYING = ("DIV", "RSQRT", "SQRT", "LOG")
_SQUARING = ("SQUARE", "SQUARED_DIFFERENCE")


@dataclass(frozen=True, slots=True)
class Hazard:
    node: Node
    cause: Fp16Cause
    # A clause about the node, which quotes the value.
    condition: str
    _: KW_ONLY
    remedy: str
    # Whether the value is a constant's, so that no input could change it.
    is_stored: bool = False


def _ending_in(graph: Graph, ends: Container[str], carries: Callable[[Node], bool] = lambda _: True) -> set[int]:
    """The tensors whose values reach no output, but only these operators, by way of nodes that carry infinity on."""
    found = set(range(len(graph.tensors))).difference(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op not in ends and not (node.op in _CARRYING and found.issuperset(node.outputs) and carries(node)):
            found.difference_update(node.inputs)
    return found


def saturated(graph: Graph, ranges: Ranges) -> set[int]:
    """The tensors that may overflow without harm, as the cube inside a GELU does before its TANH."""

    def stays_large(node: Node) -> bool:
        largest = max(ranges[index].peak for index in node.present_inputs)
        return ranges[node.outputs[0]].peak * _MOST_SHRINKING >= largest

    return _ending_in(graph, _SATURATING, stays_large)


def masked(graph: Graph, ranges: Ranges) -> set[int]:
    """The huge constants and inputs that only mask something, and the tensors that they are carried into."""
    stored = {index for index, tensor in enumerate(graph.tensors) if tensor.is_constant}
    stored.update(node.outputs[0] for node in fp16_weight_nodes(graph).values())
    found = {x for x in _ending_in(graph, _UNMASKING) & {*stored, *graph.inputs} if ranges[x].nears_fp16_max}
    fixed = constant_nodes(graph)
    for position, node in enumerate(graph.nodes):
        # A stored mask may hide nothing at all.
        if position in fixed and node.outputs[0] in ranges and not ranges[node.outputs[0]].nears_fp16_max:
            continue
        # A smaller constant is a plain factor, unless it is multiplied by 0 and 1 alone.
        if node.op == "MUL" and not all(ranges[x].least >= 1 >= ranges[x].peak for x in {*node.inputs} - found):
            factors = (x for x in node.inputs if x in stored and abs(ranges[x].extreme) < LEAST_MASK)
            found.difference_update(factors)
        if node.op in _CARRYING and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def hazards(graph: Graph, ranges: Ranges, claimed: Container[int]) -> list[Hazard]:
    """The hazards at the nodes with these origins, in running order. One that only follows from another is left out."""
    masks, harmless = masked(graph, ranges), saturated(graph, ranges)
    nodes = [node for node in graph.nodes if node.origin in claimed and node.outputs]
    writers = {index: node for node in nodes for index in node.outputs}
    found: dict[Node, Hazard] = {}
    for node in (node for node in nodes if node.outputs[0] not in harmless):
        for hazard in *_of_operands(node, graph, ranges, masks, writers), *_of_result(node, ranges, masks, writers):
            found.setdefault(hazard.node, hazard)
    return [found[node] for node in nodes if node in found]


def masked_rows(graph: Graph, ranges: Ranges, claimed: Container[int]) -> list[Hazard]:
    """The softmaxes that read a mask past fp16. That does harm only where a row starts masked, or is wholly so."""
    remedy = "Mask with -10,000, or put a MAXIMUM with that before it."
    return [
        Hazard(
            node, Fp16Cause.OVERFLOW, f"it reads {lowest:.2g}, and a row that starts with that is NaN", remedy=remedy
        )
        for node in graph.nodes
        if node.op in SOFTMAXES and node.origin in claimed and (lowest := ranges[node.inputs[0]].lowest) < -FP16_MAX
    ]


def _of_operands(
    node: Node, graph: Graph, ranges: Ranges, masks: Container[int], writers: Container[int]
) -> Iterator[Hazard]:
    """The hazards in what comes from outside the GPU: constants, inputs, and the results of nodes on the CPU."""
    for index in (index for index in node.present_inputs if index not in writers):
        tensor, seen = graph.tensors[index], ranges[index]
        if tensor.dtype is not DType.FLOAT32:
            continue
        if index in masks:
            if node.op == "MUL" and tensor.is_constant and seen.passes_fp16:
                condition = f"its constant {seen.extreme:.2g} becomes infinite, and 0 times that is NaN"
                yield Hazard(node, Fp16Cause.OVERFLOW, condition, remedy="Mask with -10,000.", is_stored=True)
        elif seen.peak > FP16_MAX or (seen.passes_fp16 and node.op == "MUL"):
            what, remedy = "constant", "Store it divided by a power of two, and undo that later."
            if not tensor.is_constant:
                what, remedy = "input", "Scale it down before it reaches the GPU."
            if node.op not in ("MINIMUM", "MAXIMUM"):
                condition = f"its {what} holds {seen.extreme:.2g}"
                yield Hazard(node, Fp16Cause.OVERFLOW, condition, remedy=remedy, is_stored=tensor.is_constant)
        elif tensor.is_constant and node.op in _WEIGHTED and index in node.inputs[:2] and 0 < seen.peak < FP16_LOST:
            remedy = "Store it times a power of two, and undo that later."
            yield Hazard(
                node, Fp16Cause.UNDERFLOW, f"its constant is at most {seen.peak:.2g}", remedy=remedy, is_stored=True
            )


def _of_result(node: Node, ranges: Ranges, masks: Container[int], writers: dict[int, Node]) -> Iterator[Hazard]:
    result = ranges[node.outputs[0]]
    operands = [ranges[index] for index in node.present_inputs]
    if node.op in _MAGNIFYING and ranges[tiny := node.inputs[-1]].least < FP16_LOST:
        while tiny in writers and writers[tiny].op in RESHAPING:
            tiny = writers[tiny].inputs[0]
        condition = f"a value falls to {ranges[tiny].least:.2g}, and {node} then reads it"
        remedy = "Raise the epsilon to 0.0001, or scale the values up."
        yield Hazard(writers.get(tiny, node), Fp16Cause.UNDERFLOW, condition, remedy=remedy)
    elif result.peak > FP16_MAX and node.outputs[0] not in masks and not any(each.passes_fp16 for each in operands):
        yield Hazard(node, Fp16Cause.OVERFLOW, f"its result reaches {result.peak:.2g}", remedy=_remedy(node))
    elif (
        0 < result.peak < FP16_LOST and node.op in _WEIGHTED and not any(0 < each.peak < FP16_MIN for each in operands)
    ):
        yield Hazard(
            node, Fp16Cause.UNDERFLOW, f"its result is at most {result.peak:.2g}", remedy="Scale its operand up."
        )


def _remedy(node: Node) -> str:
    if node.op in _SQUARING or (node.op == "MUL" and len(set(node.inputs)) == 1):
        return "Divide each row by its largest value before it is squared."
    return "Take the MEAN, and scale what reads it." if node.op == "SUM" else "Scale the weights that feed it down."
