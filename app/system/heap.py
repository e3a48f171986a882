"""Tuning glibc's allocator, which by default hands large blocks back to the kernel and then faults them in again."""

import ctypes
import sys
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# A block from this size on is mapped by itself, outside the heap.
MAPPED_BYTES = 32 << 20
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def keep_freed_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, MAPPED_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def release_freed_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
