"""The result of tracing: torch steps over numbered slots, and the kernel options that can replace some."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from litesplit.engine.runtime.backends.torch.tracing.stage import Spec, Stage, Step
from litesplit.engine.runtime.backends.torch.tracing.weights import Weights
from litesplit.engine.runtime.kernels.epilogue import ChannelPadding, Function
from litesplit.engine.runtime.kernels.spec import KernelSpec
from litesplit.engine.runtime.ops.context import Value
from litesplit.engine.tflite.graph import Node


@dataclass(frozen=True, slots=True)
class RecordedOption:
    """A `KernelOption`, with slots in place of its values."""

    node: Node
    form: KernelSpec | Function | ChannelPadding
    reads: tuple[int, ...]
    table: int | None
    activation: Function | None


@dataclass(eq=False)
class Recording:
    """Traced steps, whose inputs are the first slots. With `faults`, the last result says which of them happened."""

    weights: Weights
    inputs: list[Spec] = field(default_factory=list)
    # By slot. None is an operand that is absent.
    specs: list[Spec | None] = field(default_factory=list)
    constants: dict[int, Value] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    # By the slot that each would fill.
    offers: dict[int, RecordedOption] = field(default_factory=dict)
    # For each slot that is a view of another, that one.
    views: dict[int, int] = field(default_factory=dict)
    results: Sequence[int] = ()
    faults: Sequence[Exception] = ()

    def add_slot(self, example: torch.Tensor | None) -> int:
        self.specs.append(None if example is None else Spec.of(example))
        return len(self.specs) - 1

    def add_constant(self, value: Value) -> int:
        slot = self.add_slot(value.tensor)
        self.constants[slot] = value
        return slot

    def spec(self, slot: int) -> Spec:
        spec = self.specs[slot]
        assert spec
        return spec

    @property
    def outputs(self) -> list[Spec]:
        return [self.spec(slot) for slot in self.results]

    def keep_on_device(self, slot: int) -> torch.Tensor | None:
        return self.weights.keep_on_device(self.constants[slot]) if slot in self.constants else None

    def copy_to_device(self, slot: int) -> torch.Tensor | None:
        return self.weights.copy_to_device(self.constants[slot]) if slot in self.constants else None

    def stage(self, replacements: Iterable[Step] = (), keeps_constants: bool = True) -> Stage:
        """The steps as a stage. Each replacement takes the place of the step that writes the same slots."""
        instead = {step.writes: step for step in replacements}
        steps = [instead.get(step.writes, step) for step in self.steps]
        constant = self.keep_on_device if keeps_constants else self.copy_to_device
        return Stage(inputs=dict(enumerate(self.inputs)), steps=steps, results=self.results, constant=constant)

    @cached_property
    def writers(self) -> Mapping[int, int]:
        """For each slot, the position of the step that writes it."""
        return {slot: position for position, step in enumerate(self.steps) for slot in step.writes}

    def part(self, inputs: Sequence[int], result: int) -> Stage:
        """The torch steps between those slots."""
        found = set()
        waiting = [result]
        while waiting:
            slot = waiting.pop()
            if slot not in inputs and (position := self.writers.get(slot)) is not None and position not in found:
                found.add(position)
                waiting += self.steps[position].reads
        steps = [_without_writes_to(self.steps[position], inputs) for position in sorted(found)]
        specs = {slot: self.spec(slot) for slot in inputs}
        return Stage(inputs=specs, steps=steps, results=[result], constant=self.copy_to_device)


def _without_writes_to(step: Step, slots: Sequence[int]) -> Step:
    """The step, with any of its results that would overwrite one of those slots sent to a slot that nothing reads."""
    return replace(step, writes=tuple(-1 - slot if slot in slots else slot for slot in step.writes))


def is_view(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    """Whether the tensor is a view of the other, by their bases: under a function transform it has no storage."""
    base = of if of._base is None else of._base
    return tensor.dtype is of.dtype and (tensor is of or tensor._base is base)
