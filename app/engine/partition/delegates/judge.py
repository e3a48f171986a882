"""Judging nodes as the mobile GPU delegate does: by the operator's row, and by the gate on types and ranks."""

from litesplit.engine.dtypes import DType, Shape
from litesplit.engine.graph import ABSENT, Graph, Node, Tensor
from litesplit.engine.partition.constants import fp16_weight_nodes, rewire
from litesplit.engine.partition.delegates.conditions import View, Wiring
from litesplit.engine.partition.delegates.rule_table import MAX_RANK, Row, RuleTable
from litesplit.engine.partition.verdicts import Cause, Refusal, Settings, Verdict

_UNGATED = (DType.STRING, DType.RESOURCE, DType.VARIANT)
_KEPT_TYPES = (DType.FLOAT32, DType.INT32, DType.INT64, DType.INT8, DType.UINT8, DType.BOOL)
_FP16_WEIGHT = Refusal(
    Cause.FP16_WEIGHT, "DEQUANTIZE only widens a float16 constant, which delegated nodes read directly"
)
_VALIDATION = Refusal(Cause.TARGET, "the delegate skips a subgraph whose name begins with VALIDATION:")


def judge_graph(graph: Graph, settings: Settings, rules: RuleTable) -> list[Verdict]:
    if graph.name.startswith("VALIDATION:"):
        return [_VALIDATION] * len(graph.nodes)
    wiring, weight_nodes = Wiring(graph), fp16_weight_nodes(graph)
    constants: dict[int, int] = {}
    verdicts: list[Verdict] = []
    for position, node in enumerate(graph.nodes):
        if position in weight_nodes:
            constants[node.outputs[0]] = node.inputs[0]
            verdicts.append(_FP16_WEIGHT)
        else:
            verdicts.append(_verdict(rewire(node, constants), wiring, settings, rules))
    return verdicts


def bhwc(shape: Shape) -> Shape | None:
    """The four axes under which the delegate holds a tensor, or None where it refuses the rank."""
    if not 1 <= len(shape) <= MAX_RANK:
        return None
    return (shape[0], *[1] * (MAX_RANK - len(shape)), *shape[1:])


def gpu_type(dtype: DType) -> DType:
    return dtype if dtype in _KEPT_TYPES else DType.UNKNOWN


def _verdict(node: Node, wiring: Wiring, settings: Settings, rules: RuleTable) -> Verdict:
    """Any failure decides. They are tried from the most basic on, so that the one reported is the one to mend."""
    row = rules.row_for(node)
    if row is None:
        return Refusal(Cause.OPERATOR, f"{node.op} has no GPU kernel in this delegate", node.op)
    if refusal := _rank_gate(node, wiring.graph, rules.max_rank) or _type_gate(node, wiring.graph, row, rules):
        return refusal
    if node.version > row.max_version:
        reason = f"{node.op} is stored as version {node.version}, and the delegate takes up to {row.max_version}"
        return Refusal(Cause.VERSION, reason, node.op)
    view = View(node, wiring)
    if failure := row.condition(view):
        return Refusal(Cause.OPERANDS, f"{node.op} {failure}", node.op)
    if row.opencl and not settings.opencl:
        return Refusal(Cause.NO_OPENCL, f"{node.op} runs on the GPU only on a device with OpenCL")
    return None if settings.allow_quant_ops else _quant_gate(view, row, rules)


def _named(graph: Graph, index: int) -> str:
    tensor = graph.tensors[index]
    return f"tensor {index} ({tensor.dtype}{list(tensor.shape)})"


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.data is None and not tensor.is_variable and tensor.dtype not in _UNGATED


def _rank_gate(node: Node, graph: Graph, max_rank: int) -> Verdict:
    for index in node.inputs + node.outputs:
        if index != ABSENT and (rank := len(graph.tensors[index].shape)) > max_rank:
            reason = f"{node.op} uses {_named(graph, index)} of rank {rank}, and the delegate takes up to {max_rank}"
            return Refusal(Cause.RANK, reason)
    return None


def _type_gate(node: Node, graph: Graph, row: Row, rules: RuleTable) -> Verdict:
    for verb, indices, extra in ("reads", node.inputs, row.takes), ("writes", node.outputs, row.gives):
        for index in indices:
            if index == ABSENT or (tensor := graph.tensors[index]).dtype in rules.types:
                continue
            if _is_ordinary(tensor) and tensor.dtype not in rules.quantized_types and tensor.dtype not in extra:
                reason = f"{node.op} {verb} {_named(graph, index)}, and the delegate takes no {tensor.dtype} there"
                return Refusal(Cause.TYPE, reason, tensor.dtype)
    return None


def _quant_gate(view: View, row: Row, rules: RuleTable) -> Verdict:
    node, graph = view.node, view.wiring.graph
    for index in node.inputs + node.outputs:
        if index != ABSENT and (tensor := graph.tensors[index]).dtype in rules.quantized_types and _is_ordinary(tensor):
            return Refusal(Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops for {_named(graph, index)}")
    if not row.quant:
        return None
    source = view.input(0)
    kind = "a constant" if source.is_constant else "not a constant"
    return Refusal(Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops, because its {source.dtype} input is {kind}")
