"""Joining a recording's kernel options into launches: a kernel, and the elementwise nodes that alone read it."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

import torch

from litesplit.engine.backends.torch.tracing.recording import RecordedOption, Recording
from litesplit.engine.backends.torch.tracing.stage import Step
from litesplit.engine.graph import Node
from litesplit.engine.kernels.epilogue import Broadcast, ChannelPadding, EpilogueStep, Function
from litesplit.engine.kernels.launch import MAX_ELEMENTS, Launch, tiled
from litesplit.engine.kernels.spec import KernelSpec, Tile
from litesplit.engine.kernels.vectors import Copy

# Each step's operands take registers.
_MAX_EPILOGUE_STEPS = 8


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
        return Step(tiled(self.launch, tile), self.reads, (self.result,), nbytes, nbytes, self.nodes)

    def __str__(self) -> str:
        return ", ".join(map(str, self.nodes))


@dataclass(eq=False)
class _Chain:
    kernel: KernelSpec
    tensors: tuple[int, ...]
    result: int
    nodes: list[Node]
    steps: list[EpilogueStep] = field(default_factory=list)
    operands: list[int] = field(default_factory=list)

    def can_append(self, function: Function) -> bool:
        """Whether the function may join the epilogue. One that magnifies errors must not follow an inexact step."""
        is_exact = self.kernel.is_exact and all(step.function.is_exact for step in self.steps)
        return len(self.steps) < _MAX_EPILOGUE_STEPS and (is_exact or not function.magnifies_errors)

    @property
    def is_worthwhile(self) -> bool:
        """False for a chain of float elementwise nodes alone, where torch's own kernels are as fast."""
        return not isinstance(self.kernel, Copy) or any(step.function.is_quantized for step in self.steps)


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
                self.chains[slot] = chain = _Chain(offer.form, offer.reads, slot, [offer.node])
                if offer.activation:
                    chain.steps.append(EpilogueStep(offer.activation, rounds_to_half=self._is_half(slot)))
            elif isinstance(offer.form, Function):
                self._append(slot, offer, offer.form)
        planned = (self._launch(chain) for chain in self.chains.values() if chain.is_worthwhile)
        return [launch for launch in planned if 2 * launch.elements <= MAX_ELEMENTS]

    def _is_half(self, slot: int) -> bool:
        return self.recording.spec(slot).dtype is torch.float16

    def _size(self, slot: int) -> int:
        return prod(self.recording.spec(slot).shape)

    def _append(self, slot: int, offer: RecordedOption, function: Function) -> None:
        extendable = [
            read
            for read in offer.reads
            if read in self.chains
            and self.readers[read] == 1
            and self._size(read) == self._size(slot)
            and self.chains[read].can_append(function)
        ]
        if extendable:
            running = max(extendable, key=lambda read: (self.chains[read].is_worthwhile, read))
            chain = self.chains.pop(running)
        else:
            running = offer.reads[0]
            chain = _Chain(Copy(self._size(slot), 1, self._broadcast(running, slot, 1)), (running,), slot, [])
        other, operand, table = None, len(chain.operands), None
        for read in {*offer.reads} - {running}:
            other = self._operand(chain, read, slot)
        if offer.table is not None:
            table = len(chain.operands)
            chain.operands.append(offer.table)
        chain.steps.append(
            EpilogueStep(function, other, operand, running != offer.reads[0], table, self._is_half(slot))
        )
        chain.nodes.append(offer.node)
        chain.result, self.chains[slot] = slot, chain

    def _operand(self, chain: _Chain, read: int, result: int) -> Broadcast:
        """Adds a tensor to the chain's operands, from before any padding of its channels."""
        padded, padding, channels = self.recording.offers.get(read), None, (chain.kernel.output_channels,)
        is_aligned = self.recording.spec(read).shape[-1:] == self.recording.spec(result).shape[-1:] == channels
        if padded and isinstance(padded.form, ChannelPadding) and is_aligned and self.readers[read] == 1:
            (read,), padding = padded.reads, padded.form
            chain.nodes.append(padded.node)
        chain.operands.append(read)
        return self._broadcast(read, result, *channels, padding)

    def _broadcast(self, read: int, result: int, channels: int, padding: ChannelPadding | None = None) -> Broadcast:
        spec, per_row = self.recording.spec, read not in self.recording.constants
        return Broadcast.of(spec(read).shape, per_row, spec(result).shape, channels, padding)

    def _launch(self, chain: _Chain) -> PlannedLaunch:
        reads, result = (*chain.tensors, *chain.operands), self.recording.spec(chain.result)
        per_row = tuple(slot not in self.recording.constants for slot in reads)
        dtypes = tuple(self.recording.spec(slot).dtype for slot in reads)
        launch = Launch(
            chain.kernel, tuple(chain.steps), len(chain.tensors), dtypes, per_row, result.shape, result.dtype
        )
        elements = max(self._size(slot) for slot in (*reads, chain.result) if slot not in self.recording.constants)
        return PlannedLaunch(launch, reads, chain.result, tuple(dict.fromkeys(chain.nodes)), elements)
