"""Finding and reading the inputs of a bulk run."""

import errno
import hashlib
import itertools
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple, cast

from litesplit.bulk.progress import FileStatus
from litesplit.config import MIB
from litesplit.engine.media.formats import FORMATS, START_BYTES, VIDEO_SUFFIXES, File, Kind, format_of, kind_of
from litesplit.engine.media.video import is_video
from litesplit.errors import BadConfiguration, UnreadableFile

# Takes the name of what is skipped, how it counts, and why.
OnSkip = Callable[[str, FileStatus, str], None]
_STREAMED_BYTES = MIB
# Beside results, it holds their lock and what resuming needs.
OWN_FOLDER = ".litesplit"
_PIPE = "pipe:"
# Before a text, this keeps its name apart from any file's.
_TEXT_MARK = "\0"
_REPEATED = "Skipped, since another name leads to it too."


class InputFile(NamedTuple):
    """`photos/a/b.jpg` is the name of `a/b.jpg` in the folder `photos`, wherever that folder lies."""

    name: str
    # As it was reached, and absolute.
    path: Path
    # With every link resolved, so it is the same however the file is reached.
    real: str
    # Of its bytes, once they have been read.
    sha256: str = ""

    def possible_names(self) -> list[str]:
        """Its name, and each other that it has when another folder above it is given, or the file itself."""
        return list(dict.fromkeys([self.name, *endings(self.real), *endings(str(self.path))]))

    def longer_names(self) -> Iterator[str]:
        """Its name, then that with ever more of the folders above, and then endlessly with a number before it."""
        yield self.name
        if not self.real.startswith(_PIPE):
            yield from endings(self.real)[self.name.count("/") :]
        yield from (f"{number}/{self.name}" for number in itertools.count(2))


class LoadedInput(NamedTuple):
    """An input on its way through a runner. One that could not be read goes too, to keep its place in the results."""

    file: InputFile
    # That of its results.
    name: str
    # A video or a long recording stays on disk, to be read in blocks.
    content: bytes | Path
    # Why it could not be read.
    problem: str | None = None

    @property
    def shown_name(self) -> str:
        """The name as valid text. A file's name may hold bytes of another encoding."""
        return self.name.removeprefix(_TEXT_MARK).encode(errors="backslashreplace").decode()

    @property
    def kind(self) -> Kind:
        return kind_of(self.content) if isinstance(self.content, bytes) else Kind.RECORDING

    @property
    def error(self) -> UnreadableFile | None:
        if not self.problem:
            return None
        return UnreadableFile(f"The file {self.shown_name[-120:]!r} cannot be read: {self.problem}")

    def as_file(self) -> File:
        return File(self.shown_name, self.content)

    def shortened(self) -> "LoadedInput":
        """The input with no more bytes than tell its kind."""
        return self._replace(content=self.content[:START_BYTES]) if isinstance(self.content, bytes) else self


def text_input(text: str) -> LoadedInput:
    """A text as an input. It has no path, so the hash of its bytes stands for one."""
    # The byte-order mark keeps a text that starts like some format from being taken for it.
    content = text.encode("utf-8-sig", "replace")
    file = InputFile(name=_TEXT_MARK + text, path=Path(), real=f"text:{sha256(content)}", sha256=sha256(content))
    return LoadedInput(file, file.name, content)


