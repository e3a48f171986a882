"""Shared memory in which a worker records the calls that it is running, and when it is due to report again."""

import mmap
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from litesplit.workers.ipc.shared_memory import anonymous_file

_MAX_CALL_IDS = 2045
# How long past a deadline a worker may run before the supervisor kills it.
GRACE_SECONDS = 1.0


def new_heartbeat_file() -> int:
    return anonymous_file(8 * (_MAX_CALL_IDS + 3))


class Heartbeat:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        # Typed views store a whole word at once, so another process never reads half of one.
        self._due = memoryview(self._memory)[:8].cast("d")
        self._words = memoryview(self._memory)[16:].cast("Q")
        self._starts = memoryview(self._memory)[8:16].cast("Q")

    def set_deadline(self, due: float) -> None:
        """Set the time at which, after `GRACE_SECONDS`, the supervisor takes the worker for stuck."""
        self._due[0] = due + GRACE_SECONDS

    def set_running(self, call_ids: Sequence[int]) -> None:
        """Record the calls that the worker is running, which tell the pool what it was doing if it dies."""
        call_ids = call_ids[:_MAX_CALL_IDS]
        struct.pack_into(f"<{len(call_ids)}Q", self._memory, 24, *call_ids)
        self._words[0] = len(call_ids)

    @contextmanager
    def extended(self, seconds: float) -> Iterator[None]:
        """Allow the block this many seconds, and put the current deadline off by the time that it takes."""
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
    def call_ids(self) -> list[int]:
        return self._words[1 : 1 + self._words[0]].tolist()
