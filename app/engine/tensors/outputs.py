"""What a model gave for consecutive samples, and putting such parts together."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tensors.samples import check_stackable
from litesplit.errors import DeadlineExceeded, LitesplitError, TorchFailed


class BatchOutputs(NamedTuple):
    """The outputs by name, each with a leading axis of `rows`, or the error that each of these rows met."""

    rows: int
    arrays: dict[str, np.ndarray]
    partitions: tuple[PartitionRun, ...] = ()
    error: LitesplitError | None = None

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.arrays.values()])

    def sample(self, row: int = 0) -> dict[str, np.ndarray]:
        return {name: array[row, ...] for name, array in self.arrays.items()}


def rows_of(parts: Sequence[BatchOutputs], start: int, stop: int) -> list[BatchOutputs]:
    """The parts that hold these rows of the whole, cut to them."""
    found = []
    for rows, arrays, partitions, error in parts:
        if start < rows and stop > 0:
            first = max(start, 0)
            cut = {name: array[first:stop] for name, array in arrays.items()}
            found.append(BatchOutputs(min(stop, rows) - first, cut, partitions, error))
        start -= rows
        stop -= rows
    return found


def check_succeeded(parts: Sequence[BatchOutputs], is_batch: bool, start: int = 0) -> None:
    """Raise the first error. In a batch it names its sample, of which `start` come before these."""
    for part in parts:
        if part.error:
            raise type(part.error)(f"Sample {start}: {part.error}") if is_batch else part.error
        start += part.rows


def check_no_common_fault(part: BatchOutputs) -> None:
    """Raise the part's error if that is no fault of its inputs, and would meet any others too."""
    if isinstance(part.error, DeadlineExceeded | TorchFailed):
        raise part.error


def last_partitions(before: Sequence[PartitionRun], parts: Iterable[BatchOutputs]) -> Sequence[PartitionRun]:
    """What ran the last of the parts, unless an earlier one fell back, or one `before` them."""
    for part in parts:
        if part.partitions and not any(partition.note for partition in before):
            before = part.partitions
    return before


def joined(parts: Sequence[BatchOutputs], is_batch: bool) -> BatchOutputs:
    """The parts as one. Raises if one failed or their shapes differ. A partition that fell back in any is shown so."""
    if len(parts) == 1 and not parts[0].error:
        return parts[0]
    check_succeeded(parts, is_batch)
    arrays = {}
    for name in parts[0].arrays:
        check_stackable(name, [part.arrays[name].shape[1:] for part in parts])
        arrays[name] = np.concatenate([part.arrays[name] for part in parts])
    each = zip(*(part.partitions for part in parts), strict=True)
    partitions = tuple(next((ran for ran in runs if ran.note), runs[0]) for runs in each)
    return BatchOutputs(sum(part.rows for part in parts), arrays, partitions)
