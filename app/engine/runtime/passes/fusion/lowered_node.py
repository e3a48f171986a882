"""The argument of a fusion rule, and the facts that rules attach to values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

from litesplit.engine.runtime.ops.context import Op, Operand, Value
from litesplit.engine.tflite.dtypes import Shape

T = TypeVar("T")
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


@dataclass(frozen=True, slots=True)
class LoweredNode:
    """A node that has just been lowered."""

    op: Op
    # As they were before lowering converted them.
    operands: list[Operand | None]
    result: Value
    # Whether nothing else reads a tensor of the node's graph.
    is_sole_reader: Callable[[int], bool]

    def __getitem__(self, position: int) -> Value:
        operand = self.operands[position]
        assert operand
        return operand.value

    @property
    def activation(self) -> int:
        code: int = self.op.options.get("fused_activation_function", 0)
        return code


# Adds a fact to the result, and may return a value that replaces it.
Rule = Callable[[LoweredNode], Value | None]


def get_fact(value: Value, kind: type[T]) -> T | None:
    """The fact of this kind that is attached to the value, if any."""
    found: T | None = value.facts.get(kind)
    return found


def add_fact(value: Value, found: object) -> Value:
    """Attach a fact to the value, and return the value."""
    value.facts[type(found)] = found
    return value


def without_facts(value: Value) -> Value:
    """The value without its facts.

    A fact stores this, so that facts do not chain and keep every example tensor of a trace alive.
    """
    return value if value.known else replace(value, facts={})


def is_scalar(value: Value) -> bool:
    return value.known and prod(value.shape) == 1 and bool(value.tensor.isfinite().all())


def is_per_channel(value: Value, shape: Shape) -> bool:
    """Whether a known value is a finite number, or one for each place on the last axis of `shape`."""
    along_last = bool(shape) and value.shape[-1:] == shape[-1:] and prod(value.shape) == shape[-1]
    return is_scalar(value) or (value.known and along_last and bool(value.tensor.isfinite().all()))
