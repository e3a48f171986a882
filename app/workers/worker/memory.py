"""How much memory a worker holds, and may take."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

from litesplit.config import GIB, Limits

# Libraries, and address space that thread stacks and allocators set aside but do not touch.
_OVERHEAD = 3 * GIB


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def confine(limits: Limits, device: str) -> None:
    """Shapes that come of a request's values are known to no check beforehand, so the kernel must refuse them."""
    with suppress(OSError):
        # When the machine runs out, a worker goes before the server does.
        Path("/proc/self/oom_score_adj").write_text("500")
    # Each crash would otherwise dump gigabytes into the working directory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # CUDA maps far more than it uses.
    if device == "cpu":
        ceiling = limits.worker_memory_bytes + limits.max_model_memory_bytes + _OVERHEAD
        with suppress(ValueError, OverflowError):
            resource.setrlimit(resource.RLIMIT_DATA, (ceiling, resource.getrlimit(resource.RLIMIT_DATA)[1]))
