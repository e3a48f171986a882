"""The limits that control groups put on this process, as a container's do, in both versions of Linux's interface."""

import os
from collections.abc import Iterator
from pathlib import Path

# By version: the files of the limit and of the usage, and the parts of the usage that the kernel can drop.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}


def core_limits(root: Path) -> Iterator[int]:
    """For each CPU quota, the number of whole cores that it pays for."""
    for version, folder in _folders("cpu", root):
        files = [folder / name for name in (["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"])]
        if os.access(files[0], os.R_OK):
            quota, period = " ".join(file.read_text() for file in files).split()
            # No limit is "max" in version 2, and -1 in version 1.
            if quota.isdecimal():
                yield int(quota) // int(period)


def memory_limits(root: Path, below: int) -> Iterator[tuple[str, int, int]]:
    """For each memory limit below so many bytes: its file's name, its bytes, and the bytes in use."""
    for version, folder in _folders("memory", root):
        limit_file, usage_file, droppable = _MEMORY_FILES[version]
        if not all(os.access(folder / name, os.R_OK) for name in (limit_file, usage_file)):
            continue
        # No limit is "max" in version 2, and a huge number in version 1.
        if (limit := (folder / limit_file).read_text().strip()).isdecimal() and int(limit) < below:
            lines = stat.read_text().splitlines() if os.access(stat := folder / "memory.stat", os.R_OK) else []
            cached = sum(int(value) for name, value in map(str.split, lines) if name in droppable)
            yield limit_file, int(limit), int((folder / usage_file).read_text()) - cached


def _folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's group and of all above it. In a container its own is the top one."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, mount = (1, controller) if controllers else (2, "")
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                yield version, root / "sys/fs/cgroup" / mount / folder
