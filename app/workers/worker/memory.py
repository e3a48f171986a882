"""How much memory a worker holds, and may take."""

import logging
import resource
import sys
from pathlib import Path

import psutil

from litesplit.config import GIB, MIB, Limits
from litesplit.system.memory import supplies

log = logging.getLogger(__name__)
# Libraries, and address space that thread stacks and allocators set aside but do not touch.
_OVERHEAD = 3 * GIB
# How much more of such address space may be set aside in a second.
_UNTOUCHED = 512 * MIB


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def limit_memory(limits: Limits, device: str, is_decoder: bool = False) -> None:
    """Have the operating system bound this process's memory, and end a decoder first, then a worker, if that runs out.

    Shapes that depend on a request's values cannot be checked beforehand.
    """
    if sys.platform == "linux":
        try:
            Path("/proc/self/oom_score_adj").write_text("1000" if is_decoder else "500")
        except OSError as error:
            log.warning("Cannot have the kernel end this worker before the server when memory runs out: %s", error)
    # Each crash would otherwise dump gigabytes into the working directory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # CUDA maps far more than it uses.
    if device == "cpu":
        _DATA_LIMIT.set(_ceiling(limits))


def follow_free_memory(limits: Limits) -> None:
    """Have an allocation fail if no memory is left to back it, since the kernel would otherwise end a process."""
    if sys.platform == "linux":
        free = max(min(supply.free for supply in supplies()), 0)
        _DATA_LIMIT.set(min(psutil.Process().memory_info().data + free + _UNTOUCHED, _ceiling(limits)))


def _ceiling(limits: Limits) -> int:
    return limits.worker_memory_bytes + limits.max_model_memory_bytes + _OVERHEAD


class _DataLimit:
    """The limit on this process's data, which never passes one that it was started with or is given from outside."""

    def __init__(self) -> None:
        self._outer = resource.RLIM_INFINITY
        self._last_set: int | None = None

    def set(self, size: int) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft != self._last_set:
            self._outer = soft
        size = min(each for each in (size, self._outer, hard) if each != resource.RLIM_INFINITY)
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (size, hard))
            self._last_set = size
        except (ValueError, OverflowError) as error:
            log.warning("Cannot limit this worker's memory to %d bytes: %s", size, error)


_DATA_LIMIT = _DataLimit()
