"""The control groups that limit this process, as a container's do."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's group and of all above it. In a container its own is the top one."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, mount = (1, controller) if controllers else (2, "")
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                yield version, root / "sys/fs/cgroup" / mount / folder
