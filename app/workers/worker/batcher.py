"""The queues in which a worker's jobs wait for their turns."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from litesplit.errors import DeadlineExceeded

T = TypeVar("T")
# Work that has gone on for this long gives way to other work at its next pause.
TURN_SECONDS = 0.05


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

    def add(self, call_id: int, model: str, kind: Hashable, item: T, rows: int, first: bool = False) -> None:
        """Queue a request, last or `first` of its kind. Those of one kind may share a batch."""
        queue = self._models.setdefault(model, OrderedDict()).setdefault(kind, OrderedDict())
        queue[call_id] = item, rows
        if first:
            queue.move_to_end(call_id, last=False)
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


def past_deadline() -> DeadlineExceeded:
    return DeadlineExceeded("The deadline passed before the work was done: raise timeout_ms, or send less at once.")
