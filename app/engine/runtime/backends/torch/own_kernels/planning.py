"""Joining a recording's kernel options into launches: a kernel, and the elementwise nodes that alone read it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import torch

from litesplit.engine.runtime.backends.torch.tracing.recording import RecordedOption, Recording, Step, is_view
from litesplit.engine.runtime.kernels.epilogue import (
    Broadcast,
    ChannelPadding,
    Dequantize,
    EpilogueStep,
    Function,
    Lookup,
    Real,
    Strides,
    broadcast_strides,
    splits_into,
)
from litesplit.engine.runtime.kernels.launch import MAX_ELEMENTS, Launch, tiled
from litesplit.engine.runtime.kernels.spec import KernelSpec, Tile
from litesplit.engine.runtime.kernels.vectors import Copy
from litesplit.engine.runtime.ops.context import Value
from litesplit.engine.tflite.graph import Node

# Each step's operands take registers.
_MAX_LINKS = 8
# A constant that differs along the last axis needs a table for each of its elements, and all should stay in the cache.
_MAX_COLUMNS = 16
_LOOKUP_COST = 5


@dataclass(frozen=True, slots=True)
class _EpilogueLink:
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
class _Chain:
    """A kernel with the elementwise nodes that follow it."""

    kernel: KernelSpec
    tensors: tuple[int, ...]
    result: int
    nodes: list[Node]
    links: list[_EpilogueLink] = field(default_factory=list)

    def can_append(self, function: Function) -> bool:
        """Whether the function may join the epilogue. One that magnifies errors must not follow an inexact step."""
        is_exact = self.kernel.is_exact and all(link.function.is_exact for link in self.links)
        return len(self.links) < _MAX_LINKS and (is_exact or not function.magnifies_errors)

    @property
    def is_worthwhile(self) -> bool:
        """False for a chain of float elementwise nodes alone, where torch's own kernels are as fast."""
        return not isinstance(self.kernel, Copy) or any(link.function.is_quantized for link in self.links)


def _tabulated(recording: Recording, links: Sequence[_EpilogueLink]) -> Iterator[_EpilogueLink]:
    """The links, with a lookup for each run on one 8-bit tensor that costs more. Its torch steps fill the table."""
    position = 0
    while position < len(links):
        run, columns = _longest_run(recording, links[position:])
        if sum(map(_cost, run)) > _LOOKUP_COST:
            yield _lookup(recording, run, columns)
            position += len(run)
        else:
            yield links[position]
            position += 1


def _cost(link: _EpilogueLink) -> int:
    """Roughly, the instructions that the link takes for each element."""
    if isinstance(link.function, Lookup):
        return _LOOKUP_COST + link.function.is_binary
    return 2 if isinstance(link.function, Dequantize | Real) else 3 * _LOOKUP_COST


def _longest_run(recording: Recording, links: Sequence[_EpilogueLink]) -> tuple[Sequence[_EpilogueLink], int]:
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


def _columns(recording: Recording, link: _EpilogueLink) -> int:
    """How many tables the link's other operand calls for. Too many, unless it is a constant along the last axis."""
    if link.other is None:
        return 1
    shape = recording.spec(link.other).shape
    is_padded = link.broadcast and link.broadcast.padding
    is_row = link.other in recording.constants and prod(shape[:-1]) == 1 and not is_padded
    return prod(shape) if is_row else _MAX_COLUMNS + 1


def _lookup(recording: Recording, run: Sequence[_EpilogueLink], columns: int) -> _EpilogueLink:
    codes = torch.arange(256, device=recording.weights.device).to(recording.spec(run[0].source).dtype)
    values = codes[:, None].expand(256, columns)
    for link in run:
        values = recording.part([link.source], link.result)(values)[0].reshape(256, columns)
    entries = values.T.flatten().cpu()
    table = recording.add_constant(Value(entries.float() if entries.is_floating_point() else entries))
    return _EpilogueLink(Lookup(columns=columns), source=run[0].source, result=run[-1].result, table=table)


@dataclass(frozen=True, eq=False)
class PlannedLaunch:
    launch: Launch
    reads: tuple[int, ...]
    result: int
    nodes: tuple[Node, ...]
    # The elements in one row of its largest tensor that grows with the batch.
    elements: int

    def step(self, tile: Tile) -> Step:
        nbytes = prod(self.launch.shape) * self.launch.dtype.itemsize
        return Step(
            kernel=tiled(self.launch, tile),
            reads=self.reads,
            writes=(self.result,),
            nbytes=nbytes,
            peak_bytes=nbytes,
            fused=self.nodes,
        )

    def __str__(self) -> str:
        return ", ".join(map(str, self.nodes))


def plan_launches(recording: Recording) -> list[PlannedLaunch]:
    return _Planner(recording).plan() if recording.offers else []


