"""A bundle's predictions within one process: many inputs at once on threads, and their results in order."""

import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO, Generic, TypeVar

from litesplit.engine.tasks.landmarks.members import Members
from litesplit.engine.tasks.landmarks.streams import InputStream, advanced
from litesplit.engine.tasks.predictions import Prediction

K = TypeVar("K")
T = TypeVar("T")
# Beyond so many, threads only wait for Python's lock.
_MAX_LANES = 8
# How many more inputs than run at once may be done, and wait for an earlier one.
_INPUTS_AHEAD = 16
_PARTS_IN_MEMORY = 4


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
class _OpenInput(Generic[K, T]):
    key: K
    stream: InputStream
    parts: _Spool[T] = field(default_factory=_Spool)
    is_running: bool = False


class LandmarkPredictor:
    def __init__(self, members: Members, threads: int, batch_size: int | None = None) -> None:
        self.members = members
        self._threads = threads
        self._batch_size = batch_size or members.batch_size

    def run(
        self, inputs: Iterable[tuple[K, InputStream]], finish: Callable[[K, list[Prediction], bool], T]
    ) -> Iterator[tuple[K, T]]:
        """Each input's results in parts, in order, as `finish` makes them in any thread. It is told of the last."""
        inputs = iter(inputs)
        first = list(islice(inputs, 2))
        if len(first) > 1:
            yield from self._run_many(chain(first, inputs), finish)
            return
        for key, stream in first:
            while not stream.is_done:
                yield key, self._advance([_OpenInput(key, stream)], finish, self._threads)[0]

    def _advance(self, group: Sequence[_OpenInput[K, T]], finish: Callable[..., T], threads: int) -> list[T]:
        found = self.members.answer(advanced([each.stream for each in group]), threads)
        return [finish(each.key, own, each.stream.is_done) for each, own in zip(group, found, strict=True)]

    def _run_many(self, inputs: Iterator[tuple[K, InputStream]], finish: Callable[..., T]) -> Iterator[tuple[K, T]]:
        lanes = min(self._threads, _MAX_LANES)
        # Twice as many as run, so that no thread waits for this one to hand it more.
        most_running = 2 * lanes
        window = most_running * self._batch_size + _INPUTS_AHEAD
        opened: deque[_OpenInput[K, T]] = deque()
        running: dict[Future[list[T]], Sequence[_OpenInput[K, T]]] = {}
        pool = ThreadPoolExecutor(lanes, "landmarks")

        def start_next() -> bool:
            """Earlier inputs go first, so that few videos are open, and few results wait."""
            idle = (each for each in opened if not each.is_running and not each.stream.is_done)
            group = list(islice(idle, self._batch_size))
            for key, stream in islice(inputs, min(self._batch_size - len(group), window - len(opened))):
                group.append(_OpenInput(key, stream))
                opened.append(group[-1])
            for each in group:
                each.is_running = True
            if group:
                running[pool.submit(self._advance, group, finish, self._threads // lanes)] = group
            return bool(group)

        try:
            while True:
                for future in [future for future in running if future.done()]:
                    for each, part in zip(running.pop(future), future.result(), strict=True):
                        each.parts.append(part)
                        each.is_running = False
                while opened and not (opened[0].parts or opened[0].is_running) and opened[0].stream.is_done:
                    opened.popleft()
                while len(running) < most_running and start_next():
                    pass
                if not opened:
                    return
                if opened[0].parts:
                    yield opened[0].key, opened[0].parts.pop()
                else:
                    wait(running, return_when=FIRST_COMPLETED)
        finally:
            pool.shutdown(cancel_futures=True)
            for each in opened:
                each.parts.close()
