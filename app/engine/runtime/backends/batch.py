"""Samples on their way through a model, as whole arrays."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import Any, Self

import numpy as np

from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import LitesplitError

# The most rows in one call on a device.
MAX_ROWS = 256
State = dict[Hashable, Any]


@dataclass(slots=True, eq=False)
class Batch:
    """Samples of the same shapes that have run alike so far. Each array has a leading axis of `rows`.

    Where they part, as when one of them faults, the batch is split, and its `leaves` hold all further results.
    """

    # An input's may be `DeferredRows`.
    values: dict[int, Array]
    rows: int = 1
    # None for the model's initial state, and always for several rows. Replaced, never changed, by a run that succeeds.
    state: State | None = None
    deadline: float = inf
    # Run to warm or to compare a model, so it waits for our own kernels, and does not vouch for them as a request does.
    is_trial: bool = False
    # Each row is wanted even if another fails.
    is_separate: bool = False
    error: LitesplitError | None = None
    ran: list[PartitionRun] = field(default_factory=list)
    parts: Sequence["Batch"] = ()

    @classmethod
    def of_sample(cls, values: Mapping[int, Array], rows: int = 1, **fields: Any) -> Self:
        """A batch of so many copies of one sample."""
        return cls({tensor: repeated(array, rows) for tensor, array in values.items()}, rows, **fields)

    def sample(self, row: int = 0) -> dict[int, Array]:
        return {tensor: array[row, ...] for tensor, array in self.values.items()}

    def copy(self, start: int = 0, stop: int | None = None) -> "Batch":
        """These rows as a batch of their own, whose arrays are views."""
        return Batch(
            values={tensor: array[start:stop] for tensor, array in self.values.items()},
            rows=(self.rows if stop is None else stop) - start,
            state=self.state,
            deadline=self.deadline,
            is_trial=self.is_trial,
            is_separate=self.is_separate,
            error=self.error,
            ran=list(self.ran),
        )

    def split(self, cuts: Iterable[int]) -> Sequence["Batch"]:
        """Split it before each of these rows, and return the parts, or itself if that leaves one."""
        bounds = sorted({0, *cuts, self.rows})
        if len(bounds) == 2:
            return (self,)
        self.parts = [self.copy(start, stop) for start, stop in pairwise(bounds)]
        self.values = {}
        return self.parts

    def give_up(self) -> None:
        """Have whatever is left of it stop as if it were late."""
        for leaf in leaves([self]):
            leaf.deadline = -inf


def repeated(sample: Array, rows: int) -> Array:
    """A view of the sample with a leading axis of so many copies."""
    return sample[None] if rows == 1 else np.broadcast_to(sample, (rows, *sample.shape))


def leaves(batches: Iterable[Batch]) -> list[Batch]:
    """The batches in order, with each that was split replaced by its parts."""
    found = []
    for batch in batches:
        if batch.parts:
            found += leaves(batch.parts)
        else:
            found.append(batch)
    return found


def take_rows(waiting: deque[Batch], rows: int) -> list[Batch]:
    """Remove and return the first batches, up to so many rows. One that passes the mark is split for further takes."""
    taken = []
    room = rows
    while waiting and room:
        batch = waiting.popleft()
        if batch.rows > room:
            batch, *rest = batch.split(range(room, batch.rows, rows))
            waiting.extendleft(reversed(rest))
        taken.append(batch)
        room -= batch.rows
    return taken


def row_count(batches: Iterable[Batch]) -> int:
    return sum([batch.rows for batch in batches])
