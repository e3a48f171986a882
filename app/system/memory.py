"""How much more memory this process may take, under the machine's, its container's and its own limits."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from pathlib import Path
from typing import NamedTuple

import psutil

from litesplit.config import MIB, Limits
from litesplit.errors import OutOfMemory
from litesplit.system.cgroups import memory_limits

# Needs up to this are never refused, and cost no measuring.
NEGLIGIBLE_BYTES = MIB
_USABLE_SHARE = 0.9
# Of a limit that workers share, the rest is left to the HTTP processes and to uploads.
_WORKERS_SHARE = 0.8
_FRESH_SECONDS = 1.0
# A large need is judged by a newer measurement, whose cost is small beside a run that takes so much.
_LARGE_BYTES = 128 * MIB
_FRESH_SECONDS_IF_LARGE = 0.1
# Frees memory in stages, the cheapest first, and yields after each.
Reclaim = Callable[[], Iterable[object]]


class Supply(NamedTuple):
    """Memory that this process shares with others: the machine's, or a container's."""

    name: str
    total: int
    free: int


class Room(NamedTuple):
    """The bytes that this process may take under the tightest limit."""

    now: int
    # Once it has freed what it has come to hold.
    at_most: int
    limit: str


def supplies(root: Path = Path("/")) -> Iterator[Supply]:
    machine = psutil.virtual_memory()
    yield Supply("the machine's memory", machine.total, machine.available)
    for file, limit, used in memory_limits(root, below=machine.total):
        yield Supply(f"the container's memory limit (cgroup {file})", limit, limit - used)


def _left_under_own_limits(process: psutil.Process) -> list[tuple[int, str]]:
    left: list[tuple[int, str]] = []
    if sys.platform == "linux":
        used = process.memory_info()
        for name, taken in ("RLIMIT_AS", used.vms), ("RLIMIT_DATA", used.data):
            if (limit := process.rlimit(getattr(psutil, name))[0]) != psutil.RLIM_INFINITY:
                left.append((limit - taken, f"the process's limit {name}"))
    return left


def _private_bytes(process: psutil.Process) -> int:
    used = process.memory_info()
    return int(used.rss - getattr(used, "shared", 0))


def inputs_of(shapes: Sequence[Sequence[int]]) -> str:
    """The words with which an error names inputs of these shapes."""
    return f"Inputs of the shapes {[list(shape) for shape in shapes[:8]]}"


def check_sample_limit(needed: int, subject: str, limits: Limits) -> None:
    """Raise `OutOfMemory` if one sample needs more than the limit that is set for it."""
    if needed > limits.max_model_memory_bytes:
        raise OutOfMemory(
            f"{subject} would need about {needed:,} bytes, past {limits.named('max_model_memory_bytes')}: "
            "send smaller ones, or raise the limit."
        )


class ProcessMemory:
    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root
        self.workers = 1
        self.reclaim: Reclaim | None = None
        self._idle_bytes = inf
        self._room = Room(0, 0, "")
        self._measured_at = -inf

    def begin_serving(self, workers: int, reclaim: Reclaim) -> None:
        """Share memory between so many workers from now on. Call it while idle. `reclaim` may run at any time."""
        self.workers = workers
        self.reclaim = reclaim
        self.measure()

    def measure(self) -> Room:
        process = psutil.Process()
        own = _private_bytes(process)
        self._idle_bytes = min(self._idle_bytes, own)
        left = [(self._share_of(supply, own), supply.name) for supply in supplies(self.root)]
        free, limit = min([*left, *_left_under_own_limits(process)])
        now = max(int(_USABLE_SHARE * free), 0)
        self._room = Room(now, now + own - int(self._idle_bytes), limit)
        self._measured_at = time.monotonic()
        return self._room

    def _share_of(self, supply: Supply, own: int) -> int:
        """What this process can take while each of the other workers takes as much."""
        unused_share = int(_WORKERS_SHARE * supply.total / self.workers) - own
        return min(supply.free, max(unused_share, supply.free // self.workers))

    @property
    def recent(self) -> Room:
        return self._no_older_than(_FRESH_SECONDS)

    def _no_older_than(self, seconds: float) -> Room:
        return self._room if time.monotonic() < self._measured_at + seconds else self.measure()

    def is_ample_for(self, needed: int) -> bool:
        """Whether so many bytes fit even if the last measurement is well off."""
        if needed <= NEGLIGIBLE_BYTES:
            return True
        room = self._no_older_than(_FRESH_SECONDS if needed < _LARGE_BYTES else _FRESH_SECONDS_IF_LARGE)
        return 4 * needed <= room.now

    def require(self, needed: int, subject: str, reclaim: Reclaim | None = None) -> None:
        """Raise `OutOfMemory` unless `subject` can have so many bytes.

        With no way to `reclaim` memory, what the process holds counts as free, since it may be by the time of use.
        """
        if self.is_ample_for(needed):
            return
        room = self.measure()
        reclaim = self.reclaim or reclaim
        if needed <= room.now or (needed <= room.at_most and not reclaim):
            return
        left = room.at_most
        for _ in reclaim() if reclaim and needed <= room.at_most else ():
            room = self.measure()
            if needed <= (left := room.now):
                return
        holder = "this process" if self.workers == 1 else f"each of the {self.workers} workers"
        raise OutOfMemory(
            f"{subject} would need about {needed:,} bytes, but {room.limit} leaves {left:,} for {holder}, whatever "
            f"{Limits.variable('max_model_memory_bytes')} allows: send less at once, or provide more memory."
        )


PROCESS_MEMORY = ProcessMemory()
