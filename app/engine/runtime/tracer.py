"""Turning nodes into a `Stage`, by running their lowerings once on tensors of the shapes at hand."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from app.engine.graph import ABSENT, Graph, Model, Node, Tensor
from app.engine.ops.carriers import CARRIERS, to_torch
from app.engine.ops.context import Kernel, Op, Operand, Refused, Value
from app.engine.ops.lowering import lower
from app.engine.passes.fusion.fuser import Fuser
from app.engine.precision import Precision
from app.engine.runtime.stage import Spec, Stage, Step
from app.engine.tflite.constants import decode
from app.errors import ExecutionFault

Scope = dict[int, Value]
# Past this many steps a loop is no longer unrolled.
_MOST_STEPS = 40_000


@dataclass(eq=False)
class Weights:
    """A model's constants and all that is derived from them alone, shared by every plan and shape."""

    device: torch.device
    # Off only to measure what fusion gains.
    fuses: bool = True
    remembered: dict[Hashable, list[Value]] = field(default_factory=dict)

    def remember(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        if key not in self.remembered:
            self.remembered[key] = [value if value.permanent else replace(value, permanent=True) for value in make()]
        return self.remembered[key]

    def constant(self, tensor: Tensor) -> Value:
        key = (id(tensor.data), tensor.dtype, tensor.shape, tensor.sparsity)
        return self.remember(key, lambda: [Value(to_torch(decode(tensor)))])[0]

    def placed(self, value: Value) -> torch.Tensor:
        if value.on_device is None:
            value.on_device = value.tensor.to(self.device)
        return value.on_device


class Tracer:
    def __init__(self, model: Model, precision: Precision, weights: Weights) -> None:
        self.model, self.precision, self.weights = model, precision, weights
        self.lower = Fuser().lower if weights.fuses else lower
        self.inputs: list[Spec] = []
        self.slots: list[torch.Tensor | None] = []
        self.steps: list[Step] = []
        self.faults: list[tuple[Value, str]] = []

    def input(self, example: torch.Tensor) -> Value:
        """All inputs come before the first step."""
        self.inputs.append(Spec.of(example))
        return Value(example, self._slot(None))

    def _slot(self, content: torch.Tensor | None) -> int:
        self.slots.append(content)
        return len(self.slots) - 1

    def _place(self, value: Value | None) -> tuple[int, torch.Tensor | None]:
        if value is not None and value.slot is not None:
            return value.slot, value.tensor
        tensor = self.weights.placed(value) if value else None
        return self._slot(tensor), tensor

    def apply(self, kernel: Kernel, args: Sequence[Value | None]) -> list[Value]:
        if all(value is None or value.known for value in args):
            return [Value(tensor) for tensor in _listed(kernel(*(value and value.tensor for value in args)))]
        reads, tensors = zip(*map(self._place, args), strict=True)
        results = _listed(kernel(*tensors))
        writes = tuple(self._slot(None) for _ in results)
        self.steps.append(Step(kernel, reads, writes, sum(result.nbytes for result in results)))
        return [Value(tensor, slot) for tensor, slot in zip(results, writes, strict=True)]

    def remember(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        return self.weights.remember((self.precision, key), make)

    def guard(self, flag: Value, message: str) -> None:
        sentence = f"The inputs do not fit {message}."
        if not flag.known:
            self.faults.append((flag, sentence))
        elif flag.tensor:
            raise ExecutionFault(sentence)

    def has_room(self) -> bool:
        return len(self.steps) < _MOST_STEPS

    def inline(self, subgraph: int, args: Sequence[Value]) -> list[Value]:
        graph = self.model.graphs[subgraph]
        scope = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            self.run(node, graph, scope)
        return [self.read(graph, scope, index) for index in graph.outputs]

    def read(self, graph: Graph, scope: Scope, index: int) -> Value:
        tensor = graph.tensors[index]
        if index in scope:
            return scope[index]
        # LiteRT lets a node name a tensor that has no data, if its kernel never looks.
        return (
            self.weights.constant(tensor)
            if tensor.is_constant
            else Value(torch.zeros(0, 0, dtype=CARRIERS[tensor.dtype]))
        )

    def run(self, node: Node, graph: Graph, scope: Scope) -> None:
        """Lower the node, and add its results to `scope`. If that fails, the trace is as it was."""
        values = [None if index == ABSENT else self.read(graph, scope, index) for index in node.inputs]
        operands = [
            Operand(graph.tensors[index], value) if value else None
            for index, value in zip(node.inputs, values, strict=True)
        ]
        op = Op(node, graph, operands, self)
        steps, faults = len(self.steps), len(self.faults)
        try:
            settled = all(value is None or value.permanent for value in values)
            results = self.remember((node, *values), lambda: lower(op)) if settled else self.lower(op)
        except BaseException:
            del self.steps[steps:], self.faults[faults:]
            raise
        for index, value in zip(node.outputs, results, strict=True):
            declared = CARRIERS[graph.tensors[index].dtype]
            if value.tensor.dtype is not declared and (declared, self.precision) != (torch.float32, Precision.FP16):
                raise Refused(
                    f"{node} gives {value.tensor.dtype}, where the file declares {graph.tensors[index].dtype}"
                )
            scope[index] = value
        scope.update((node.inputs[position], value) for position, value in op.updates.items())

    def finish(self, results: Sequence[Value]) -> Stage:
        if self.faults:
            flags = self.apply(lambda *flags: torch.stack(flags), [flag for flag, _ in self.faults])
            results = [*results, *flags]
        slots = [self._place(value)[0] for value in results]
        outputs = [Spec.of(value.tensor) for value in results]
        return Stage(self.inputs, self.slots, self.steps, slots, outputs, [message for _, message in self.faults])


def _listed(result: torch.Tensor | Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else result
