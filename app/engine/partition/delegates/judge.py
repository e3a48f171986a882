"""Judging nodes by a mobile delegate's rule table: the operator's row, and the limits on types and ranks."""

from collections.abc import Iterator, Sequence

from litesplit.engine.options import PartitionSettings
from litesplit.engine.partition.constants import fp16_weight_nodes
from litesplit.engine.partition.delegates.conditions import NodeView, TensorUses, as_image
from litesplit.engine.partition.delegates.rule_table import MAX_RANK, OperatorRule, RuleTable
from litesplit.engine.partition.verdicts import Cause, Refusal, Verdict
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.extract import rewire
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor

_UNCHECKED_TYPES = (DType.STRING, DType.RESOURCE, DType.VARIANT)
_KEPT_TYPES = (DType.FLOAT32, DType.INT32, DType.INT64, DType.INT8, DType.UINT8, DType.BOOL)
_FP16_WEIGHT = Refusal(
    Cause.FP16_WEIGHT, "DEQUANTIZE only widens a float16 constant, which delegated nodes read directly"
)
_VALIDATION = Refusal(Cause.TARGET, "the delegate skips a subgraph whose name begins with VALIDATION:")


def judge_graph(graph: Graph, settings: PartitionSettings, rules: RuleTable) -> list[Verdict]:
    """The verdict on each node, which is judged as it reads float16 constants in place of their widened copies."""
    if graph.is_for_validation:
        return [_VALIDATION] * len(graph.nodes)
    uses = TensorUses(graph)
    weight_nodes = fp16_weight_nodes(graph)
    constants: dict[int, int] = {}
    verdicts: list[Verdict] = []
    for position, node in enumerate(graph.nodes):
        if position in weight_nodes:
            constants[node.outputs[0]] = node.inputs[0]
            verdicts.append(_FP16_WEIGHT)
        else:
            verdicts.append(_verdict(NodeView(rewire(node, constants), uses), settings, rules))
    return verdicts


def bhwc(shape: Shape) -> Shape | None:
    """The four axes under which the delegate holds a tensor, or None where it refuses the rank."""
    return as_image(shape) if 1 <= len(shape) <= MAX_RANK else None


def gpu_type(dtype: DType) -> DType:
    """The type under which the delegate holds a tensor, or UNKNOWN."""
    return dtype if dtype in _KEPT_TYPES else DType.UNKNOWN


def _verdict(view: NodeView, settings: PartitionSettings, rules: RuleTable) -> Verdict:
    """The node's first refusal, or None. The most basic checks come first, as they are the ones to act on."""
    node = view.node
    label, row = rules.row_for(node)
    if row is None:
        return Refusal(Cause.OPERATOR, f"{label} has no GPU kernel in this {rules.noun}", node.op)
    if refusal := _check_ranks(node, view.uses.graph) or _check_types(view, row, rules):
        return refusal
    if node.version > row.max_version:
        reason = f"{label} is stored as version {node.version}, and the {rules.noun} takes up to {row.max_version}"
        return Refusal(Cause.VERSION, reason, node.op)
    if failure := row.condition(view):
        return Refusal(Cause.OPERANDS, f"{label} {failure}", node.op)
    if row.needs_opencl and not settings.opencl:
        return Refusal(Cause.NO_OPENCL, f"{node.op} runs on the GPU only on a device with OpenCL")
    return None if settings.allow_quant_ops else _check_quantization(view, row, rules)


def _label(index: int, tensor: Tensor) -> str:
    return f"tensor {index} ({tensor.dtype}{list(tensor.shape)})"


def _check_ranks(node: Node, graph: Graph) -> Verdict:
    for index in node.inputs + node.outputs:
        if index != ABSENT and (rank := len((tensor := graph.tensors[index]).shape)) > MAX_RANK:
            reason = f"{node.op} uses {_label(index, tensor)} of rank {rank}, and the delegate takes up to {MAX_RANK}"
            return Refusal(Cause.RANK, reason)
    return None


def _runtime_tensors(indices: Sequence[int], uses: TensorUses, rules: RuleTable) -> Iterator[tuple[int, Tensor]]:
    """The tensors among these whose types the delegate checks, with their indices."""
    for index in indices:
        if index != ABSENT and (rules.checks_prepared or index not in uses.prepared):
            tensor = uses.graph.tensors[index]
            if not (tensor.is_constant or tensor.is_variable or tensor.dtype in _UNCHECKED_TYPES):
                yield index, tensor


def _check_types(view: NodeView, row: OperatorRule, rules: RuleTable) -> Verdict:
    node = view.node
    for verb, indices, allowed in ("reads", node.inputs, row.types.inputs), ("writes", node.outputs, row.types.outputs):
        for index, tensor in _runtime_tensors(indices, view.uses, rules):
            if tensor.dtype not in allowed:
                reason = f"{node.op} {verb} {_label(index, tensor)}, and the {rules.noun} takes no {tensor.dtype} there"
                return Refusal(Cause.TYPE, reason, tensor.dtype)
    return None


def _check_quantization(view: NodeView, row: OperatorRule, rules: RuleTable) -> Verdict:
    node = view.node
    for index, tensor in _runtime_tensors(node.inputs + node.outputs, view.uses, rules):
        if tensor.dtype in rules.quantized_types:
            return Refusal(Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops for {_label(index, tensor)}")
    failure = row.without_quant_ops and row.without_quant_ops(view)
    return Refusal(Cause.QUANT_SETTING, f"{node.op} {failure}") if failure else None
