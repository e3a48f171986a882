"""Memory that two processes share. None of it has a name, so none outlives them or is open to another user."""

import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate

_ALIGNMENT = 64
_RING_BYTES = 4 << 20
STEP_BYTES = 16 << 20


def anonymous_file(size: int = 0) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("litesplit")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def _offsets(sizes: Sequence[int]) -> list[int]:
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def write_to_memory_file(memory: int, buffers: Sequence[memoryview]) -> Iterator[bool]:
    """Copy the buffers into an empty file, and yield True after each `STEP_BYTES` or so."""
    copied = 0
    for buffer, offset in zip(buffers, _offsets([len(buffer) for buffer in buffers]), strict=False):
        while buffer:
            if copied >= STEP_BYTES:
                copied = 0
                yield True
            written = os.pwrite(memory, buffer[:STEP_BYTES], offset)
            buffer = buffer[written:]
            offset += written
            copied += written


def map_memory_file(memory: int, sizes: Sequence[int]) -> list[memoryview]:
    """Map a file from `write_to_memory_file`, close its descriptor, and return its buffers."""
    try:
        view = memoryview(mmap.mmap(memory, 0, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)))
    finally:
        os.close(memory)
    return [view[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]


class Ring:
    """A ring buffer from one process to another. Copying through pages that stay mapped costs less than new ones."""

    def __init__(self, descriptor: int) -> None:
        whole = memoryview(mmap.mmap(descriptor, 0))
        # How far the reader has come. Like every position here, it counts on past the end of the ring.
        self._freed = whole[:8].cast("Q")
        self._data = whole[_ALIGNMENT:]
        self._written = self._restarted = 0

    @staticmethod
    def new_file() -> int:
        return anonymous_file(_ALIGNMENT + _RING_BYTES)

    def put(self, buffers: Sequence[memoryview]) -> int | None:
        """Copy the buffers into the ring and return their position, or None if it is full."""
        size = sum(map(len, buffers))
        start = self._written
        freed = self._freed[0]
        # An empty ring starts over, in memory that the caches still hold.
        if freed == start or start % _RING_BYTES + size > _RING_BYTES:
            start += -start % _RING_BYTES
        if freed == self._written:
            self._restarted = start
        if start + size - max(freed, self._restarted) > _RING_BYTES:
            return None
        self._written = start + size
        at = start % _RING_BYTES
        for buffer in buffers:
            self._data[at : at + len(buffer)] = buffer
            at += len(buffer)
        return start

    def take(self, start: int, sizes: Sequence[int]) -> list[bytearray]:
        """Copy out the buffers at that position, and free their space."""
        starts = accumulate(sizes, initial=start % _RING_BYTES)
        taken = [bytearray(self._data[at : at + size]) for at, size in zip(starts, sizes, strict=False)]
        self._freed[0] = start + sum(sizes)
        return taken
