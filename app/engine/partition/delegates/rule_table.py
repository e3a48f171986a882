"""The form in which a mobile delegate's rules are given to the judge."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from litesplit.engine.partition.delegates.conditions import FLOATS, Condition, all_of
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Node

# A `max_version` that admits every version.
ANY = 1 << 31
MAX_RANK = 4


@dataclass(frozen=True, slots=True)
class OperatorRule:
    """The rules for one operator."""

    max_version: int
    condition: Condition
    # Types that this operator's inputs and outputs may have, beyond those of the table.
    extra_input_types: frozenset[DType] = frozenset()
    extra_output_types: frozenset[DType] = frozenset()
    needs_quant_ops: bool = False
    needs_opencl: bool = False


def row(max_version: int, *conditions: Condition, **fields: Any) -> OperatorRule:
    return OperatorRule(max_version, all_of(*conditions), **fields)


@dataclass(frozen=True, slots=True, eq=False)
class RuleTable:
    """What one delegate accepts: a row for each operator, and the ranks and types that hold for all of them."""

    builtin: Mapping[str, OperatorRule]
    custom: Mapping[str, OperatorRule] = field(default_factory=dict)
    max_rank: int = MAX_RANK
    types: frozenset[DType] = frozenset(FLOATS)
    # Accepted only with `allow_quant_ops`.
    quantized_types: frozenset[DType] = frozenset({DType.INT8, DType.UINT8})

    def __post_init__(self) -> None:
        for name in "builtin", "custom":
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    def row_for(self, node: Node) -> OperatorRule | None:
        return (self.custom if node.is_custom else self.builtin).get(node.op)
