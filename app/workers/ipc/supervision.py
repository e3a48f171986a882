"""What a worker shares with its supervisor and the pool: its heartbeat, and its settings."""

import mmap
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass

from litesplit.workers.ipc.shared_memory import anonymous_file

_MAX_CALL_IDS = 2044
# How long past its allowance a worker may run before the supervisor kills it.
GRACE_SECONDS = 1.0
# A worker that has been in one turn for this long is not about to take another request.
_STALLED_SECONDS = 0.5


def new_heartbeat_file() -> int:
    return anonymous_file(8 * (_MAX_CALL_IDS + 4))


class Heartbeat:
    """Shared memory in which a worker records the calls that it is running, and when it is due to report again."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        # Typed views store a whole word at once, so another process never reads half of one.
        self._due = memoryview(self._memory)[:8].cast("d")
        self._turn_began = memoryview(self._memory)[8:16].cast("d")
        self._starts = memoryview(self._memory)[16:24].cast("Q")
        self._words = memoryview(self._memory)[24:].cast("Q")

    def beat(self, seconds: float) -> None:
        """Record progress. After so many seconds and `GRACE_SECONDS` without more, the worker counts as stuck."""
        self._due[0] = time.monotonic() + seconds + GRACE_SECONDS

    def set_running(self, call_ids: Sequence[int]) -> None:
        """Record the calls that the worker is running, which tell the pool what it was doing if it dies."""
        call_ids = call_ids[:_MAX_CALL_IDS]
        struct.pack_into(f"<{len(call_ids)}Q", self._memory, 32, *call_ids)
        self._turn_began[0] = time.monotonic()
        self._words[0] = len(call_ids)

    def count_start(self) -> None:
        self._starts[0] += 1

    @property
    def restarts(self) -> int:
        return max(self._starts[0] - 1, 0)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._due[0]

    @property
    def is_stalled(self) -> bool:
        """Whether the worker is in a long turn, perhaps for a call that nobody waits for any more."""
        return bool(self._words[0]) and time.monotonic() > self._turn_began[0] + _STALLED_SECONDS

    @property
    def call_ids(self) -> list[int]:
        return self._words[1 : 1 + self._words[0]].tolist()


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """A worker's settings and descriptors, which stay the same when its process is replaced."""

    name: str
    role: str
    device: str
    threads: int
    # How many workers share the device's memory.
    workers_on_device: int
    # To connect, send one end of a socket pair through this descriptor.
    connect_fd: int
    heartbeat_fd: int
    # The file in which an inference worker lists its open sequences.
    sequences_fd: int
    # How many inference workers share the machine's memory.
    workers_on_host: int = 1

    @property
    def descriptors(self) -> tuple[int, int]:
        return self.connect_fd, self.heartbeat_fd
