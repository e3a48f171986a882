"""Numbers that every HTTP process of a server can read. Each process writes only its own slab of shared memory."""

import logging
import mmap
import os
import secrets
from collections import defaultdict
from collections.abc import MutableSequence
from typing import cast

from litesplit.workers.ipc.shared_memory import anonymous_file

log = logging.getLogger(__name__)
WIDTH = 20
_KEY_BYTES = 96
_ENTRY_BYTES = _KEY_BYTES + 8 * WIDTH
# Only the pages that are written take memory.
_SLAB_BYTES = _ENTRY_BYTES << 16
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
        # A process that replaces another goes on from its counts.
        self._local = _entries(self._slab)
        self._is_full = False

    @property
    def generation(self) -> int:
        """A number that changes whenever one of the processes changes the store."""
        return self._generation[0]

    def next_generation(self) -> None:
        self._generation[0] = secrets.randbits(64)

    def local(self, key: str) -> Numbers:
        """This process's `WIDTH` numbers under the key, to be changed in place."""
        if key not in self._local:
            start = (len(self._local) + 1) * _ENTRY_BYTES
            if start == _SLAB_BYTES:
                if not self._is_full:
                    log.warning("The metrics have no room for more series, and leave out new ones such as %r", key)
                self._is_full = True
                return [0.0] * WIDTH
            self._slab[start : start + _KEY_BYTES] = key.encode().ljust(_KEY_BYTES)
            self._local[key] = _numbers(self._slab, start)
            # The count of entries is written last, so that no reader sees half a key.
            self._slab[:8].cast("Q")[0] = len(self._local)
        return self._local[key]

    def all_processes(self) -> dict[str, list[list[float]]]:
        """The numbers of every process that has any, by key."""
        rows = defaultdict(list)
        for slab in self._slabs:
            for key, numbers in _entries(slab).items():
                rows[key].append(list(numbers))
        return rows


def _numbers(slab: memoryview, start: int) -> Numbers:
    return cast(Numbers, slab[start + _KEY_BYTES : start + _ENTRY_BYTES].cast("d"))


def _entries(slab: memoryview) -> dict[str, Numbers]:
    starts = range(_ENTRY_BYTES, (slab[:8].cast("Q")[0] + 1) * _ENTRY_BYTES, _ENTRY_BYTES)
    return {str(slab[start : start + _KEY_BYTES], "ascii").rstrip(): _numbers(slab, start) for start in starts}
