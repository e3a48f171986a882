"""A mobile delegate's rule table, and judging nodes by it: the operator's row, and the limits on types and ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from litesplit.engine.options import PartitionSettings
from litesplit.engine.partition.constants import fp16_weight_nodes
from litesplit.engine.partition.delegates.conditions import Condition, NodeView, TensorUses, all_of, as_image
from litesplit.engine.partition.verdicts import Cause, Refusal, Verdict
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.extract import rewire
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor

# A `max_version` that admits every version.
ANY = 1 << 31
MAX_RANK = 4


@dataclass(frozen=True, slots=True)
class Types:
    """The types that an operator's runtime tensors may have."""

    inputs: frozenset[DType]
    outputs: frozenset[DType]

    def __or__(self, other: "Types") -> "Types":
        return Types(self.inputs | other.inputs, self.outputs | other.outputs)


def types(inputs: str, outputs: str | None = None) -> Types:
    """The types with these names. The outputs have those of the inputs, unless their own are given."""
    sides = (inputs, inputs if outputs is None else outputs)
    return Types(*(frozenset(map(DType, names.split())) for names in sides))


REAL = types("float32 float16 int8 uint8")


@dataclass(frozen=True, slots=True)
class OperatorRule:
    max_version: int
    condition: Condition
    types: Types = REAL
    needs_opencl: bool = False
    # What must hold too where `allow_quant_ops` is off.
    without_quant_ops: Condition | None = None


def row(max_version: int, *conditions: Condition, **fields: Any) -> OperatorRule:
    return OperatorRule(max_version, all_of(*conditions), **fields)


@dataclass(frozen=True, slots=True, eq=False)
class RuleTable:
    """What one delegate accepts: a row for each operator, and what holds for all of them."""

    builtin: Mapping[str, OperatorRule]
    custom: Mapping[str, OperatorRule] = field(default_factory=dict)
    # By the composite's name.
    composite: Mapping[str, OperatorRule] = field(default_factory=dict)
    # What reasons call it.
    noun: str = "delegate"
    # Accepted only with `allow_quant_ops`.
    quantized_types: frozenset[DType] = frozenset({DType.INT8, DType.UINT8})
    # Whether it checks the types of tensors that LiteRT computes while it prepares the model.
    checks_prepared: bool = True

    def __post_init__(self) -> None:
        for name in "builtin", "custom", "composite":
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    def row_for(self, node: Node) -> tuple[str, OperatorRule | None]:
        """What reasons call the node's operator, and its row if it has one."""
        if self.composite and node.op == "STABLEHLO_COMPOSITE" and not node.is_custom:
            name = node.options["name"] or ""
            name = name.decode(errors="replace") if isinstance(name, bytes) else name
            return f"{node.op} {name!r}", self.composite.get(name)
        return node.op, (self.custom if node.is_custom else self.builtin).get(node.op)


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
