"""A straight run of kernels for fixed shapes: a pure function that never waits for the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from app.engine.dtypes import Shape
from app.engine.ops.context import Kernel


@dataclass(frozen=True, slots=True)
class Step:
    kernel: Kernel
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, slots=True)
class Spec:
    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)


class Stage:
    """Takes its inputs in the first slots. Where it has `faults`, its last result says which of them happened."""

    def __init__(
        self,
        inputs: Sequence[Spec],
        slots: Sequence[torch.Tensor | None],
        steps: Sequence[Step],
        results: Sequence[int],
        outputs: Sequence[Spec],
        faults: Sequence[str],
    ) -> None:
        self.inputs, self.outputs, self.faults = inputs, outputs, faults
        self._results = results
        self._schedule: list[tuple[Kernel, tuple[int, ...], tuple[int, ...], list[int]]] = []
        needed, sizes, held = set(results), {}, 0
        kept = []
        for step in reversed(steps):
            if not needed.isdisjoint(step.writes):
                last_uses = [slot for slot in {*step.reads, *step.writes} if slot not in needed]
                needed.update(step.reads)
                kept.append((step, last_uses))
        self.peak_bytes = 0
        for step, last_uses in reversed(kept):
            self._schedule.append((step.kernel, step.reads, step.writes, last_uses))
            sizes[step.writes[0]] = step.nbytes
            held += step.nbytes
            self.peak_bytes = max(self.peak_bytes, held)
            held -= sum(sizes.pop(slot, 0) for slot in last_uses)
        self._slots = [tensor if slot in needed else None for slot, tensor in enumerate(slots)]

    def __len__(self) -> int:
        return len(self._schedule)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        slots: list[Any] = self._slots.copy()
        slots[: len(inputs)] = inputs
        for kernel, reads, writes, last_uses in self._schedule:
            result = kernel(*[slots[slot] for slot in reads])
            if isinstance(result, torch.Tensor):
                slots[writes[0]] = result
            else:
                for slot, tensor in zip(writes, result, strict=True):
                    slots[slot] = tensor
            for slot in last_uses:
                slots[slot] = None
        return tuple(slots[slot] for slot in self._results)

    def mapped(self, rows: int, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """On inputs that have a leading axis of `rows`. Mapping a single row would only add copies."""
        if rows > 1 and inputs and self._results:
            results: tuple[torch.Tensor, ...] = torch.vmap(self)(*inputs)
            return results
        return tuple(result.expand(rows, *result.shape) for result in self(*(tensor[0] for tensor in inputs)))
