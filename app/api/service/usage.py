"""What the server has done, summed over its HTTP processes."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from litesplit.api.service.counters import WIDTH, Counters, Numbers
from litesplit.system.asyncio_tasks import start_task

SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
ROWS_BUCKETS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0)
# A key has no room for two whole ids.
_ID_DIGITS = 16
_STORE_WAIT_SECONDS = 2


class Histogram(NamedTuple):
    # Each bound, with how many values were no higher.
    buckets: list[tuple[str, float]]
    total: float


class ModelUsage(NamedTuple):
    successes: float = 0
    success_seconds: float = 0
    failures: float = 0
    failure_seconds: float = 0
    queue_seconds: float = 0
    compute_seconds: float = 0
    samples: float = 0
    executions: float = 0
    # Replies in which a partition has a note, and so did not run as planned.
    fallbacks: float = 0
    last_used: float = 0


_LAST_USED = ModelUsage._fields.index("last_used")


def _observe(numbers: Numbers, bounds: Sequence[float], value: float, weight: float = 1) -> None:
    numbers[bisect_left(bounds, value)] += weight
    numbers[-1] += weight * value


def _histogram(rows: list[list[float]], bounds: Sequence[float]) -> Histogram:
    summed = [sum(column) for column in zip([0.0] * WIDTH, *rows, strict=True)]
    counts = map(round, accumulate(summed))
    return Histogram(list(zip([*map(str, bounds), "+Inf"], counts, strict=False)), summed[-1])


def _unloaded_key(model_id: str, reference: str) -> str:
    return f"unloaded {model_id[:_ID_DIGITS]} {reference}"


def _model_of(key: str) -> str:
    """The start of the id of the model that a key is about, or ""."""
    kind, _, rest = key.partition(" ")
    return rest[:_ID_DIGITS] if kind in ("model", "loaded", "unloaded") else ""


class Usage:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._queue, self._batch, self.waiting = map(counters.permanent, ("queue", "batch", "waiting"))
        self.waiting[0] = 0
        self._comparing: asyncio.Task[None] | None = None

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        _observe(self._counters.local(f"http {method} {route} {status}"), SECONDS_BUCKETS, seconds)

    def counting(self, model_id: str) -> "Counted":
        """Count a block as a request to the model. It has failed unless it calls `succeed`."""
        return Counted(self, model_id)

    def count_inference(self, model_id: str, seconds: float, execution: dict[str, Any] | None, samples: int) -> None:
        use = self._counters.local(f"model {model_id}")
        use[_LAST_USED] = time.time()
        if execution is None:
            increments: Sequence[float] = 0, 0, 1, seconds
        else:
            queued = execution["queue_ms"] / 1000
            rows = execution["batch_size"]
            # The shares of the requests in one batch add up to one run.
            share = samples / rows
            fell_back = any("note" in partition for partition in execution["partitions"])
            increments = 1, seconds, 0, 0, queued, execution["compute_ms"] / 1000, samples, share, fell_back
            _observe(self._queue, SECONDS_BUCKETS, queued)
            _observe(self._batch, ROWS_BUCKETS, rows, share)
        for position, amount in enumerate(increments):
            if amount:
                use[position] += amount

    def note_unloaded(self, model_id: str, reference: str) -> None:
        self._counters.local(_unloaded_key(model_id, reference))[0] = time.time()

    def note_loaded(self, model_id: str) -> None:
        self._counters.local(f"loaded {model_id}")[0] = time.time()

    def forget(self, model_ids: Iterable[str]) -> None:
        """Drop all that any HTTP process has counted for these models."""
        if starts := {model_id[:_ID_DIGITS] for model_id in model_ids}:
            self._counters.clear(lambda key: _model_of(key) in starts)

    async def forget_deleted(self, stored_ids: Callable[[], Awaitable[Iterable[str]]]) -> None:
        """Forget the models that the store no longer has, whichever server deleted them.

        A slow store is not waited for, and one that is down costs no series.
        """

        async def compare() -> None:
            # Read before the store is, so that a model which is uploaded meanwhile is not taken for deleted.
            if counted := set(filter(None, map(_model_of, self._counters.all_processes()))):
                self.forget(counted - {model_id[:_ID_DIGITS] for model_id in await stored_ids()})

        if self._comparing is None or self._comparing.done():
            self._comparing = start_task(compare(), "Dropping the metrics of deleted models")
        await asyncio.wait([self._comparing], timeout=_STORE_WAIT_SECONDS)

    def totals(self) -> "Totals":
        return Totals(self._counters.all_processes())


class Counted:
    """One request to a model, while it waits or runs."""

    __slots__ = ("_execution", "_model_id", "_samples", "_start", "_usage")

    def __init__(self, usage: Usage, model_id: str) -> None:
        self._usage = usage
        self._model_id = model_id
        self._execution: dict[str, Any] | None = None
        self._samples = 0
        self._start = time.monotonic()

    def __enter__(self) -> Self:
        self._usage.waiting[0] += 1
        return self

    def succeed(self, model_id: str, execution: dict[str, Any], samples: int) -> None:
        """`model_id` is the one that ran, which for a step may be another than was asked for."""
        self._model_id = model_id
        self._execution = execution
        self._samples = samples

    def __exit__(self, *_: object) -> None:
        self._usage.waiting[0] -= 1
        self._usage.count_inference(self._model_id, time.monotonic() - self._start, self._execution, self._samples)


class Totals:
    def __init__(self, rows: dict[str, list[list[float]]]) -> None:
        self._rows = rows
        self.queue_seconds = _histogram(rows["queue"], SECONDS_BUCKETS)
        self.batch_size = _histogram(rows["batch"], ROWS_BUCKETS)
        self.waiting = sum(row[0] for row in rows["waiting"])

    def _of_kind(self, kind: str) -> Iterator[tuple[list[str], list[list[float]]]]:
        return ((key.split()[1:], rows) for key, rows in sorted(self._rows.items()) if key.startswith(f"{kind} "))

    def is_unloaded(self, model_id: str, reference: str) -> bool:
        """Whether the model was unloaded under that name, or under its id, and has not been loaded or run since."""

        def latest(key: str, position: int = 0) -> float:
            return max((row[position] for row in self._rows.get(key, ())), default=0)

        unloaded = max(latest(_unloaded_key(model_id, each)) for each in (reference, model_id))
        return unloaded > max(latest(f"loaded {model_id}"), latest(f"model {model_id}", _LAST_USED))

    @property
    def requests(self) -> list[tuple[list[str], Histogram]]:
        """The requests' latencies, by method, route and status."""
        return [(labels, _histogram(rows, SECONDS_BUCKETS)) for labels, rows in self._of_kind("http")]

    @property
    def models(self) -> dict[str, ModelUsage]:
        used = {}
        for (model_id,), rows in self._of_kind("model"):
            *counts, times = list(zip(*rows, strict=True))[: len(ModelUsage._fields)]
            used[model_id] = ModelUsage._make([*map(sum, counts), max(times)])
        return used
