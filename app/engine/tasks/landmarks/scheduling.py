"""Advancing several inputs at once on threads, and giving their results in order and in bounded memory."""

import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Generic, Protocol, TypeVar

# How many more inputs than run at once may be done, and wait for an earlier one.
_INPUTS_AHEAD = 16
_PARTS_IN_MEMORY = 4


class Unfinished(Protocol):
    @property
    def is_done(self) -> bool: ...


U = TypeVar("U", bound=Unfinished)
T = TypeVar("T")


class _Spool(Generic[T]):
    """A queue that keeps all but its first few items in a temporary file."""

    def __init__(self) -> None:
        self._first: deque[T] = deque()
        self._file: IO[bytes] | None = None
        self._read_at = self._spilled = 0

    def __bool__(self) -> bool:
        return bool(self._first or self._spilled)

    def append(self, item: T) -> None:
        if not self._spilled and len(self._first) < _PARTS_IN_MEMORY:
            self._first.append(item)
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(0, 2)
        pickle.dump(item, self._file)
        self._spilled += 1

    def pop(self) -> T:
        if self._first:
            return self._first.popleft()
        assert self._file
        self._file.seek(self._read_at)
        item: T = pickle.load(self._file)
        self._read_at = self._file.tell()
        self._spilled -= 1
        if not self._spilled:
            self.close()
        return item

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        self._read_at = 0


@dataclass(slots=True, eq=False)
class _OpenInput(Generic[U, T]):
    given: U
    parts: _Spool[T] = field(default_factory=_Spool)
    is_running: bool = False


def in_order(
    inputs: Iterator[U], advance: Callable[[Sequence[U]], Sequence[T]], threads: int, batch_size: int = 1
) -> Iterator[tuple[U, T]]:
    """Each input's parts, before the next input's. `advance` gives one more part for each input of a batch."""
    # Twice as many as run, so that no thread waits for this one to hand it more.
    most_running = 2 * threads
    window = most_running * batch_size + _INPUTS_AHEAD
    opened: deque[_OpenInput[U, T]] = deque()
    running: dict[Future[Sequence[T]], Sequence[_OpenInput[U, T]]] = {}
    pool = ThreadPoolExecutor(threads, "landmarks")

    def start_next() -> bool:
        """Earlier inputs go first, so that few videos are open, and few results wait."""
        batch = list(islice((each for each in opened if not each.is_running and not each.given.is_done), batch_size))
        for given in islice(inputs, min(batch_size - len(batch), window - len(opened))):
            batch.append(_OpenInput(given))
            opened.append(batch[-1])
        for each in batch:
            each.is_running = True
        if batch:
            running[pool.submit(advance, [each.given for each in batch])] = batch
        return bool(batch)

    try:
        while True:
            for future in [future for future in running if future.done()]:
                for each, part in zip(running.pop(future), future.result(), strict=True):
                    each.parts.append(part)
                    each.is_running = False
            while opened and not (opened[0].parts or opened[0].is_running) and opened[0].given.is_done:
                opened.popleft()
            while len(running) < most_running and start_next():
                pass
            if not opened:
                return
            if opened[0].parts:
                yield opened[0].given, opened[0].parts.pop()
            else:
                wait(running, return_when=FIRST_COMPLETED)
    finally:
        pool.shutdown(cancel_futures=True)
        for each in opened:
            each.parts.close()
