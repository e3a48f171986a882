"""The types that a lowering works with: its node, operands and values.

A lowering states its requirements, computes all that is known before the data comes, and hands the rest to `Op.apply`
as plain torch functions. It runs once for the verdict, up to the first thing that only a request can tell, and then
once for each request shape.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from litesplit.engine.options import Precision
from litesplit.engine.runtime.kernels.epilogue import ChannelPadding, Function
from litesplit.engine.runtime.kernels.spec import KernelSpec
from litesplit.engine.runtime.ops.torch_dtypes import FLOAT, TORCH_DTYPES, to_torch
from litesplit.engine.tflite.dtypes import Array, DType, Shape
from litesplit.engine.tflite.graph import Graph, Node, Tensor
from litesplit.errors import ExecutionFault

Kernel = Callable[..., Any]
T = TypeVar("T")


class Refused(Exception):
    """The node is valid, but is not lowered."""


class MetNan(Refused):
    """A NaN has reached a node that is left to LiteRT's reference kernel for such a sample."""


class NeedsRequest(Exception):
    """A lowering has got as far as it can without a request, and has refused nothing."""


class NeedsValue(Exception):
    """A shape depends on a value that only the device has."""

    def __init__(self, value: "Value") -> None:
        self.value = value


class NeedsHost(Exception):
    """The node must read values on the host as it runs. `kernel` takes a subgraph caller, then the node's inputs."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in a trace: a constant known on the host, or an example of what the device will hold in `slot`."""

    tensor: torch.Tensor
    slot: int | None = None
    # Known on the host, and the same for every request shape.
    is_static: bool = False
    # The value stays float32 under `fp16`, because half precision could not hold it.
    needs_float32: bool = False
    on_device: torch.Tensor | None = None
    # What fusion rules and lowerings have recorded about the value, by the type of each fact.
    facts: dict[type, Any] = field(default_factory=dict)

    @property
    def known(self) -> bool:
        return self.slot is None

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    def fact(self, kind: type[T]) -> T | None:
        return self.facts.get(kind)

    def add_fact(self, fact: object) -> "Value":
        """Attach a fact, and return the value."""
        self.facts[type(fact)] = fact
        return self

    def without_facts(self) -> "Value":
        """The value as a fact stores it, so that facts do not chain and keep every example tensor of a trace alive."""
        return self if self.known else replace(self, facts={})


@dataclass(eq=False, slots=True)
class Operand:
    """An input of the node: what the file declares, and its value once there is a request."""

    spec: Tensor
    bound: Value | None = None

    @property
    def value(self) -> Value:
        if self.bound is None:
            raise NeedsRequest
        return self.bound

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def known(self) -> bool:
        return self.value.known

    def array(self) -> Array:
        """The operand's value on the host. Asking for one that is computed from the inputs costs a round trip."""
        if not self.known:
            raise NeedsValue(self.value)
        return self.value.tensor.numpy()

    def ints(self) -> list[int]:
        require(self.dtype.numpy.kind in "iu", f"{self.spec.name!r} is {self.dtype}, where integers are needed")
        values: list[int] = self.array().reshape(-1).tolist()
        return values

    def item(self) -> Any:
        return self.array().reshape(-1)[0].item()


Arg = Operand | Value | None


@dataclass(frozen=True, slots=True)
class KernelOption:
    """How our own kernels can compute a value, in place of the torch steps that define it."""

    # A kernel, an elementwise function that can join one, or a padding that one can apply as it reads.
    form: KernelSpec | Function | ChannelPadding
    args: Sequence[Operand | Value]
    table: Value | None = None
    # A float kernel's activation.
    activation: Function | None = None


class Recorder(Protocol):
    """The tracer, as a lowering sees it."""

    precision: Precision
    has_kernels: bool

    def offer(self, op: "Op", result: Value, offer: KernelOption) -> None: ...

    def apply(self, kernel: Kernel, args: Sequence[Value | None]) -> list[Value]: ...

    def cached(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]: ...

    def guard(self, flag: Value, error: Exception) -> None: ...

    def inline(self, subgraph: int, args: Sequence[Value]) -> list[Value]: ...

    def can_unroll(self) -> bool: ...


def require(holds: object, reason: str) -> None:
    """Refuse the node with this reason unless `holds`."""
    if not holds:
        raise Refused(reason)