class _Planner:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        # By the slot that each ends in.
        self.chains: dict[int, _Chain] = {}
        self.readers = Counter(recording.results)
        self.wanted: list[tuple[int, RecordedOption]] = []
        for step in reversed(recording.steps):
            if any(self.readers[slot] for slot in step.writes):
                offer = recording.offers.get(step.writes[0])
                self.readers.update({*(offer or step).reads})
                self.wanted += [(step.writes[0], offer)] if offer else []

    def plan(self) -> list[PlannedLaunch]:
        for slot, offer in reversed(self.wanted):
            if isinstance(offer.form, KernelSpec):
                self.chains[slot] = chain = _Chain(
                    kernel=offer.form, tensors=offer.reads, result=slot, nodes=[offer.node]
                )
                if offer.activation:
                    chain.links.append(_EpilogueLink(offer.activation, slot, slot))
            elif isinstance(offer.form, Function):
                self._append(slot, offer, offer.form)
        planned = (self._launch(chain) for chain in self.chains.values() if chain.is_worthwhile)
        return [launch for launch in planned if 2 * launch.elements <= MAX_ELEMENTS]

    def _size(self, slot: int) -> int:
        return prod(self.recording.spec(slot).shape)

    def _stored(self, slot: int) -> tuple[int, Strides]:
        """The tensor in which a slot's elements lie, and where. Reading a view in place saves copying it."""
        recording, base = self.recording, slot
        while base in recording.views and self.readers[base] == 1:
            base = recording.views[base]
        if base != slot:
            whole = torch.empty(recording.spec(base).shape, dtype=recording.spec(base).dtype)
            (view,) = recording.part([base], slot)(whole)
            if is_view(view, whole):
                strides = tuple(stride * (size > 1) for size, stride in zip(view.shape, view.stride(), strict=True))
                return base, Strides(strides, int(view.storage_offset()), whole.numel())
        return slot, self._contiguous(slot)

    def _contiguous(self, slot: int) -> Strides:
        shape = self.recording.spec(slot).shape
        return Strides(broadcast_strides(shape, len(shape)), 0, prod(shape) * (slot not in self.recording.constants))

    def _extendable(self, read: int, result: int, function: Function) -> _Chain | None:
        """The chain that gives `read`, perhaps in another shape, if the function can join it."""
        base, layout = self._stored(read)
        chain = self.chains.get(base)
        is_whole = layout == self._contiguous(read) and self._size(read) == self._size(result)
        if not (chain and is_whole and self.readers[base] == 1 and chain.can_append(function)):
            return None
        return chain if splits_into(self.recording.spec(result).shape or (1,), chain.kernel.output_channels) else None

    def _append(self, slot: int, offer: RecordedOption, function: Function) -> None:
        extendable = {read: chain for read in offer.reads if (chain := self._extendable(read, slot, function))}
        if extendable:
            running = max(extendable, key=lambda read: (extendable[read].is_worthwhile, read))
            chain = self.chains.pop(extendable[running].result)
        else:
            running = next(read for read in offer.reads if read not in self.recording.constants)
            base, source = self._broadcast(running, slot, 1)
            chain = _Chain(Copy(self._size(slot), 1, source), tensors=(base,), result=slot, nodes=[])
        other, broadcast = None, None
        for read in {*offer.reads} - {running}:
            other, broadcast = self._operand(chain, read, slot)
        link = _EpilogueLink(
            function=function,
            source=running,
            result=slot,
            other=other,
            broadcast=broadcast,
            is_swapped=running != offer.reads[0],
            table=offer.table,
        )
        chain.links.append(link)
        chain.nodes.append(offer.node)
        chain.result = slot
        self.chains[slot] = chain

    def _operand(self, chain: _Chain, read: int, result: int) -> tuple[int, Broadcast]:
        """The tensor that the chain reads for an operand, from before any padding of its channels, and how."""
        padded = self.recording.offers.get(read)
        padding = None
        channels = (chain.kernel.output_channels,)
        is_aligned = self.recording.spec(read).shape[-1:] == self.recording.spec(result).shape[-1:] == channels
        if padded and isinstance(padded.form, ChannelPadding) and is_aligned and self.readers[read] == 1:
            (read,), padding = padded.reads, padded.form
            chain.nodes.append(padded.node)
        return self._broadcast(read, result, *channels, padding)

    def _broadcast(
        self, read: int, result: int, channels: int, padding: ChannelPadding | None = None
    ) -> tuple[int, Broadcast]:
        base, layout = (read, self._contiguous(read)) if padding else self._stored(read)
        return base, Broadcast.of(layout, self.recording.spec(result).shape or (1,), channels, padding)

    def _launch(self, chain: _Chain) -> PlannedLaunch:
        recording = self.recording
        operands: list[int] = []
        steps = []

        def place_of(slot: int | None) -> int | None:
            if slot is None:
                return None
            operands.append(slot)
            return len(operands) - 1

        for link in _tabulated(recording, chain.links):
            step = EpilogueStep(
                function=link.function,
                other=link.broadcast,
                operand=place_of(link.other),
                is_swapped=link.is_swapped,
                table=place_of(link.table),
                rounds_to_half=recording.spec(link.result).dtype is torch.float16,
            )
            steps.append(step)
        reads = (*chain.tensors, *operands)
        result = recording.spec(chain.result)
        launch = Launch(
            kernel=chain.kernel,
            steps=tuple(steps),
            own_tensors=len(chain.tensors),
            dtypes=tuple(recording.spec(slot).dtype for slot in reads),
            per_row=tuple(slot not in recording.constants for slot in reads),
            shape=result.shape,
            dtype=result.dtype,
        )
        elements = max(self._size(slot) for slot in (*reads, chain.result) if slot not in recording.constants)
        return PlannedLaunch(
            launch=launch, reads=reads, result=chain.result, nodes=tuple(dict.fromkeys(chain.nodes)), elements=elements
        )
