"""Judging nodes as ML Drift does."""

from collections.abc import Iterator

from litesplit.engine.options import PartitionSettings
from litesplit.engine.partition.delegates.conditions import NodeView, TensorUses
from litesplit.engine.partition.delegates.drift.composites import composite_name
from litesplit.engine.partition.delegates.drift.table import BUILTIN, COMPOSITE, CUSTOM, DriftRule
from litesplit.engine.partition.delegates.judge import check_ranks, judge_nodes, tensor_label
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.partition.verdicts import Cause, Refusal, Verdict
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node

_NEVER_CHECKED = (DType.STRING, DType.RESOURCE, DType.VARIANT)
_QUANTIZED = (DType.INT8, DType.UINT8, DType.INT4, DType.INT2)


def judge_graph(graph: Graph, settings: PartitionSettings) -> list[Verdict]:
    """The verdict on each node of the graph."""
    return judge_nodes(graph, lambda node, uses: _verdict(node, uses, settings))


def _verdict(node: Node, uses: TensorUses, settings: PartitionSettings) -> Verdict:
    """The node's first refusal, or None. The most basic checks come first, as they are the ones to mend."""
    name, rows = node.op, CUSTOM if node.is_custom else BUILTIN
    if node.op == "STABLEHLO_COMPOSITE" and not node.is_custom:
        name, rows = composite_name(node), COMPOSITE
    label = node.op if name == node.op else f"{node.op} {name!r}"
    if (row := rows.get(name)) is None:
        return Refusal(Cause.OPERATOR, f"{label} has no GPU kernel in this accelerator", node.op)
    if refusal := check_ranks(node, uses.graph, MAX_RANK) or _check_types(node, uses, row):
        return refusal
    if node.version > row.max_version:
        reason = f"{label} is stored as version {node.version}, and the accelerator takes up to {row.max_version}"
        return Refusal(Cause.VERSION, reason, node.op)
    if failure := row.condition(NodeView(node, uses)):
        return Refusal(Cause.OPERANDS, f"{label} {failure}", node.op)
    return None if settings.allow_quant_ops else _check_quantization(node, uses)


def _held_at_run_time(indices: tuple[int, ...], uses: TensorUses) -> Iterator[int]:
    """The tensors among these that lie in LiteRT's arena. The accelerator checks the types of no others."""
    for index in indices:
        if index != ABSENT and index not in uses.prepared:
            tensor = uses.graph.tensors[index]
            if not (tensor.is_constant or tensor.is_variable or tensor.dtype in _NEVER_CHECKED):
                yield index


def _check_types(node: Node, uses: TensorUses, row: DriftRule) -> Verdict:
    for verb, indices, allowed in ("reads", node.inputs, row.types.inputs), ("writes", node.outputs, row.types.outputs):
        for index in _held_at_run_time(indices, uses):
            if (dtype := uses.graph.tensors[index].dtype) not in allowed:
                reason = (
                    f"{node.op} {verb} {tensor_label(uses.graph, index)}, and the accelerator takes no {dtype} there"
                )
                return Refusal(Cause.TYPE, reason, dtype)
    return None


def _check_quantization(node: Node, uses: TensorUses) -> Verdict:
    """What `allow_quant_ops=false` would leave out. `CompiledModel` itself always allows them."""
    for index in _held_at_run_time(node.inputs + node.outputs, uses):
        if uses.graph.tensors[index].dtype in _QUANTIZED:
            return Refusal(
                Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops for {tensor_label(uses.graph, index)}"
            )
    if node.op in ("QUANTIZE", "DEQUANTIZE"):
        return Refusal(Cause.QUANT_SETTING, f"{node.op} needs allow_quant_ops")
    return None
