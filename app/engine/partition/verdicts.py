"""A target's verdict on a node, and its known faults."""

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
    # Only in advice: the node computes from constants alone.
    CONSTANT = "constant"


@dataclass(frozen=True, slots=True)
class Refusal:
    cause: Cause
    # One sentence that quotes the offending value.
    reason: str
    # The operator, type or condition at fault. Advice groups refusals by it, as one change ends them all.
    subject: str = ""


# None where the target supports the node.
Verdict = Refusal | None


@dataclass(frozen=True, slots=True)
class WrongAnswer:
    """A claimed node, by its position, that a delegate is known to compute wrongly."""

    node: int
    # The fault's stable name.
    slug: str
    condition: str
    remedy: str


@dataclass(frozen=True, slots=True)
class WrongOutput:
    """An output of a graph that the runtime is known to leave unwritten."""

    tensor: int
    condition: str
