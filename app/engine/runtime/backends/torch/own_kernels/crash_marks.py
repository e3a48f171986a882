"""Files that tell later processes which binary was being tried when a process ended.

A mark is locked for as long as its process lives, and removed once the device has finished. It holds one word:

faulted   the device reported an error
hung      the device had not finished after a few seconds
started   nothing is known, as when the process was killed. It takes two of these to blame the binary
"""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)
_STARTED, _HUNG, _FAULTED = "started", "hung", "faulted"
HUNG_SECONDS = 3.0
# The cause may have been the card or its driver.
KEPT_SECONDS = 7 * 24 * 3600


@dataclass
class CrashMarks:
    # None keeps no marks.
    folder: Path | None = None

    def blame(self, key: str) -> str | None:
        """What the binary did to an earlier process, if anything."""
        words = [word for _, word in self._abandoned(key)]
        if _FAULTED in words:
            return "faulted in an earlier process"
        if _HUNG in words:
            return "hung an earlier process"
        return "was running when two earlier processes ended" if len(words) > 1 else None

    @contextmanager
    def trying(self, key: str, synchronize: Callable[[], None]) -> Iterator[None]:
        """Mark the binary until the device has finished what is launched within."""
        # An earlier kernel's fault must not be laid on this one.
        synchronize()
        if not (created := self._create(key)):
            yield
            return
        path, file = created
        watchdog = threading.Timer(HUNG_SECONDS, _write, (file, _HUNG))
        watchdog.daemon = True
        watchdog.start()
        with file:
            try:
                yield
            finally:
                has_faulted = False
                try:
                    synchronize()
                except RuntimeError:
                    has_faulted = True
                    raise
                finally:
                    watchdog.cancel()
                    watchdog.join()
                    if has_faulted:
                        _write(file, _FAULTED)
                    else:
                        self._clear(key, path)

    def _create(self, key: str) -> tuple[Path, IO[bytes]] | None:
        if not self.folder or os.name != "posix":
            return None
        import fcntl

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(prefix=f"{key}.", dir=self.folder)
            file = os.fdopen(descriptor, "wb", buffering=0)
            # Locked while it is still empty, so that no reader takes it for an abandoned one.
            fcntl.flock(file, fcntl.LOCK_EX)
            _write(file, _STARTED)
        except OSError as error:
            log.warning("A kernel that ends this process will be tried again, as no mark can be written: %s", error)
            self.folder = None
            return None
        return Path(name), file

    def _clear(self, key: str, own: Path) -> None:
        """Remove this process's mark, and those of processes that were only killed."""
        for path in own, *(path for path, word in self._abandoned(key) if word == _STARTED):
            path.unlink(missing_ok=True)

    def _abandoned(self, key: str) -> Iterator[tuple[Path, str]]:
        """The binary's recent marks whose process has let go of them, each with its word."""
        for path in self.folder.glob(f"{key}.*") if self.folder else ():
            import fcntl

            # Its process is still trying the binary, has just removed the mark, or is another user's.
            with suppress(BlockingIOError, FileNotFoundError, PermissionError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                word = file.read().decode(errors="replace")
                if time.time() - path.stat().st_mtime > KEPT_SECONDS:
                    path.unlink()
                elif word in (_STARTED, _HUNG, _FAULTED):
                    yield path, word


def _write(file: IO[bytes], word: str) -> None:
    file.seek(0)
    file.write(word.encode())
    file.truncate()
