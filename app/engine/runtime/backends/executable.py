"""One entry graph under one plan and precision: its segments in running order, and the rows that they run."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Any, Final, Literal, Protocol

import numpy as np

from litesplit.engine.pausing import run_to_end
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.passes.state import StateSlot
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Graph
from litesplit.errors import ExecutionFault, LitesplitError

# A generator that yields None wherever it would wait for the device, so that the caller can start the next batch, and
# `PAUSE` between two pieces of computing, where the caller may turn to other work or give this up.
PAUSE: Final = "pause"
# A pause in which nothing can be done but wait for another process, so any other work should go first.
WAIT: Final = "wait"
Pause = Literal["pause", "wait"] | None
Work = Iterator[Pause]
State = dict[Hashable, Any]


@dataclass(slots=True, eq=False)
class Row:
    values: dict[int, Array]
    # None for the model's initial state. Replaced, never changed, by a run that succeeds.
    state: State | None = None
    deadline: float = inf
    error: LitesplitError | None = None
    ran: list[PartitionRun] = field(default_factory=list)
    # Run to warm or to compare a model, so it waits for our own kernels, and does not vouch for them as a request does.
    is_trial: bool = False


class Segment(Protocol):
    piece: Graph

    def run(self, rows: Sequence[Row]) -> Work:
        """Add the piece's outputs to each row, or set its error."""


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

    def run_one(self, row: Row) -> Row:
        """Run a copy of the row and return it, or raise its error."""
        return run_to_end(self.running_one(row))

    def running_one(self, row: Row) -> Generator[object, None, Row]:
        """`run_one`, with the pauses of `run`."""
        copy = Row(dict(row.values), row.state, row.deadline, is_trial=row.is_trial)
        yield from self.run([copy])
        if copy.error:
            raise copy.error
        return copy

    def run(self, rows: Sequence[Row]) -> Work:
        """Work that gives each row the graph's outputs and its next state, or an error."""
        for row in rows if self.slots else ():
            # A slot that no step has set yet has its initial value.
            row.state = state = self.initial_state() | (row.state or {})
            row.values.update((slot.before, state[slot.key]) for slot in self.slots)
        for segment, last_uses in zip(self.segments, self.last_uses, strict=True):
            if segment is not self.segments[0]:
                yield PAUSE
            yield from segment.run(rows)
            rows = [row for row in rows if row.error is None]
            for row in rows:
                for tensor in last_uses:
                    row.values.pop(tensor, None)
        for row in rows:
            row.values.update(self.constant_outputs)
            row.ran = with_note(row.ran, self.note)
            try:
                for index in self.graph.outputs:
                    if index not in row.values:
                        row.values[index] = self.uncomputed_output(index)
            except ExecutionFault as fault:
                row.error = fault
            if self.slots and not row.error:
                # A copy, since a view would keep the whole batch alive for as long as the sequence.
                after = {slot.key: row.values[slot.after].copy() for slot in self.slots}
                row.state = (row.state or {}) | after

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
