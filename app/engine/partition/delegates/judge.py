"""Judging nodes by a mobile delegate's rule table: the operator's row, and the limits on types and ranks."""

from collections.abc import Callable

from litesplit.engine.options import PartitionSettings
from litesplit.engine.partition.constants import fp16_weight_nodes, rewire
from litesplit.engine.partition.delegates.conditions import NodeView, TensorUses
from litesplit.engine.partition.delegates.rule_table import MAX_RANK, OperatorRule, RuleTable
from litesplit.engine.partition.verdicts import Cause, Refusal, Verdict
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor

_UNCHECKED_TYPES = (DType.STRING, DType.RESOURCE, DType.VARIANT)
_KEPT_TYPES = (DType.FLOAT32, DType.INT32, DType.INT64, DType.INT8, DType.UINT8, DType.BOOL)
_FP16_WEIGHT = Refusal(
    Cause.FP16_WEIGHT, "DEQUANTIZE only widens a float16 constant, which delegated nodes read directly"
)
_VALIDATION = Refusal(Cause.TARGET, "the delegate skips a subgraph whose name begins with VALIDATION:")


def judge_graph(graph: Graph, settings: PartitionSettings, rules: RuleTable) -> list[Verdict]:
    """The verdict on each node of the graph, under these rules."""
    return judge_nodes(graph, lambda node, uses: _verdict(node, uses, settings, rules))


def judge_nodes(graph: Graph, judge: Callable[[Node, TensorUses], Verdict]) -> list[Verdict]:
    """The verdicts of `judge`, which sees each node as it reads float16 constants in place of their widened copies."""
    if graph.name.startswith("VALIDATION:"):
        return [_VALIDATION] * len(graph.nodes)
    uses, weight_nodes = TensorUses(graph), fp16_weight_nodes(graph)
    constants: dict[int, int] = {}
    verdicts: list[Verdict] = []
    for position, node in enumerate(graph.nodes):
        if position in weight_nodes:
            constants[node.outputs[0]] = node.inputs[0]
            verdicts.append(_FP16_WEIGHT)
        else:
            verdicts.append(judge(rewire(node, constants), uses))
    return verdicts


def bhwc(shape: Shape) -> Shape | None:
    """The four axes under which the delegate holds a tensor, or None where it refuses the rank."""
    if not 1 <= len(shape) <= MAX_RANK:
        return None
    return (shape[0], *[1] * (MAX_RANK - len(shape)), *shape[1:])


def gpu_type(dtype: DType) -> DType:
    """The type under which the delegate holds a tensor, or UNKNOWN."""
    return dtype if dtype in _KEPT_TYPES else DType.UNKNOWN


def _verdict(node: Node, uses: TensorUses, settings: PartitionSettings, rules: RuleTable) -> Verdict:
    """The node's first refusal, or None. The most basic checks come first, as they are the ones to mend."""
    row = rules.row_for(node)
    if row is None:
        return Refusal(Cause.OPERATOR, f"{node.op} has no GPU kernel in this delegate", node.op)
    if refusal := check_ranks(node, uses.graph, rules.max_rank) or _check_types(node, uses.graph, row, rules):
        return refusal
    if node.version > row.max_version:
        reason = f"{node.op} is stored as version {node.version}, and the delegate takes up to {row.max_version}"
        return Refusal(Cause.VERSION, reason, node.op)
    view = NodeView(node, uses)
    if failure := row.condition(view):
        return Refusal(Cause.OPERANDS, f"{node.op} {failure}", node.op)
    if row.needs_opencl and not settings.opencl:
        return Refusal(Cause.NO_OPENCL, f"{node.op} runs on the GPU only on a device with OpenCL")
    return None if settings.allow_quant_ops else _check_quantization(view, row, rules)


def tensor_label(graph: Graph, index: int) -> str:
    tensor = graph.tensors[index]
    return f"tensor {index} ({tensor.dtype}{list(tensor.shape)})"


def _has_checked_type(tensor: Tensor) -> bool:
    return tensor.data is None and not tensor.is_variable and tensor.dtype not in _UNCHECKED_TYPES


def check_ranks(node: Node, graph: Graph, max_rank: int) -> Verdict:
    for index in node.inputs + node.outputs:
        if index != ABSENT and (rank := len(graph.tensors[index].shape)) > max_rank:
            reason = (
                f"{node.op} uses {tensor_label(graph, index)} of rank {rank}, and the delegate takes up to {max_rank}"
            )
            return Refusal(Cause.RANK, reason)
    return None


def _check_types(node: Node, graph: Graph, row: OperatorRule, rules: RuleTable) -> Verdict:
    for verb, indices, extra in (
        ("reads", node.inputs, row.extra_input_types),
        ("writes", node.outputs, row.extra_output_types),
    ):
        for index in indices:
            if index == ABSENT or (tensor := graph.tensors[index]).dtype in rules.types:
                continue
            if _has_checked_type(tensor) and tensor.dtype not in rules.quantized_types and tensor.dtype not in extra:
                reason = (
                    f"{node.op} {verb} {tensor_label(graph, index)}, and the delegate takes no {tensor.dtype} there"
                )
                return Refusal(Cause.TYPE, reason, tensor.dtype)
    return None


def _check_quantization(view: NodeView, row: OperatorRule, rules: RuleTable) -> Verdict:
    node, graph = view.node, view.uses.graph
    for index in node.inputs + node.outputs:
        if (
            index != ABSENT
            and (tensor := graph.tensors[index]).dtype in rules.quantized_types
            and _has_checked_type(tensor)
        ):
            return Refusal(Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops for {tensor_label(graph, index)}")
    if not row.needs_quant_ops:
        return None
    source = view.input(0)
    kind = "a constant" if source.is_constant else "not a constant"
    return Refusal(Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops, because its {source.dtype} input is {kind}")
