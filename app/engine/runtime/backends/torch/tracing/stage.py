"""A straight run of kernels for fixed shapes: a pure function that never waits for the host."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from litesplit.engine.runtime.ops.context import Kernel
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import Node


@dataclass(frozen=True, slots=True)
class Step:
    kernel: Kernel
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    # The bytes of its results, and its peak memory including them.
    nbytes: int
    peak_bytes: int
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
    """The steps that lead from the `inputs` slots to the `results` slots. Any other slot that they read is constant."""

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
        self._constant_places: Mapping[int, int] = {
            slot: place for slot, place in places.items() if place >= len(inputs) and slot not in written
        }
        self._slots: list[torch.Tensor | None] = [None] * len(places)
        self._is_loaded = False

    def load(self) -> "Stage":
        """Put the constants on the device. This is lazy, since some stages never run."""
        if not self._is_loaded:
            for slot, place in self._constant_places.items():
                self._slots[place] = self._constant(slot)
            self._is_loaded = True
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
            results: tuple[torch.Tensor, ...] = torch.vmap(self)(*inputs)
            return results
        return tuple(result.expand(rows, *result.shape) for result in self(*(tensor[0] for tensor in inputs)))


def bucket_for(rows: int) -> int:
    """The power of two that a batch of so many rows is prepared for."""
    return 1 << (rows - 1).bit_length()
