"""What an inference worker does in its next turn. It holds no tensors or sockets, and is told the time.

Small requests merge into batches, large ones run in slices, and all take turns.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from litesplit.engine.runtime.backends.batch import MAX_ROWS
from litesplit.workers.worker.batcher import Batcher

# Work that has begun, of which the scheduler knows nothing more.
W = TypeVar("W")
# One batch computes while the next is copied to the device.
_BATCHES_IN_FLIGHT = 2
# All of a model's work that needs several turns shares one queue, so that its small requests get every other turn.
_LONG_WORK = None
# The share of a worker's memory that half-done requests may hold, before the later ones wait for the oldest.
_HALF_DONE_SHARE = 0.25
_REMEMBERED_PACES = 1024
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


@dataclass(slots=True, eq=False, kw_only=True)
class Queued:
    """What the scheduler knows of a request."""

    call_id: int
    model_id: str
    # What it has in common with the requests that may share its batch.
    kind: Hashable
    rows: int
    sample_bytes: int
    deadline: float
    # One of many that a large request makes. Those share batches only among themselves.
    is_long: bool = False
    unbatched: bool = False
    rows_started: int = 0
    # The outputs that it holds between turns.
    held_bytes: int = 0
    has_timed_a_sample: bool = False
    is_over: bool = False

    @property
    def rows_left(self) -> int:
        return self.rows - self.rows_started


class Slice(NamedTuple):
    request: Queued
    start: int
    stop: int


class NewBatch(NamedTuple):
    """Whole requests or a slice of one, to be started now. There may be none, if all that were due have expired."""

    slices: Sequence[Slice]
    expired: Sequence[Queued]
    pace: Pace
    # Its results are to be thrown away, as it only measures the pace.
    is_trial: bool = False


class Scheduler(Generic[W]):
    def __init__(self, budget_bytes: Callable[[], int]) -> None:
        """`budget_bytes` gives the memory that the worker may hold."""
        self._budget_bytes = budget_bytes
        self._batcher: Batcher[Queued | W] = Batcher()
        self._paces: LRUCache[Hashable, Pace] = LRUCache(_REMEMBERED_PACES)
        # Requests that hold outputs between turns, oldest first, and those that wait for room.
        self._half_done: dict[int, Queued] = {}
        self._held_back: list[Queued] = []
        self.in_flight: deque[W] = deque()
        # How many were in flight when the last turn began, if that turn was not for one of them.
        self._flying_before = 0

    def __bool__(self) -> bool:
        """Whether there is work."""
        return bool(self._batcher or self.in_flight or self._half_done)

    def _pace(self, kind: Hashable) -> Pace:
        try:
            return self._paces[kind]
        except KeyError:
            return self._paces.setdefault(kind, Pace())

    def add(self, request: Queued, first: bool = False) -> None:
        """Queue the request for its next turn, if it needs one and has no place yet."""
        if request.is_over:
            return
        if request.held_bytes:
            self._half_done[request.call_id] = request
        if (rows := request.rows_left) and request.call_id not in self._batcher:
            is_sliced = request.unbatched or (rows > 1 and rows > self._pace(request.kind).max_rows)
            queue = _LONG_WORK if is_sliced else (request.kind, request.is_long)
            self._batcher.add(request.call_id, request.model_id, queue, request, rows, first)

    def remove(self, request: Queued) -> None:
        request.is_over = True
        self._batcher.remove(request.call_id)
        if self._half_done.pop(request.call_id, None):
            waiting, self._held_back = self._held_back, []
            for other in waiting:
                self.add(other)

    def pause(self, key: int, model_id: str, work: W) -> None:
        """Queue work that has begun, or that is no request, for a later turn. `key` is for `drop`."""
        self._batcher.add(key, model_id, _LONG_WORK, work, 1)

    def drop(self, key: int) -> None:
        self._batcher.remove(key)

    def next_turn(self, now: float) -> NewBatch | W | None:
        """A batch to start, work to go on with, or None if there is nothing to do."""
        flying = len(self.in_flight)
        # After a turn that launched no second batch, long work would otherwise keep the first waiting.
        is_collection_due = flying >= _BATCHES_IN_FLIGHT or 0 < self._flying_before == flying
        if is_collection_due or not self._batcher:
            self._flying_before = 0
            return self.in_flight.popleft() if flying else None
        self._flying_before = flying
        taken = self._batcher.take(self._max_rows)
        if not isinstance(taken[0], Queued):
            return taken[0]
        return self._new_batch([each for each in taken if isinstance(each, Queued)], now)

    def _max_rows(self, queue: Hashable) -> int:
        return self._pace(queue[0]).max_rows if isinstance(queue, tuple) else 1

    def _new_batch(self, taken: Sequence[Queued], now: float) -> NewBatch:
        pace = self._pace(taken[0].kind)
        expired = [request for request in taken if request.deadline <= now]
        due = deque([request for request in taken if request.deadline > now and self._has_room(request)])
        slices = []
        rows = 0
        while due and (rows := rows + due[0].rows_left) <= pace.batch_rows(due[0].sample_bytes):
            slices.append(_next_slice(due[0], due.popleft().rows_left))
        is_trial = False
        if due and not slices:
            request = due.popleft()
            is_trial = not (pace.is_known or request.has_timed_a_sample)
            request.has_timed_a_sample = True
            size = pace.slice_rows(request.rows_left, request.sample_bytes)
            slices.append(Slice(request, 0, 1) if is_trial else _next_slice(request, size))
        for request in reversed(due):
            self.add(request, first=True)
        return NewBatch(slices=slices, expired=expired, pace=pace, is_trial=is_trial)

    def _has_room(self, request: Queued) -> bool:
        """Whether the request may go on. If not, it is held back until a half-done request ends."""
        if request.call_id not in self._half_done or request.call_id == next(iter(self._half_done)):
            return True
        if sum(other.held_bytes for other in self._half_done.values()) <= _HALF_DONE_SHARE * self._budget_bytes():
            return True
        self._held_back.append(request)
        return False


def _next_slice(request: Queued, rows: int) -> Slice:
    request.rows_started += rows
    return Slice(request, request.rows_started - rows, request.rows_started)