class BulkInputs:
    """The given texts, and the inputs under the given files and folders, each once however many ways lead to it."""

    def __init__(
        self,
        roots: Sequence[Path],
        out: Path | None,
        kinds: Collection[Kind] = tuple(Kind),
        *,
        takes_text: bool = False,
        texts: Sequence[str] = (),
        written: Path | None = None,
    ) -> None:
        """`out` is a folder and `written` a file that the command writes, which are no inputs."""
        self._out = out and os.path.realpath(out)
        self._written = written and os.path.realpath(written)
        self._kinds = kinds
        self._takes_text = takes_text
        # Why a video in a folder is no input, unless the model is known to take its sound or its frames.
        self.skips_video: str | None = "which this model does not take"
        self.texts = texts
        self._suffixes = {suffix for each in FORMATS if each.kind in kinds for suffix in each.suffixes.split()}
        by_real: dict[str, Path] = {}
        for path in map(_absolute, roots):
            by_real.setdefault(os.path.realpath(path), path)
        self.roots = [
            InputFile(name or "root", path, real)
            for (real, path), name in zip(by_real.items(), _distinct_names(list(by_real.values())), strict=True)
        ]
        self._folders = {root.real for root in self.roots if os.path.isdir(root.real)}  # noqa: PTH112
        for root in self.roots:
            if out and root.real in self._folders and root.real in (self._out, os.path.realpath(out / root.name)):
                raise BadConfiguration(f"The results would go into {root.path} itself: choose another folder for them.")

    def count(self, on_skip: OnSkip) -> int:
        """How many inputs there are. All else that the folders hold goes to `on_skip`."""
        return len(self.texts) + sum(1 for _ in self.walk(on_skip))

    def load(self, *, whole: bool, hashed: bool) -> Iterator[LoadedInput]:
        """Each input, as it is asked for. With `whole`, even a long recording is read into memory."""
        yield from map(text_input, self.texts)
        for file in self.walk():
            try:
                content = _content(file.path, whole)
                digest = sha256(content) if hashed else ""
            except OSError as error:
                other = "" if error.filename in (None, str(file.path)) else f": {error.filename}"
                yield LoadedInput(file=file, name=file.name, content=b"", problem=f"{error.strerror}{other}.")
                continue
            # A pipe has no lasting path, so the hash of its bytes stands for one.
            real = f"{_PIPE}{digest}" if _is_own_pipe(file.path) else file.real
            yield LoadedInput(file._replace(real=real, sha256=digest), file.name, content)

    def walk(self, on_skip: OnSkip = lambda *_: None) -> Iterator[InputFile]:
        """Each file. A folder that cannot be listed is yielded too, so that reading it fails."""
        # The folders that were listed, and the files that were given or linked to. No other file can come twice.
        seen: set[str] = set()
        for root in self.roots:
            if root.real in seen or (os.path.dirname(root.real) in seen and self._is_listed(root.real)):  # noqa: PTH120
                on_skip(root.name, FileStatus.REPEATED, _REPEATED)
            elif root.real in self._folders:
                yield from self._walk_folder(root, seen, on_skip)
            else:
                seen.add(root.real)
                yield root

    def _walk_folder(self, folder: InputFile, seen: set[str], on_skip: OnSkip) -> Iterator[InputFile]:
        try:
            entries = sorted(os.listdir(folder.path))  # noqa: PTH208
        except OSError:
            yield folder
            return
        seen.add(folder.real)
        for entry in entries:
            name = f"{folder.name}/{entry}"
            path = folder.path / entry
            real = os.path.join(folder.real, entry)  # noqa: PTH118
            if entry.startswith("."):
                if entry != OWN_FOLDER:
                    on_skip(name, FileStatus.HIDDEN, "Skipped, since it is hidden.")
                continue
            # Unlike the path's own tests, these do not raise where a folder may be listed but not entered.
            if is_link := os.path.islink(real):  # noqa: PTH114
                real = os.path.realpath(real)
            is_folder = os.path.isdir(real)  # noqa: PTH112
            if real in (self._out, self._written):
                continue
            if real in seen or (is_link and self._is_reached_otherwise(path, real, seen)):
                on_skip(name, FileStatus.REPEATED, _REPEATED)
            elif is_folder:
                yield from self._walk_folder(InputFile(name, path, real), seen, on_skip)
            elif reason := self._why_no_input(path):
                on_skip(name, FileStatus.OTHER_KIND, f"Skipped. {reason}.")
            else:
                if is_link:
                    seen.add(real)
                yield InputFile(name, path, real)

    def _is_reached_otherwise(self, link: Path, real: str, seen: set[str]) -> bool:
        """Whether the link leads up to a folder above it, or to what the walk finds under its own name."""
        if os.path.isdir(real) and any(os.path.realpath(parent) == real for parent in link.parents):  # noqa: PTH112
            return True
        inner = real
        while (parent := os.path.dirname(inner)) != inner and self._is_listed(inner):  # noqa: PTH120
            if parent in seen or parent in self._folders:
                return True
            inner = parent
        return False

    def _is_listed(self, real: str) -> bool:
        """Whether walking the folder that holds this would take it."""
        path = Path(real)
        if path.name.startswith(".") or real in (self._out, self._written) or not os.path.exists(real):  # noqa: PTH110
            return False
        return path.is_dir() or not self._why_no_input(path)

    def _why_no_input(self, path: Path) -> str | None:
        if path.suffix.lower() in self._suffixes or (not self.skips_video and path.suffix.lower() in VIDEO_SUFFIXES):
            return None
        try:
            found = format_of(_read(path, START_BYTES))
        except OSError as error:
            return error.strerror
        if not found:
            return None if self._takes_text else "It is no image, recording or array"
        if found.remedy:
            return f"It is in {found.name}, which has no decoder here: {found.remedy}"
        if found.may_be_video:
            return self.skips_video and f"It is a video, {self.skips_video}"
        return None if found.kind in self._kinds else f"It is {found.kind}, which this model does not take"

    def holds_video(self) -> bool:
        return self._may_hold(lambda path: path.is_file() and is_video(File(path.name, path)))

    def holds(self, kind: Kind) -> bool:
        def fits(path: Path) -> bool:
            start = _read(path, START_BYTES)
            return path.suffix.lower() != ".npz" and (kind_of(start) is kind or start.startswith(b"PK"))

        return self._may_hold(fits)

    def _may_hold(self, fits: Callable[[Path], bool]) -> bool:
        """Whether any input fits. A pipe may, since looking would use it up."""
        for file in self.walk():
            # The run itself reports a file that cannot be read.
            with suppress(OSError, UnreadableFile):
                if _is_own_pipe(file.path) or fits(file.path):
                    return True
        return False


