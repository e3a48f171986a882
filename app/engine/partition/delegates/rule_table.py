"""The form in which a mobile delegate's rules are given to the judge."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from litesplit.engine.partition.delegates.conditions import Condition, all_of
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Node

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
