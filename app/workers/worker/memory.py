"""How much memory a worker holds, and may take."""

import logging
import resource
import sys
from pathlib import Path

import psutil

from litesplit.config import GIB, MIB, Limits
from litesplit.memory import supplies

log = logging.getLogger(__name__)
# Libraries, and address space that thread stacks and allocators set aside but do not touch.
_OVERHEAD = 3 * GIB
# How much more of such address space may be set aside in a second.
_UNTOUCHED = 512 * MIB
_INHERITED_DATA_LIMITS = resource.getrlimit(resource.RLIMIT_DATA)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def limit_memory(limits: Limits, device: str) -> None:
    """Have the operating system bound this process's memory.

    Shapes that depend on a request's values cannot be checked beforehand.
    """
    if sys.platform == "linux":
        try:
            Path("/proc/self/oom_score_adj").write_text("500")
        except OSError as error:
            log.warning("Cannot have the kernel end this worker before the server when memory runs out: %s", error)
    # Each crash would otherwise dump gigabytes into the working directory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # CUDA maps far more than it uses.
    if device == "cpu":
        _limit_data(_ceiling(limits))


def follow_free_memory(limits: Limits) -> None:
    """Have an allocation fail if no memory is left to back it, since the kernel would otherwise end a process."""
    if sys.platform == "linux":
        free = max(min(supply.free for supply in supplies()), 0)
        _limit_data(min(psutil.Process().memory_info().data + free + _UNTOUCHED, _ceiling(limits)))


def _ceiling(limits: Limits) -> int:
    return limits.worker_memory_bytes + limits.max_model_memory_bytes + _OVERHEAD


def _limit_data(size: int) -> None:
    """Set the limit on this process's data, but never above the one that it was started with."""
    soft, hard = _INHERITED_DATA_LIMITS
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (size if soft == resource.RLIM_INFINITY else min(size, soft), hard))
    except (ValueError, OverflowError) as error:
        log.warning("Cannot limit this worker's memory to %d bytes: %s", size, error)
