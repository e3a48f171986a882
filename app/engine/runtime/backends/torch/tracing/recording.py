"""The result of tracing: torch steps over numbered slots, the weights that they read, and the stage that runs them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch import vmap

from litesplit.engine.runtime.kernels.epilogue import ChannelPadding, Function
from litesplit.engine.runtime.kernels.spec import KernelSpec
from litesplit.engine.runtime.ops.context import Kernel, Value
from litesplit.engine.runtime.ops.torch_dtypes import to_torch
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import Node, Tensor


@dataclass(eq=False)
class Weights:
    """A model's constants and all that is derived from them alone, shared by every plan and shape."""

    device: torch.device
    # Off only to measure what fusion gains.
    fuses: bool = True
    cache: dict[Hashable, list[Value]] = field(default_factory=dict)

    def cached(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        if key not in self.cache:
            self.cache[key] = [value if value.is_static else replace(value, is_static=True) for value in make()]
        return self.cache[key]

    def constant(self, tensor: Tensor) -> Value:
        key = (id(tensor.data), tensor.dtype, tensor.shape, tensor.sparsity)
        return self.cached(key, lambda: [Value(to_torch(decode(tensor)))])[0]

    def keep_on_device(self, value: Value) -> torch.Tensor:
        """The value on the device, where it then stays."""
        value.on_device = self.copy_to_device(value)
        return value.on_device

    def copy_to_device(self, value: Value) -> torch.Tensor:
        """The value on the device, without caching the copy. A kernel may need these weights only in packed form."""
        return value.tensor.to(self.device) if value.on_device is None else value.on_device


@dataclass(frozen=True, slots=True)
class Step:
    kernel: Kernel
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    # The bytes of its results, and its peak memory including them.
    nbytes: int = 0
    peak_bytes: int = 0
    # Where it is one of our own kernels, the nodes that it computes.
    fused: tuple[Node, ...] = ()


@dataclass(frozen=True, slots=True)
class Spec:
    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Stage:
    """The steps from the `inputs` slots to the `results` slots, as a pure function that never waits for the host.

    Any other slot that they read is constant.
    """

    def __init__(
        self,
        inputs: Mapping[int, Spec],
        steps: Sequence[Step],
        results: Sequence[int],
        constant: Callable[[int], torch.Tensor | None],
    ) -> None:
        places = {slot: place for place, slot in enumerate(inputs)}
        self.inputs = list(inputs.values())
        self._constant = constant
        needed = set(results)
        kept = []
        for step in reversed(steps):
            if not needed.isdisjoint(step.writes):
                last_uses = [slot for slot in {*step.reads, *step.writes} if slot not in needed]
                needed.update(step.reads)
                kept.append((step, last_uses))

        def placed(slots: Iterable[int]) -> tuple[int, ...]:
            return tuple(places.setdefault(slot, len(places)) for slot in slots)

        self._schedule: list[tuple[Kernel, tuple[int, ...], tuple[int, ...], tuple[int, ...]]] = []
        self.peak_bytes = 0
        sizes = {}
        held = 0
        for step, last_uses in reversed(kept):
            self._schedule.append((step.kernel, placed(step.reads), placed(step.writes), placed(last_uses)))
            self.peak_bytes = max(self.peak_bytes, held + step.peak_bytes)
            sizes[step.writes[0]] = step.nbytes
            held += step.nbytes - sum(sizes.pop(slot, 0) for slot in last_uses)
        self._results = placed(results)
        self.fused = frozenset(node for step, _ in kept for node in step.fused)
        written = {slot for step, _ in kept for slot in step.writes}
        self._unloaded = {slot: place for slot, place in places.items() if slot not in inputs and slot not in written}
        self._slots: list[torch.Tensor | None] = [None] * len(places)

    def load(self) -> "Stage":
        """Put the constants on the device. This is lazy, since some stages never run."""
        for slot, place in self._unloaded.items():
            self._slots[place] = self._constant(slot)
        self._unloaded = {}
        return self

    def __len__(self) -> int:
        return len(self._schedule)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        slots: list[Any] = self.load()._slots.copy()
        slots[: len(inputs)] = inputs
        for kernel, reads, writes, last_uses in self._schedule:
            result = kernel(*[slots[slot] for slot in reads])
            if isinstance(result, torch.Tensor):
                slots[writes[0]] = result
            else:
                for slot, tensor in zip(writes, result, strict=True):
                    slots[slot] = tensor
            del result
            for slot in last_uses:
                slots[slot] = None
        # A caller that wrote to a constant would change every later run.
        return tuple(slots[slot] if self._slots[slot] is None else slots[slot].clone() for slot in self._results)

    def mapped(self, rows: int, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run on inputs that have a leading axis of `rows`. A single row skips `vmap`, which would only add copies."""
        if rows > 1 and inputs and self._results:
            # What `torch.vmap` does, less its handling of nested arguments, which is most of a small stage's time.
            vmap.lazy_load_decompositions()  # type: ignore[attr-defined]
            with vmap.vmap_increment_nesting(rows, "error") as level:
                results = self(*[_add_batch_dim(tensor, 0, level) for tensor in inputs])
                return tuple([_remove_batch_dim(result, level, rows, 0) for result in results])
        return tuple(result.expand(rows, *result.shape) for result in self(*(tensor[0] for tensor in inputs)))


def bucket_for(rows: int) -> int:
    """The power of two that a batch of so many rows is prepared for."""
    return 1 << (rows - 1).bit_length()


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
