"""What a target says of a node, and under which settings."""

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    OPERATOR = "operator"
    VERSION = "version"
    RANK = "rank"
    TYPE = "type"
    OPERANDS = "operands"
    QUANT_SETTING = "allow_quant_ops"
    NO_OPENCL = "opencl"
    FP16_WEIGHT = "fp16_weight"
    TARGET = "target"


@dataclass(frozen=True, slots=True)
class Refusal:
    cause: Cause
    # One sentence that quotes the offending value.
    reason: str
    # What the nodes that one change would mend have in common: an operator, a type, a condition.
    subject: str = ""


# None where the target supports the node.
Verdict = Refusal | None


@dataclass(frozen=True, slots=True)
class Settings:
    # 0 means no limit.
    max_delegated_partitions: int
    allow_quant_ops: bool
    opencl: bool = True
