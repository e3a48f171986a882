"""Numbers that every HTTP process of a server can read. Each process counts in its own slab of shared memory."""

import logging
import mmap
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, MutableSequence
from typing import cast

from litesplit.workers.ipc.shared_memory import anonymous_file

log = logging.getLogger(__name__)
WIDTH = 20
_KEY_BYTES = 96
_ENTRY_BYTES = _KEY_BYTES + 8 * WIDTH
# Only the pages that are written take memory.
_SLAB_BYTES = _ENTRY_BYTES << 16
# A slab's header has its count of entries, and a flag that some of them have been cleared.
_COUNT, _HAS_CLEARED = 0, 1
Numbers = MutableSequence[float]


def new_counters(processes: int) -> int:
    """The descriptor of new shared memory for the counters of that many processes."""
    memory = anonymous_file()
    os.ftruncate(memory, mmap.PAGESIZE + processes * _SLAB_BYTES)
    return memory


class Counters:
    def __init__(self, memory: int, process: int) -> None:
        view = memoryview(mmap.mmap(memory, 0))
        self._generation = view[:8].cast("Q")
        self._slabs = [view[start : start + _SLAB_BYTES] for start in range(mmap.PAGESIZE, len(view), _SLAB_BYTES)]
        self._slab = self._slabs[process]
        self._header = _header(self._slab)
        # A process that replaces another goes on from its counts.
        self._local = {
            key: _numbers(self._slab, start) for start in _starts(self._slab) if (key := _key(self._slab, start))
        }
        self._permanent: set[str] = set()
        self._free = [start for start in _starts(self._slab) if not _key(self._slab, start)]
        self._is_full = False

    @property
    def generation(self) -> int:
        """A number that changes whenever one of the processes changes the store."""
        return self._generation[0]

    def next_generation(self) -> None:
        self._generation[0] = secrets.randbits(64)

    def local(self, key: str) -> Numbers:
        """This process's `WIDTH` numbers under the key, to be changed in place at once, and not to be kept."""
        if key not in self._local:
            if (start := self._free_start()) is None:
                if not self._is_full:
                    log.warning("The metrics have no room for more series, and leave out new ones such as %r", key)
                self._is_full = True
                return [0.0] * WIDTH
            _write_key(self._slab, start, key)
            self._local[key] = _numbers(self._slab, start)
        return self._local[key]

    def permanent(self, key: str) -> Numbers:
        """This process's numbers under the key, which the caller may keep, since their room is never reused."""
        self._permanent.add(key)
        return self.local(key)

    def _free_start(self) -> int | None:
        """Where a new entry can lie: in the place of one that was cleared, or else after the last."""
        if self._header[_HAS_CLEARED]:
            self._header[_HAS_CLEARED] = 0
            for start in _starts(self._slab):
                key = _key(self._slab, start)
                if key and key not in self._permanent and not any(self._local[key]):
                    del self._local[key]
                    _write_key(self._slab, start, "")
                    self._free.append(start)
        if self._free:
            return self._free.pop()
        if (start := (self._header[_COUNT] + 1) * _ENTRY_BYTES) == _SLAB_BYTES:
            return None
        self._header[_COUNT] += 1
        return start

    def clear(self, is_unwanted: Callable[[str], bool]) -> None:
        """Zero the numbers of those keys in every process, which may then use their room for others."""
        for slab in self._slabs:
            for start in _starts(slab):
                if is_unwanted(_key(slab, start)):
                    slab[start + _KEY_BYTES : start + _ENTRY_BYTES] = bytes(8 * WIDTH)
                    _header(slab)[_HAS_CLEARED] = 1

    def all_processes(self) -> dict[str, list[list[float]]]:
        """The numbers of every process that has any but zeros, by key."""
        rows = defaultdict(list)
        for slab in self._slabs:
            for start in _starts(slab):
                # An entry's key is whole before its numbers leave zero, so they are read first.
                if any(numbers := list(_numbers(slab, start))):
                    rows[_key(slab, start)].append(numbers)
        return rows


def _header(slab: memoryview) -> memoryview:
    return slab[:16].cast("Q")


def _starts(slab: memoryview) -> range:
    return range(_ENTRY_BYTES, (_header(slab)[_COUNT] + 1) * _ENTRY_BYTES, _ENTRY_BYTES)


def _key(slab: memoryview, start: int) -> str:
    """An entry's key, which is empty if the entry is free."""
    return str(slab[start : start + _KEY_BYTES], "ascii").rstrip(" \0")


def _write_key(slab: memoryview, start: int, key: str) -> None:
    slab[start : start + _KEY_BYTES] = key.encode().ljust(_KEY_BYTES)


def _numbers(slab: memoryview, start: int) -> Numbers:
    return cast(Numbers, slab[start + _KEY_BYTES : start + _ENTRY_BYTES].cast("d"))
