"""One entry graph under one plan and precision: its segments in running order, and the batches that they run."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final, Literal, Protocol

import numpy as np

from litesplit.engine.pausing import run_to_end
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.batch import Batch, State, leaves, repeated
from litesplit.engine.runtime.passes.state import StateSlot
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Graph
from litesplit.errors import ExecutionFault

# A generator that yields None wherever it would wait for the device, so that the caller can start the next batch, and
# `PAUSE` between two pieces of computing, where the caller may turn to other work or give this up.
PAUSE: Final = "pause"
# A pause in which nothing can be done but wait for another process, so any other work should go first.
WAIT: Final = "wait"
Pause = Literal["pause", "wait"] | None
Work = Iterator[Pause]


class Segment(Protocol):
    piece: Graph

    def run(self, batches: Sequence[Batch]) -> Work:
        """Add the piece's outputs to each batch, or set its error. A batch may be split for that."""


def complete(work: Work) -> None:
    for _ in work:
        pass


def node_count(piece: Graph) -> int:
    return len({node.origin for node in piece.nodes})


@dataclass(eq=False, repr=False)
class Executable:
    graph: Graph
    segments: Sequence[Segment]
    slots: Sequence[StateSlot] = ()
    initial_state: Callable[[], State] = dict
    # Why this is not the plan that was asked for.
    note: str | None = None

    def __post_init__(self) -> None:
        last_reader = {tensor: index for index, segment in enumerate(self.segments) for tensor in segment.piece.inputs}
        # For each segment, the tensors that no later segment reads.
        self.last_uses: list[list[int]] = [[] for _ in self.segments]
        for tensor, index in last_reader.items():
            if tensor not in self.graph.outputs:
                self.last_uses[index].append(tensor)

    @cached_property
    def constant_outputs(self) -> dict[int, Array]:
        tensors = self.graph.tensors
        return {index: read_only(decode(tensors[index])) for index in self.graph.outputs if tensors[index].is_constant}

    def run_one(self, batch: Batch) -> Batch:
        """Run a copy of a batch of one row and return it, or raise its error."""
        return run_to_end(self.running_one(batch))

    def running_one(self, batch: Batch) -> Generator[object, None, Batch]:
        """`run_one`, with the pauses of `run`."""
        yield from self.run([copy := batch.copy()])
        if copy.error:
            raise copy.error
        return copy

    def run(self, batches: Sequence[Batch]) -> Work:
        """Work that gives each batch, or each of its leaves, the graph's outputs and its next state, or an error."""
        for batch in batches if self.slots else ():
            # A slot that no step has set yet has its initial value.
            state = self.initial_state() | (batch.state or {})
            batch.values.update((slot.before, repeated(state[slot.key], batch.rows)) for slot in self.slots)
        for segment, last_uses in zip(self.segments, self.last_uses, strict=True):
            if segment is not self.segments[0]:
                yield PAUSE
            yield from segment.run(batches)
            batches = [batch for batch in leaves(batches) if batch.error is None]
            for batch in batches:
                for tensor in last_uses:
                    batch.values.pop(tensor, None)
        for batch in batches:
            try:
                self._finish(batch)
            except ExecutionFault as fault:
                batch.error = fault

    def _finish(self, batch: Batch) -> None:
        batch.ran = with_note(batch.ran, self.note)
        for index in self.graph.outputs:
            if index not in batch.values or index in self.constant_outputs:
                batch.values[index] = repeated(self.uncomputed_output(index), batch.rows)
        if self.slots and batch.rows == 1:
            # A copy, since a view would keep a whole mapped call's result alive for as long as the sequence.
            after = {slot.key: batch.values[slot.after][0, ...].copy() for slot in self.slots}
            batch.state = (batch.state or {}) | after

    def uncomputed_output(self, index: int) -> Array:
        """The value of an output that no node writes, which must be a constant or empty."""
        tensor = self.graph.tensors[index]
        if tensor.is_constant:
            return self.constant_outputs[index]
        if tensor.size:
            raise ExecutionFault(
                f"No node gives a value to the output {tensor.name!r}, of type {tensor.dtype}: export the model again."
            )
        return np.empty(tensor.shape, tensor.dtype.numpy)


def with_note(partitions: list[PartitionRun], note: str | None) -> list[PartitionRun]:
    """The partitions, with the note on the first unless that has its own."""
    if not (note and partitions):
        return partitions
    return [replace(partitions[0], note=partitions[0].note or note), *partitions[1:]]


def read_only(array: Array) -> Array:
    """A read-only view, for an array that later runs reuse."""
    view = array.view()
    view.flags.writeable = False
    return view
