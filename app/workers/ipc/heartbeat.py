"""A page of shared memory in which a worker says what it is running, and by when it will be back."""

import mmap
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from litesplit.workers.ipc.shared_memory import anonymous_file

_MOST_TICKETS = 2045
# How long past a deadline a worker may take to come back by itself.
GRACE_SECONDS = 1.0


def new_page() -> int:
    return anonymous_file(8 * (_MOST_TICKETS + 3))


class Heartbeat:
    def __init__(self, page: int) -> None:
        self._page = mmap.mmap(page, 0)
        # Typed views store a whole word at once, so another process never reads half of one.
        self._due = memoryview(self._page)[:8].cast("d")
        self._words = memoryview(self._page)[16:].cast("Q")
        self._starts = memoryview(self._page)[8:16].cast("Q")

    def promise(self, due: float) -> None:
        self._due[0] = due + GRACE_SECONDS

    def running(self, tickets: Sequence[int]) -> None:
        tickets = tickets[:_MOST_TICKETS]
        struct.pack_into(f"<{len(tickets)}Q", self._page, 24, *tickets)
        self._words[0] = len(tickets)

    @contextmanager
    def extended(self, seconds: float) -> Iterator[None]:
        """The time that this takes is not held against the promise that stands."""
        due, start = self._due[0], time.monotonic()
        self._due[0] = max(due, start + seconds + GRACE_SECONDS)
        try:
            yield
        finally:
            self._due[0] = due + time.monotonic() - start

    def count_start(self) -> None:
        self._starts[0] += 1

    @property
    def restarts(self) -> int:
        return max(self._starts[0] - 1, 0)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._due[0]

    @property
    def tickets(self) -> list[int]:
        return self._words[1 : 1 + self._words[0]].tolist()
