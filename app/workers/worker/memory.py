"""How much memory a worker holds, and may take."""

import logging
import resource
import sys
from pathlib import Path

import psutil

from litesplit.config import GIB, Limits

log = logging.getLogger(__name__)
# Libraries, and address space that thread stacks and allocators set aside but do not touch.
_OVERHEAD = 3 * GIB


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
        ceiling = limits.worker_memory_bytes + limits.max_model_memory_bytes + _OVERHEAD
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (ceiling, resource.getrlimit(resource.RLIMIT_DATA)[1]))
        except (ValueError, OverflowError) as error:
            log.warning("Cannot limit this worker's memory to %d bytes: %s", ceiling, error)
