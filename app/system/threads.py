"""How many processes and threads suit the cores, and how threads wait."""

import os
from pathlib import Path

from litesplit.system.cgroups import core_limits
from litesplit.system.memory import supplies

# Turns that an idle OpenMP thread spins before it sleeps. On a busy host the default of 300,000 keeps the cores from
# the very thread that the others wait for.
_SPINS = 3000
# An idle helper takes about a tenth of this.
_BYTES_FOR_A_CORE = 768 << 20
_MAX_CORES = 64


def usable_cores(root: Path = Path("/")) -> int:
    """How many cores this process may use, under its affinity mask and its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min([cores, *core_limits(root)]), 1)


def default_processes(cores_each: int = 1) -> int:
    """How many helper processes of one kind to start: one for so many cores, as far as memory allows."""
    memory = min(supply.total for supply in supplies())
    return max(min(usable_cores(), _MAX_CORES, memory // _BYTES_FOR_A_CORE) // cores_each, 1)


def default_threads(workers: int = 1) -> int:
    """Each worker's share of the cores, and at most what OMP_NUM_THREADS says."""
    share = max(usable_cores() // max(workers, 1), 1)
    # OpenMP takes a list, with a number for each level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(share, int(asked)) if asked.isdecimal() and int(asked) else share


def thread_environment(threads: int) -> dict[str, str]:
    """The variables that torch's and NumPy's libraries read as they are loaded."""
    counts = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    return counts if is_chosen else counts | {"GOMP_SPINCOUNT": str(_SPINS)}


def use_threads(threads: int | None) -> int:
    """Set and return the thread count of a command that computes in its own process. Call it before importing torch."""
    threads = threads or default_threads()
    os.environ.update(thread_environment(threads))
    return threads
