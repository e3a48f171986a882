"""How many threads a process computes with, and how they wait."""

import os
from collections.abc import Iterator
from pathlib import Path

from litesplit.system.cgroups import cgroup_folders

# Turns that an idle OpenMP thread spins before it sleeps. On a busy host the default of 300,000 keeps the cores from
# the very thread that the others wait for.
_SPINS = 3000


def usable_cores(root: Path = Path("/")) -> int:
    """Those of the affinity mask, or as many whole ones as a container's CPU quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min([cores, *_quotas(root)]), 1)


def _quotas(root: Path) -> Iterator[int]:
    for version, folder in cgroup_folders("cpu", root):
        files = [folder / name for name in (["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"])]
        if os.access(files[0], os.R_OK):
            quota, period = " ".join(file.read_text() for file in files).split()
            # No limit is "max" in version 2, and -1 in version 1.
            if quota.isdecimal():
                yield int(quota) // int(period)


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
    """For a command that computes in its own process, before it imports torch. Gives the number in use."""
    threads = threads or default_threads()
    os.environ.update(thread_environment(threads))
    return threads