def _absolute(path: Path) -> Path:
    """The absolute path with its links kept, but for those before a `..`, which leads up from a link's target."""
    parts = path.absolute().parts
    if ".." not in parts:
        return Path(*parts)
    after = len(parts) - parts[::-1].index("..")
    return Path(os.path.realpath(Path(*parts[:after])), *parts[after:])


def endings(path: str) -> list[str]:
    """The last part of an absolute path, its last two parts, and so on, each with slashes."""
    drive, rest = os.path.splitdrive(path)
    parts = [part for part in f"{drive.strip(':')}{rest}".split(os.sep) if part]  # noqa: PTH206
    return list(itertools.accumulate(reversed(parts), lambda inner, part: f"{part}/{inner}"))


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The last part of each path or, where that is another's too, as few of its last parts as tell it apart."""
    choices = [endings(str(path)) or [""] for path in paths]
    uses = Counter(itertools.chain.from_iterable(choices))
    return [next((name for name in names if uses[name] == 1), names[-1]) for names in choices]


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


def _content(path: Path, whole: bool) -> bytes | Path:
    if path.stat().st_size > _STREAMED_BYTES and (found := format_of(_read(path, START_BYTES))):
        if found.remedy:
            # Its start is enough to refuse it by, and it may be larger than memory.
            return _read(path, START_BYTES)
        if found.kind is Kind.RECORDING and not whole:
            return path
    return _read(path)


def sha256(content: bytes | Path | IO[bytes]) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") if isinstance(content, Path) else nullcontext(content) as file:
        file.seek(0)
        return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
