"""Faults of elementwise nodes.

The accelerator stores a tensor's first axis as the batch, whatever its rank, where broadcasting aligns last axes.
"""

from litesplit.engine.partition.delegates.drift.wrong_answers.fault import DelegatedGraph, fault
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Node

_BINARY = (
    "ADD ADD_N ATAN2 DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR "
    "MAXIMUM MINIMUM MUL NOT_EQUAL POW RIGHT_SHIFT SQUARED_DIFFERENCE SUB"
)


def _operands(graph: DelegatedGraph, node: Node, real: bool) -> tuple[int, int] | None:
    """The runtime operand and the constant one, if that holds real numbers or, without `real`, if it does not."""
    if len(node.inputs) != 2:
        return None
    runtime, constant = sorted(node.inputs, key=graph.is_constant)
    if not graph.is_runtime(runtime) or not graph.is_constant(constant):
        return None
    is_real = graph.dtype(constant) in (DType.FLOAT32, DType.FLOAT16) or graph.is_quantized(constant)
    return (runtime, constant) if is_real == real else None


def _has_equal_rows(graph: DelegatedGraph, constant: int) -> bool:
    values = graph.values(constant)
    return bool((values == values[0]).all())


def _is_shifted(shape: list[int], result: list[int]) -> bool:
    """Whether an operand's first axis is longer than 1, and is not the result's first."""
    return 0 < len(shape) < len(result) and shape[0] > 1


@fault(_BINARY, "Reshape both operands to rank 4, with leading axes of 1, and reshape the result back.")
def constant_of_higher_rank(graph: DelegatedGraph, node: Node) -> str | None:
    if pair := _operands(graph, node, real=not node.op.startswith("LOGICAL")):
        runtime, constant = map(graph.shape, pair)
        if _is_shifted(runtime, constant):
            return f"its constant {constant} has a higher rank than its runtime operand {runtime}"
    return None


@fault(
    _BINARY,
    "Reshape both operands to rank 4, with leading axes of 1, and reshape the result back. "
    "If the constant has rank 4 already, tile the runtime operand along the first axis.",
)
def constant_along_first_axis(graph: DelegatedGraph, node: Node) -> str | None:
    if not (pair := _operands(graph, node, real=True)):
        return None
    runtime, constant = map(graph.shape, pair)
    if len(constant) < max(len(runtime), 1) or constant[0] == 1 or _is_shifted(runtime, constant):
        return None
    # Where the first axes agree, the accelerator reads the wrong rows of the constant only under rank 4.
    if runtime[:1] == constant[:1] and (len(runtime) == 4 or _has_equal_rows(graph, pair[1])):
        return None
    return f"its constant {constant} spans the first axis of the result, beside a runtime operand {runtime}"


@fault(_BINARY, "Store the constant at the result's rank, with leading axes of 1.")
def integer_constant_of_lower_rank(graph: DelegatedGraph, node: Node) -> str | None:
    if pair := _operands(graph, node, real=False):
        runtime, constant = map(graph.shape, pair)
        if _is_shifted(constant, runtime):
            return f"its {graph.dtype(pair[1])} constant {constant} has a lower rank than its runtime operand {runtime}"
    return None


@fault(
    "SUB DIV FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL RIGHT_SHIFT",
    "Make the constant a runtime tensor, by adding it to the other operand times 0.",
)
def integer_constant_first(graph: DelegatedGraph, node: Node) -> str | None:
    pair = _operands(graph, node, real=False)
    if pair and pair[1] == node.inputs[0] and graph.tensors[pair[1]].size > 1:
        return f"its first operand is an {graph.dtype(pair[1])} constant of several values, so the operands are swapped"
    return None


@fault("SELECT_V2", "Reshape the mask to the result's rank, with leading axes of 1.")
def mask_of_lower_rank(graph: DelegatedGraph, node: Node) -> str | None:
    mask, result = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    if _is_shifted(mask, result) and result[0] > 1:
        return f"its mask {mask} has a lower rank than its result {result}"
    return None


@fault(f"SELECT SELECT_V2 PACK {_BINARY}", "Store the constant as float32, or fold a node that has only constants.")
def float16_constant_operand(graph: DelegatedGraph, node: Node) -> str | None:
    if not any(graph.is_constant(index) and graph.dtype(index) is DType.FLOAT16 for index in node.inputs):
        return None
    if graph.dtype(node.outputs[0]) is DType.FLOAT16:
        return None
    are_all_halves = all(graph.is_constant(index) and graph.dtype(index) is DType.FLOAT16 for index in node.inputs)
    if node.op in ("SELECT", "SELECT_V2", "PACK") or are_all_halves:
        return "in float32, WebGPU rejects the shader that reads its float16 constant, and LiteRT only logs that"
    return None


@fault("ADD SUB MUL DIV", "Clamp with MAXIMUM and MINIMUM nodes in place of the fused activation.")
def integer_activation(graph: DelegatedGraph, node: Node) -> str | None:
    if graph.dtype(node.outputs[0]) is DType.INT32 and node.options["fused_activation_function"] in (1, 2, 3):
        return "WebGPU rejects the shader of its fused activation on int32, and LiteRT only logs that"
    return None


@fault(_BINARY, "Reshape the operands to one rank.")
def quantized_operands_of_two_ranks(graph: DelegatedGraph, node: Node) -> str | None:
    shapes = [graph.shape(index) for index in node.inputs if graph.is_runtime(index)]
    if graph.is_quantized(node.outputs[0]) and len(set(map(len, shapes))) > 1:
        return (
            f"WebGPU rejects its shader for quantised operands {shapes[0]} and {shapes[1]}, and LiteRT only logs that"
        )
    return None


@fault("POW", "Write the power with MUL, and with DIV for a negative exponent.")
def power_of_negative_base(graph: DelegatedGraph, node: Node) -> str | None:
    base, exponent = node.inputs
    if not graph.is_constant(exponent) or graph.is_quantized(exponent) or graph.values(exponent).size != 1:
        return None
    power = float(graph.values(exponent).item())
    if power.is_integer() and power not in (2, 3) and base not in graph.non_negative:
        return f"a negative base to the power {power:g} is NaN"
    return None
