"""The folder of compiled code that the workers of a machine share, and the bound on its size.

<key>.compiled   a compiled function
inductor/        torch's own cache
compiling-*/     the output of a compile that is under way, or was killed

A compile holds a shared lock on the folder and pruning holds an exclusive one, so no compile loses a file.
"""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)
_SCRATCH_PREFIX = "compiling-"
# Workers load without the lock, so what was used this recently is never removed.
_IN_USE_SECONDS = 60


class _Entry(NamedTuple):
    """Files that are removed together."""

    last_used: float
    size: int
    files: list[Path]


@dataclass(frozen=True)
class CompileCache:
    folder: Path
    max_bytes: int

    @property
    def inductor_folder(self) -> Path:
        return self.folder / "inductor"

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.compiled"

    def find(self, key: str) -> Path | None:
        """The compiled function's file, which now counts as just used, or None if there is none."""
        path = self.path(key)
        try:
            os.utime(path)
        except OSError:
            # A read-only cache still serves.
            return path if path.exists() else None
        return path

    @contextmanager
    def adding(self, key: str) -> Iterator[Path]:
        """Give a path to compile into. Afterwards, move that file into the cache, and prune what is older."""
        started = time.time()
        try:
            with (
                self._locked(fcntl.LOCK_SH),
                tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=self.folder) as scratch,
            ):
                yield (output := Path(scratch) / self.path(key).name)
                output.replace(self.path(key))
        finally:
            self.prune(wait=True, keep_since=started)

    def prune(self, wait: bool, keep_since: float | None = None) -> None:
        """Remove the least recently used entries until the rest fit, apart from those used since `keep_since`.

        While a compile is under way this waits for it or, without `wait`, leaves the pruning to it.
        """
        try:
            if sum(entry.size for entry in self._entries()) > self.max_bytes:
                with self._locked(fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB):
                    self._remove_oldest(min(keep_since or time.time(), time.time() - _IN_USE_SECONDS))
        except BlockingIOError:
            log.info("The compile cache is full, and will be pruned after the compile that is under way")
        except OSError as error:
            log.warning("Cannot prune the compile cache %s: %s", self.folder, error)

    def _remove_oldest(self, keep_since: float) -> None:
        entries = sorted(self._entries())
        excess = sum(entry.size for entry in entries) - self.max_bytes
        for entry in entries:
            # A worker may have used it since it was listed.
            if excess <= 0 or _entry(entry.files).last_used >= keep_since:
                continue
            for file in entry.files:
                file.unlink(missing_ok=True)
            excess -= entry.size
            folder = entry.files[0].parent
            while folder not in (self.folder, self.inductor_folder) and not any(folder.iterdir()):
                folder.rmdir()
                folder = folder.parent

    def _entries(self) -> Iterator[_Entry]:
        yield from (_entry([file]) for file in self.folder.glob("*.compiled"))
        for top in self.inductor_folder, *self.folder.glob(f"{_SCRATCH_PREFIX}*"):
            # The files in one of inductor's folders refer to each other, as a Triton kernel's do.
            for folder, _, names in os.walk(top):
                if names:
                    yield _entry([Path(folder, name) for name in names])

    @contextmanager
    def _locked(self, operation: int) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, operation)
            yield
        finally:
            os.close(descriptor)


def _entry(files: list[Path]) -> _Entry:
    last_used, size = 0.0, 0
    for file in files:
        # Compiles rename and remove their temporary files at any time.
        with suppress(FileNotFoundError):
            status = file.lstat()
            last_used = max(last_used, status.st_atime, status.st_mtime)
            size += status.st_size
    return _Entry(last_used, size, files)
