"""The inputs of a bulk run."""

import errno
import hashlib
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from litesplit.cli.bulk_tally import Fate
from litesplit.config import MIB
from litesplit.engine.requests import File, FileOnDisk
from litesplit.engine.tasks.kinds import START_BYTES, Kind, format_of, kind_of
from litesplit.errors import BadConfiguration
from litesplit.workers.read_ahead import InputFile

# Takes the name of what is skipped, how it counts, and why.
OnSkip = Callable[[str, Fate, str], None]
# A file with such a name is an input whatever it holds, so that a damaged one fails and is not just skipped.
_SUFFIXES = {
    Kind.IMAGE: ".jpg .jpeg .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm .avif .heic .heif",
    Kind.RECORDING: ".wav .flac .mp3 .ogg .opus .aif .aiff",
    Kind.ARRAY: ".npy .npz",
}
_STREAMED_BYTES = MIB
# Beside results, it holds their lock and what resuming needs.
OWN_FOLDER = ".litesplit"


class BulkFiles:
    """An input `photos/a/b.jpg` of the folder `photos` has the name `photos/a/b.jpg`, wherever that folder lies."""

    def __init__(
        self,
        roots: Sequence[Path],
        out: Path | None,
        kinds: Collection[Kind] = tuple(Kind),
        *,
        takes_text: bool = False,
        written: Path | None = None,
        longer_names: bool = False,
    ) -> None:
        """`out` is a folder and `written` a file that the command writes, which are no inputs.

        With `longer_names`, roots of one name are told apart by the folders above them. Otherwise they are refused.
        """
        self.out, self._written, self.roots = out and out.resolve(), written and written.resolve(), dict[str, Path]()
        self._kinds, self._takes_text = kinds, takes_text
        self._suffixes = {suffix for kind in kinds for suffix in _SUFFIXES[kind].split()}
        paths = list(dict.fromkeys(Path(os.path.abspath(root)) for root in roots))  # noqa: PTH100
        for root, name in zip(paths, _distinct_names(paths) if longer_names else (x.name for x in paths), strict=True):
            if (other := self.roots.setdefault(name or "root", root)) != root:
                raise BadConfiguration(
                    f"{other} and {root} have one name, so their results would mix: name a folder above both."
                )
            if self.out and root.is_dir() and root.resolve() in (self.out, (self.out / name).resolve()):
                raise BadConfiguration(f"The results would go into {root} itself: choose another folder for them.")

    def count(self, on_skip: OnSkip) -> int:
        """How many inputs there are. All else that the folders hold goes to `on_skip`."""
        return sum(1 for _ in self.walk(on_skip))

    def walk(self, on_skip: OnSkip = lambda *_: None) -> Iterator[tuple[str, Path]]:
        """Each input's name and path. A folder that cannot be listed is yielded too, so that reading it fails."""
        for name, root in self.roots.items():
            yield from self._walk_folder(name, root, on_skip) if os.path.isdir(root) else [(name, root)]  # noqa: PTH112

    def _walk_folder(self, name: str, folder: Path, on_skip: OnSkip) -> Iterator[tuple[str, Path]]:
        try:
            entries = sorted(os.listdir(folder))  # noqa: PTH208
        except OSError:
            yield name, folder
            return
        for entry in entries:
            path, inner = folder / entry, f"{name}/{entry}"
            if entry.startswith("."):
                if entry != OWN_FOLDER:
                    on_skip(inner, Fate.HIDDEN, "Skipped, since it is hidden.")
            # Unlike the path's own test, this does not raise where a folder may be listed but not entered.
            elif os.path.isdir(path):  # noqa: PTH112
                real = path.resolve()
                if real != self.out and not (path.is_symlink() and any(p.resolve() == real for p in path.parents)):
                    yield from self._walk_folder(inner, path, on_skip)
            elif self._written and entry == self._written.name and path.resolve() == self._written:
                continue
            elif reason := self._why_no_input(path):
                on_skip(inner, Fate.OTHER_KIND, f"Skipped. {reason}.")
            else:
                yield inner, path

    def _why_no_input(self, path: Path) -> str | None:
        if path.suffix.lower() in self._suffixes:
            return None
        try:
            found = format_of(start := _read(path, START_BYTES))
        except OSError as error:
            return error.strerror
        if self._takes_text and not found:
            return None if b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff")) else "It is no text"
        if not found:
            return "It is no image, recording or array"
        if found.remedy:
            return f"It is in {found.name}, which has no decoder here: {found.remedy}"
        return None if found.kind in self._kinds else f"It is {found.kind}, which this model does not take"

    def holds(self, kind: Kind) -> bool:
        """Whether any input may be of this kind. A pipe may be of any, since looking would use it up."""
        for _, path in self.walk():
            if _is_own_pipe(path):
                return True
            # The run itself reports a file that cannot be read.
            with suppress(OSError):
                start = _read(path, START_BYTES)
                if path.suffix.lower() != ".npz" and (kind_of(start) is kind or start.startswith(b"PK")):
                    return True
        return False


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The last part of each path or, where that is another's too, as few of its last parts as tell it apart."""
    names: dict[Path, str] = {}
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        tails = {path: "/".join((path.drive.strip(":\\"), *path.parts[1:])[-depth:]).strip("/") for path in paths}
        uses = Counter(tails.values())
        names = {path: tail for path, tail in tails.items() if uses[tail] == 1} | names
    return [names.get(path, path.name) for path in paths]


def _is_own_pipe(path: Path) -> bool:
    """Whether this is a pipe that the shell has opened for the command, as for `<(...)`."""
    return path.as_posix().startswith(("/dev/fd/", "/proc/self/fd/", "/dev/stdin")) and path.is_fifo()


def _read(path: Path, size: int = -1) -> bytes:
    """An input's bytes. A named pipe or a device is never opened, since that may wait or read forever."""
    mode = path.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or _is_own_pipe(path)):
        raise OSError(errno.EINVAL, "It is a pipe, socket or device, not a regular file: save its content to a file")
    with path.open("rb") as file:
        return file.read(size)


def read_input(name: str, path: Path, whole: bool = False) -> InputFile:
    """The input with its bytes. Unless it is wanted `whole`, a long recording stays on disk, to be read in blocks."""
    if path.is_file() and path.stat().st_size > _STREAMED_BYTES and (found := format_of(_read(path, START_BYTES))):
        if found.remedy:
            # Its start is enough to refuse it by, and a video may be larger than memory.
            return File(name, _read(path, START_BYTES))
        if found.kind is Kind.RECORDING and not whole:
            return FileOnDisk(name, path)
    return File(name, _read(path))


def sha256(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
