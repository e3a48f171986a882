"""Replacing a user's file whole, so that it keeps its permissions, its owner and the links to it."""

import errno
import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

_ACCESS_LIST = "system.posix_acl_access"


def write_files(files: Mapping[Path, bytes | IO[bytes]]) -> None:
    """Write the files so that each is whole, and the last is there only beside the others of this call."""
    with ExitStack() as stack:
        # The stack puts them in place in the opposite order.
        for path, content in reversed(list(files.items())):
            file = stack.enter_context(replacing(path))
            if isinstance(content, bytes):
                file.write(content)
            else:
                content.seek(0)
                shutil.copyfileobj(content, file)
            file.flush()
        if len(files) > 1:
            _target(list(files)[-1]).unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block ends well, with the access of that file or of `like`.

    Its temporary name follows from its target's, so the next run takes up what a killed one left.
    """
    target = _target(path)
    temporary = target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.unfinished")
    try:
        old = (like or target).stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "It is a folder, pipe or device, not a regular file", str(path))
    # Whoever opens a file keeps that access, so it is always a new one, and starts as its owner's alone.
    mode = old.st_mode & stat.S_IRWXU if old else 0o666
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _copy_access(like or target, old, file.fileno())
            yield file
        temporary.replace(target)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _copy_access(path: Path, old: os.stat_result, descriptor: int) -> None:
    """Give the open file the owner, group, mode and access list of `path`, as far as this user may."""
    if sys.platform == "win32":
        return
    # Only root may give a file away, only a member may give it to a group, and some file systems have no owners.
    for owner in old.st_uid, -1:
        with suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
            break
    mode, new = stat.S_IMODE(old.st_mode), os.fstat(descriptor)
    if new.st_gid != old.st_gid:
        # Another group gets no more than everyone had.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if sys.platform == "linux":
        if new.st_gid == old.st_gid and _has_access_list(path):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))
        elif _has_access_list(descriptor):
            os.removexattr(descriptor, _ACCESS_LIST)
    if mode != stat.S_IMODE(new.st_mode):
        os.fchmod(descriptor, mode)


def _has_access_list(file: Path | int) -> bool:
    # Some file systems have no attributes to list.
    with suppress(OSError):
        return sys.platform == "linux" and _ACCESS_LIST in os.listxattr(file)
    return False
