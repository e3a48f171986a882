"""A kernel with the elementwise nodes that follow it, while launches are planned.

A run of those nodes on one 8-bit tensor may be replaced with a table, which their own torch steps fill.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import torch

from litesplit.engine.runtime.backends.torch.tracing.recording import Recording
from litesplit.engine.runtime.kernels.epilogue import Broadcast, Dequantize, Function, Lookup, Real
from litesplit.engine.runtime.kernels.spec import KernelSpec
from litesplit.engine.runtime.kernels.vectors import Copy
from litesplit.engine.runtime.ops.context import Value
from litesplit.engine.tflite.graph import Node

# Each step's operands take registers.
_MAX_LINKS = 8


@dataclass(frozen=True, slots=True)
class EpilogueLink:
    """A step of an epilogue, with the slots of its tensors."""

    function: Function
    # The running value before and after it. A kernel's own activation has one slot for both.
    source: int
    result: int
    other: int | None = None
    broadcast: Broadcast | None = None
    is_swapped: bool = False
    table: int | None = None


@dataclass(eq=False)
class Chain:
    kernel: KernelSpec
    tensors: tuple[int, ...]
    result: int
    nodes: list[Node]
    links: list[EpilogueLink] = field(default_factory=list)

    def can_append(self, function: Function) -> bool:
        """Whether the function may join the epilogue. One that magnifies errors must not follow an inexact step."""
        is_exact = self.kernel.is_exact and all(link.function.is_exact for link in self.links)
        return len(self.links) < _MAX_LINKS and (is_exact or not function.magnifies_errors)

    @property
    def is_worthwhile(self) -> bool:
        """False for a chain of float elementwise nodes alone, where torch's own kernels are as fast."""
        return not isinstance(self.kernel, Copy) or any(link.function.is_quantized for link in self.links)


# A constant that differs along the last axis needs a table for each of its elements, and all should stay in the cache.
_MAX_COLUMNS = 16
_LOOKUP_COST = 5


def tabulated(recording: Recording, links: Sequence[EpilogueLink]) -> Iterator[EpilogueLink]:
    """The links, with a lookup in place of each run that costs more than one."""
    position = 0
    while position < len(links):
        run, columns = _longest_run(recording, links[position:])
        if sum(map(_cost, run)) > _LOOKUP_COST:
            yield _lookup(recording, run, columns)
            position += len(run)
        else:
            yield links[position]
            position += 1


def _cost(link: EpilogueLink) -> int:
    """Roughly, the instructions that the link takes for each element."""
    if isinstance(link.function, Lookup):
        return _LOOKUP_COST + link.function.is_binary
    return 2 if isinstance(link.function, Dequantize | Real) else 3 * _LOOKUP_COST


def _longest_run(recording: Recording, links: Sequence[EpilogueLink]) -> tuple[Sequence[EpilogueLink], int]:
    """The first links, as far as their results follow from an 8-bit code and its column, and how many columns."""
    if recording.spec(links[0].source).dtype not in (torch.int8, torch.uint8):
        return (), 1
    columns = 1
    lengths = set()
    for count, link in enumerate(links):
        needed = _columns(recording, link)
        lengths.add(recording.spec(link.result).shape[-1:])
        if not (link.function.is_exact and needed <= _MAX_COLUMNS) or (max(needed, columns) > 1 and len(lengths) > 1):
            return links[:count], columns
        columns = max(columns, needed)
    return links, columns


def _columns(recording: Recording, link: EpilogueLink) -> int:
    """How many tables the link's other operand calls for. Too many, unless it is a constant along the last axis."""
    if link.other is None:
        return 1
    shape = recording.spec(link.other).shape
    is_padded = link.broadcast and link.broadcast.padding
    is_row = link.other in recording.constants and prod(shape[:-1]) == 1 and not is_padded
    return prod(shape) if is_row else _MAX_COLUMNS + 1


def _lookup(recording: Recording, run: Sequence[EpilogueLink], columns: int) -> EpilogueLink:
    codes = torch.arange(256, device=recording.weights.device).to(recording.spec(run[0].source).dtype)
    values = codes[:, None].expand(256, columns)
    for link in run:
        values = recording.part([link.source], link.result)(values)[0].reshape(256, columns)
    entries = values.T.flatten().cpu()
    table = recording.add_constant(Value(entries.float() if entries.is_floating_point() else entries))
    return EpilogueLink(Lookup(columns=columns), source=run[0].source, result=run[-1].result, table=table)
