"""The argument of a fusion rule, and the tests of a constant that rules share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from litesplit.engine.runtime.ops.context import Op, Operand, Value
from litesplit.engine.tflite.dtypes import Shape


@dataclass(frozen=True, slots=True)
class LoweredNode:
    """A node that has just been lowered."""

    op: Op
    # As they were before lowering converted them.
    operands: list[Operand | None]
    result: Value
    # How many times each tensor of the node's graph is read.
    reads: Counter[int]

    def __getitem__(self, position: int) -> Value:
        operand = self.operands[position]
        assert operand
        return operand.value

    def is_sole_reader(self, position: int) -> bool:
        """Whether nothing else reads the tensor that is this operand."""
        return self.reads[self.op.node.inputs[position]] == 1


# Adds a fact to the result, and may return a value that replaces it.
Rule = Callable[[LoweredNode], Value | None]


def is_scalar(value: Value) -> bool:
    return value.known and prod(value.shape) == 1 and bool(value.tensor.isfinite().all())


def is_per_channel(value: Value, shape: Shape) -> bool:
    """Whether a known value is a finite number, or one for each place on the last axis of `shape`."""
    along_last = bool(shape) and value.shape[-1:] == shape[-1:] and prod(value.shape) == shape[-1]
    return is_scalar(value) or (value.known and along_last and bool(value.tensor.isfinite().all()))
