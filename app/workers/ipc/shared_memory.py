"""Memory that processes share. None of it has a name, so none outlives them or is open to another user."""

import mmap
import os
import tempfile
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from litesplit.engine.tflite.dtypes import Array, Shape

_ALIGNMENT = 64
ARENA_BYTES = 64 << 20
# The most that an event loop copies at once, and so the largest slot.
STEP_BYTES = 16 << 20
# A smaller array costs less within its message.
SHARED_FROM_BYTES = 1 << 14


def anonymous_file(size: int = 0) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("litesplit")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def write_to_memory_file(memory: int, buffers: Sequence[tuple[int, memoryview]]) -> Iterator[bool]:
    """Copy each buffer to its offset in a file, and yield True after each `STEP_BYTES` or so."""
    copied = 0
    for offset, buffer in buffers:
        while buffer:
            if copied >= STEP_BYTES:
                copied = 0
                yield True
            written = os.pwrite(memory, buffer[:STEP_BYTES], offset)
            buffer = buffer[written:]
            offset += written
            copied += written


def map_memory_file(memory: int, populate: bool = False) -> Array:
    """Map a file as bytes, and close its descriptor. The mapping lasts as long as any view of the array."""
    try:
        flags = mmap.MAP_SHARED | populate * getattr(mmap, "MAP_POPULATE", 0)
        return np.frombuffer(mmap.mmap(memory, 0, flags=flags), np.uint8)
    finally:
        os.close(memory)


def offset_in(memory: Array, array: Array) -> int | None:
    """Where in the memory the array lies, if it does so as one run of bytes."""
    if not array.flags.c_contiguous or not np.may_share_memory(memory, array):
        return None
    offset: int = array.__array_interface__["data"][0] - memory.__array_interface__["data"][0]
    return offset


class Arena:
    """Memory that one process owns and all its workers map, and from which it lends them slots.

    A slot is an array, and is free again only once no view of it is left in this process. A link keeps one for each
    slot that it has lent, until the worker has answered or ended. If this process ends, its arena is never used again.
    """

    def __init__(self, size: int = ARENA_BYTES) -> None:
        self.descriptor = anonymous_file(size)
        self._mapping = mmap.mmap(self.descriptor, 0)
        self.memory = np.frombuffer(self._mapping, np.uint8)
        # The start and end of each free range, in order.
        self._free = [(0, size)]
        self._slots: dict[int, weakref.ref[Array]] = {}
        # Any thread may drop a slot's last view, so its range waits here for the next allocation.
        self._dropped: deque[tuple[int, int]] = deque()

    def allocate(self, size: int) -> tuple[int, Array] | None:
        """The offset and bytes of a slot, or None if there is no room. The lowest is likeliest to be in the caches."""
        while self._dropped:
            self._release(*self._dropped.popleft())
        size = aligned(size)
        position = next((n for n, (start, end) in enumerate(self._free) if end - start >= size), None)
        if position is None or not 0 < size <= STEP_BYTES:
            return None
        start, end = self._free[position]
        self._free[position : position + 1] = [(start + size, end)] if start + size < end else []
        # An array over the mapping itself, since NumPy has the views of a slice refer past it, to the whole.
        slot = np.frombuffer(self._mapping, np.uint8, size, start)
        dropped = self._dropped
        self._slots[start] = weakref.ref(slot, lambda _: dropped.append((start, start + size)))
        return start, slot

    def _release(self, start: int, end: int) -> None:
        del self._slots[start]
        first = last = bisect(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]

    def slot_at(self, offset: int) -> Array:
        """The slot that starts there. Raises `LookupError` unless it is in use."""
        if (slot := self._slots[offset]()) is None:
            raise LookupError(f"The slot at {offset} is free")
        return slot

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """An array to fill, which lies in a slot if that will spare copying it to a worker."""
        size = prod(shape) * dtype.itemsize
        found = self.allocate(size) if size >= SHARED_FROM_BYTES and dtype.kind not in "OS" else None
        return np.ndarray(shape, dtype, found[1]) if found else np.empty(shape, dtype)


@cache
def own_arena() -> Arena:
    """This process's arena. Only the pages that have been used take memory, unless a GPU's worker pins it."""
    return Arena()
