"""A bundle's predictions within one process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

from litesplit.engine.tasks.landmarks.members import Members
from litesplit.engine.tasks.landmarks.scheduling import in_order
from litesplit.engine.tasks.landmarks.streams import InputStream, advanced
from litesplit.engine.tasks.predictions import Prediction

S = TypeVar("S", bound=InputStream)
T = TypeVar("T")
# Beyond so many, threads only wait for Python's lock.
_MAX_THREADS = 8


def predicted(
    members: Members,
    streams: Iterable[S],
    finish: Callable[[S, list[Prediction]], T],
    threads: int,
    batch_size: int | None = None,
) -> Iterator[tuple[S, T]]:
    """Each input's results in parts, in order, as `finish` makes them in any thread."""
    streams = iter(streams)
    first = list(islice(streams, 2))
    at_once = min(threads, _MAX_THREADS) if len(first) > 1 else 1

    def advance(batch: Sequence[S]) -> list[T]:
        return list(map(finish, batch, members.answer(advanced(batch), threads // at_once)))

    if len(first) > 1:
        yield from in_order(chain(first, streams), advance, at_once, batch_size or members.batch_size)
        return
    # A lone input has all the threads, and no others to wait for.
    for stream in first:
        while not stream.is_done:
            yield stream, advance([stream])[0]
