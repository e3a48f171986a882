"""Which waiting requests run next, and how many rows at once. It holds no tensors and reads no clock."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import inf
from typing import Generic, TypeVar

from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import MAX_ROWS

T = TypeVar("T")


class Batcher(Generic[T]):
    """Queues that are served in turn: the models, and the kinds of request within each. No batch waits to fill."""

    def __init__(self) -> None:
        self._models: OrderedDict[str, OrderedDict[Hashable, OrderedDict[int, tuple[T, int]]]] = OrderedDict()
        self._queue_of: dict[int, tuple[str, Hashable]] = {}
        self._last_served: tuple[str, Hashable] = "", None

    def __len__(self) -> int:
        return len(self._queue_of)

    def __contains__(self, call_id: int) -> bool:
        return call_id in self._queue_of

    def add(self, call_id: int, model: str, kind: Hashable, item: T, rows: int) -> None:
        """Queue a request. Those of one kind may share a batch."""
        self._models.setdefault(model, OrderedDict()).setdefault(kind, OrderedDict())[call_id] = item, rows
        self._queue_of[call_id] = model, kind

    def remove(self, call_id: int) -> T | None:
        if call_id not in self._queue_of:
            return None
        model, kind = self._queue_of.pop(call_id)
        kinds = self._models[model]
        item, _ = kinds[kind].pop(call_id)
        if not kinds[kind]:
            del kinds[kind]
        if not kinds:
            del self._models[model]
        return item

    def take(self, max_rows: Callable[[Hashable], int]) -> list[T]:
        """Remove and return the oldest requests of the next kind in turn: one, and more while their rows fit."""
        # The queue that was served goes to the back only now, behind all that arrived during its turn.
        model, kind = self._last_served
        if model in self._models:
            self._models.move_to_end(model)
            if kind in self._models[model]:
                self._models[model].move_to_end(kind)
        model, kinds = next(iter(self._models.items()))
        kind, queue = next(iter(kinds.items()))
        self._last_served = model, kind
        rows_left = max_rows(kind)
        taken: dict[int, T] = {}
        for call_id, (item, rows) in queue.items():
            if taken and rows > rows_left:
                break
            taken[call_id] = item
            rows_left -= rows
        for call_id in taken:
            self.remove(call_id)
        return list(taken.values())


# How long a batch should take. Rows that run one by one gain only shared overhead from being in one.
_MAPPED_SECONDS, _LOOPED_SECONDS = 0.1, 0.01


@dataclass(slots=True)
class Pace:
    """How many rows of one kind of request to run at once, learnt from how long batches took."""

    # The rows that make a batch, for samples of `sample_bytes`.
    max_rows: int = 1
    sample_bytes: int = 0
    # Whether torch runs a batch's rows as one call, which cannot be paused.
    is_mapped: bool = True
    quickest_seconds: float = inf

    @property
    def is_known(self) -> bool:
        return self.quickest_seconds < inf

    def batch_rows(self, sample_bytes: int) -> int:
        """The rows that make a batch, which are fewer for larger samples than those that were timed."""
        if sample_bytes <= self.sample_bytes or not self.is_known:
            return self.max_rows
        return max(self.max_rows * self.sample_bytes // sample_bytes, 1 + self.is_mapped)

    def slice_rows(self, rows_left: int, sample_bytes: int) -> int:
        """How many of a request's rows to run next. A mapped slice is a power of two, which needs no padding."""
        most = self.batch_rows(sample_bytes) if self.is_mapped else MAX_ROWS
        # Rounding down alone would hold a size for ever that falls just short of doubling.
        return rows_left if rows_left <= most else min(1 << ((most + most // 4).bit_length() - 1), rows_left)

    def record(self, rows: int, sample_bytes: int, seconds: float, is_mapped: bool) -> None:
        before = self.batch_rows(sample_bytes)
        self.quickest_seconds = min(self.quickest_seconds, seconds := max(seconds, 1e-6))
        # Where a call is slow whatever its rows, small batches would only multiply that cost.
        wanted = max(_MAPPED_SECONDS, 2 * self.quickest_seconds) if is_mapped else _LOOPED_SECONDS
        fitting = round(rows * wanted / seconds)
        # A small batch that was quick says nothing against a large one, which costs a GPU little more.
        most = max(fitting, before) if is_mapped and seconds <= wanted else fitting
        self.max_rows = min(max(most, 1 + is_mapped), MAX_ROWS)
        self.sample_bytes, self.is_mapped = sample_bytes, is_mapped