class Op:
    """One node while it is lowered: its operands and options, and the methods that add steps to the trace."""

    def __init__(self, node: Node, graph: Graph, operands: Sequence[Operand | None], recorder: Recorder) -> None:
        self.node = node
        self.graph = graph
        self.options = node.options
        self.operands = list(operands)
        self.outputs = [graph.tensors[index] for index in node.outputs]
        self.recorder = recorder
        self.precision = recorder.precision
        # New values of the variables among the inputs, by position.
        self.updates: dict[int, Value] = {}

    def __getitem__(self, position: int) -> Operand:
        operand = self.optional(position)
        if operand is None:
            raise Refused(f"input {position} is missing")
        return operand

    def optional(self, position: int) -> Operand | None:
        return self.operands[position] if position < len(self.operands) else None

    @property
    def inputs(self) -> list[Operand]:
        return [self[position] for position in range(len(self.operands))]

    @property
    def output(self) -> Tensor:
        require(self.outputs, "the output is missing")
        return self.outputs[0]

    @property
    def torch_dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.output.dtype]

    @property
    def activation(self) -> int:
        """The code of the fused activation, or 0 for none."""
        return int(self.options.get("fused_activation_function", 0))

    def apply(self, kernel: Kernel, *args: Arg) -> Value:
        """Add a step, or fold it now if all its arguments are known. A kernel never reads a value on the host."""
        return self.apply_many(kernel, *args)[0]

    def apply_many(self, kernel: Kernel, *args: Arg) -> list[Value]:
        return self.recorder.apply(kernel, _values(args))

    def prepare(self, kernel: Kernel, *args: Arg, key: Hashable = None) -> Value:
        """Like `apply`, but for weights: all request shapes share the result, so `kernel` must not depend on them.

        `key` tells apart what one node prepares with the same code from the same values.
        """
        values = _values(args)
        if not all(value is None or value.is_static for value in values):
            return self.apply(kernel, *values)
        key = (self.node, getattr(kernel, "__code__", kernel), key, *values)
        return self.recorder.cached(key, lambda: self.apply_many(kernel, *values))[0]

    def offer(self, result: Value, describe: Callable[[], KernelOption | None]) -> Value:
        """Record how our own kernels can compute `result`, if they are in use, and return it."""
        if self.recorder.has_kernels and not result.known and result.tensor.numel():
            is_empty = any(0 in operand.shape for operand in self.operands if operand)
            if not is_empty and (offer := describe()):
                self.recorder.offer(self, result, offer)
        return result

    def constant(self, values: Any, dtype: DType | None = None) -> Value:
        return Value(to_torch(np.array(values, dtype and dtype.numpy)))

    def guard(self, is_bad: Kernel, *args: Arg, message: str, offer: KernelOption | None = None) -> None:
        """Fail the request if any element of `is_bad(*args)` is true. Later steps must be safe all the same."""
        flag = self.offer(self.apply(lambda *tensors: is_bad(*tensors).any(), *args), lambda: offer)
        self.recorder.guard(flag, ExecutionFault(f"The inputs do not fit {self.node}: {message}."))

    def leave_nan_to_litert(self, x: Operand) -> None:
        """Under `exact`, hand a sample with a NaN in `x` to LiteRT, whose answer follows from its order of steps."""
        if self.precision is Precision.EXACT and x.dtype in FLOAT:
            self.recorder.guard(self.apply(lambda x: x.isnan().any(), x), MetNan(f"a NaN reached {self.node}"))

    def check(self, holds: object, message: str) -> None:
        """Fail the request unless `holds`, a condition that is known while tracing."""
        if not holds:
            raise ExecutionFault(f"The inputs do not fit {self.node}: {message}.")

    def on_host(self, kernel: Kernel) -> list[Value]:
        """Run `kernel` outside the trace, or fold it now. This is for nodes whose output sizes depend on values."""
        if all(operand.known for operand in self.inputs):
            return self.apply_many(kernel, *self.inputs)
        raise NeedsHost(lambda _, *tensors: kernel(*tensors))


def value_of(arg: Operand | Value) -> Value:
    return arg.value if isinstance(arg, Operand) else arg


def _values(args: Sequence[Arg]) -> list[Value | None]:
    return [None if arg is None else value_of(arg) for arg in args]
