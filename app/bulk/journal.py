"""The journal beside a bulk run's results: which input each name stands for, and from which bytes it is done.

Each line is JSON. A list is an entry, which replaces any earlier one of its name, and an object updates the header.
"""

import json
import os
import shutil
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from filelock import FileLock, Timeout

from litesplit.bulk.inputs import OWN_FOLDER, InputFile, sha256
from litesplit.bulk.replacing import replacing
from litesplit.errors import BadConfiguration

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE entries (
    name BLOB PRIMARY KEY, path BLOB, sha256, is_done, start, size, crc32, former_path, former_folder
) WITHOUT ROWID;
CREATE INDEX by_path ON entries (path);
"""
_INSERT = "REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"


class JournalEntry(NamedTuple):
    """The input that a name stands for."""

    name: str
    # With every link resolved. Empty where an earlier release did not record it.
    path: str
    # Empty if the input could not be read.
    sha256: str
    # False if its results are an error, so that it is tried again.
    is_done: bool = True
    # Where its results are, if they share a file with others.
    start: int = 0
    size: int = 0
    crc32: int = 0
    # Where the input and the results lay, if the results have moved since. `path` is then as if both had.
    former_path: str = ""
    former_folder: str = ""


class Journal:
    """Whoever writes to it holds `locked`. Lookups use an index that moves to disk as it grows."""

    def __init__(
        self, folder: Path, stem: str, *, has_results: Callable[[str], bool] = lambda _: True, of: Path | None = None
    ) -> None:
        """The journal of results in `folder`. A name that has no results stands for nothing.

        That `of` one file is for one run at a time, and tells as much as the file, so it gets the same permissions.
        """
        self.path = folder / OWN_FOLDER / f"{stem}.entries"
        self.header: dict[str, Any] = {}
        self.has_results = has_results
        self._of = of
        self._folder = os.path.realpath(folder)
        self._lock = FileLock(self.path.with_suffix(".lock"), timeout=0 if of else -1)
        self._read_bytes = 0
        self._index = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._index.executescript(_SCHEMA)
        weakref.finalize(self, self._index.close)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, and catch up with what they have written."""
        try:
            held = self._lock.acquire()
        except Timeout:
            raise BadConfiguration(f"Another run is writing {self._of}: wait, or choose another -o.") from None
        with held:
            self._read_new_lines()
            yield

    def add(self, *entries: JournalEntry) -> None:
        with self.path.open("ab") as file:
            file.writelines(map(self._line, entries))
            self._read_bytes = file.tell()
        self._insert(entries)

    def rewrite(self, entries: Iterable[JournalEntry], header: Mapping[str, Any]) -> None:
        """Replace all that the journal holds, or on a failure none of it."""
        with replacing(self.path, like=self._of) as file:
            file.write(json.dumps(header).encode())
            file.writelines(map(self._line, entries))
        self._index.execute("DELETE FROM entries")
        self.header = {}
        self._read_bytes = 0
        self._read_new_lines()

    def update_header(self, values: Mapping[str, Any]) -> None:
        """Add these values. The journal is copied for it, and so takes the present permissions of its file."""
        with replacing(self.path, like=self._of) as new, self.path.open("rb") as old:
            shutil.copyfileobj(old, new)
            new.write(b"\n" + json.dumps(values).encode())
        self._read_new_lines()

    def get(self, name: str) -> JournalEntry | None:
        return next(self._select("name = ?", name), None)

    def at(self, file: InputFile) -> JournalEntry | None:
        """The entry with this file's path."""
        return next(self._select("path = ? ORDER BY name != ?", file.real, file.name), None)

    def find(self, file: InputFile) -> JournalEntry | None:
        """The entry of this input. If it is from before the input moved, the new path is recorded."""
        if known := self.at(file):
            return known
        for entry in self.named_like(file):
            is_gone = not os.path.exists(entry.path)  # noqa: PTH110
            if entry.sha256 == file.sha256 if is_gone else _is_same_file(entry.path, file.real):
                with self.locked():
                    self.add(entry := located_at(entry, file.real))
                return entry
        return None

    def named_like(self, file: InputFile) -> list[JournalEntry]:
        """The entries under any name that some spelling gives this file, with its present name first."""
        names = file.possible_names()
        return list(self._select(f"name IN ({', '.join('?' * len(names))}) ORDER BY name != ?", *names, file.name))

    def has_any_inside(self, folder: InputFile) -> bool:
        """Whether an entry lies in this folder by its name or by its path."""
        ranges = *_range_inside(folder.name, "/"), *_range_inside(folder.real, os.sep)
        return any(self._select("name > ? AND name < ? OR path > ? AND path < ?", *ranges))

    def without_path(self) -> list[JournalEntry]:
        return list(self._select("path = ?", ""))

    def failed_names(self) -> list[str]:
        return [entry.name for entry in self._select("size AND NOT is_done")]

    def entries(self) -> Iterator[JournalEntry]:
        """All, in the order of their results."""
        return self._select("true ORDER BY start, size")

    def _line(self, entry: JournalEntry) -> bytes:
        """The break comes first, so that a line which a kill has cut short spoils no other."""
        place = entry.former_path or entry.path, entry.former_folder or self._folder
        values = entry.name, *place, entry.sha256, bool(entry.is_done), entry.start, entry.size, entry.crc32
        return b"\n" + json.dumps(values).encode()

    def _parsed(self, file: IO[bytes]) -> Iterator[JournalEntry]:
        for value in json_lines(file):
            if isinstance(value, dict):
                self.header |= value
                continue
            name, path, folder, digest, is_done, start, size, crc32 = value
            entry = JournalEntry(
                name=name, path=path, sha256=digest, is_done=is_done, start=start, size=size, crc32=crc32
            )
            if folder != self._folder:
                entry = entry._replace(path=_moved(path, folder, self._folder), former_path=path, former_folder=folder)
            yield entry

    def _read_new_lines(self) -> None:
        if not self.path.exists() or self.path.stat().st_size <= self._read_bytes:
            return
        is_first = not self._read_bytes
        with self.path.open("rb") as file:
            file.seek(self._read_bytes)
            self._insert(self._parsed(file))
            self._read_bytes = file.tell()
        if is_first:
            self._follow_move()

    def _follow_move(self) -> None:
        """Where the results have moved, find out whether each input moved with them. An absent one stays undecided."""
        found, twins = [], []
        for entry in self._select("length(former_folder)", even_without_results=True):
            old, new = located_at(entry, entry.former_path), located_at(entry, entry.path)
            existing = [each for each in dict.fromkeys((old, new)) if os.path.exists(each.path)]  # noqa: PTH110
            if len(existing) == 2:
                twins.append((old, new, _has_its_bytes(new)))
            else:
                found += existing
        is_copy = 2 * sum(is_equal for _, _, is_equal in twins) > len(twins)
        found += [new if is_equal or is_copy or not _has_its_bytes(old) else old for old, new, is_equal in twins]
        self.add(*found)

    def _insert(self, entries: Iterable[JournalEntry]) -> None:
        with _indexing():
            self._index.executemany(_INSERT, map(_encoded, entries))

    def _select(self, condition: str, *values: str, even_without_results: bool = False) -> Iterator[JournalEntry]:
        with _indexing():
            for row in self._index.execute(f"SELECT * FROM entries WHERE {condition}", _encoded(values)):
                entry = JournalEntry._make([x.decode(errors="surrogatepass") if type(x) is bytes else x for x in row])
                if even_without_results or self.has_results(entry.name):
                    yield entry


def located_at(entry: JournalEntry, path: str) -> JournalEntry:
    """The entry, now that its input is known to lie at this path."""
    return entry._replace(path=path, former_path="", former_folder="")


def json_lines(file: IO[bytes]) -> Iterator[Any]:
    """The value of each line, but for those that a killed run has cut short."""
    for line in file:
        try:
            value = json.loads(line)
        except ValueError:
            continue
        yield value


@contextmanager
def _indexing() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise BadConfiguration(f"Cannot index the results' names ({error}): make room in TMPDIR.") from error


def _encoded(values: Iterable[object]) -> list[object]:
    """SQLite's text is valid Unicode, which a file's name need not be."""
    return [x.encode(errors="surrogatepass") if type(x) is str else x for x in values]


def _range_inside(folder: str, separator: str) -> tuple[str, str]:
    """What every path in the folder sorts between."""
    return folder + separator, folder + chr(ord(separator) + 1)


def _moved(path: str, old_folder: str, new_folder: str) -> str:
    """Where the file would be, had it moved with the folder."""
    # On Windows, no relative path leads to another drive.
    with suppress(ValueError):
        if os.path.isabs(path):  # noqa: PTH117
            return os.path.normpath(f"{new_folder}{os.sep}{os.path.relpath(path, old_folder)}")
    return path


def _has_its_bytes(entry: JournalEntry) -> bool:
    with suppress(OSError):
        return (path := Path(entry.path)).is_file() and sha256(path) == entry.sha256
    return False


def _is_same_file(path: str, real: str) -> bool:
    """Whether a newer link, another mount or another case leads from `path` to the file. Hard links are two files."""
    with suppress(OSError):
        return os.path.realpath(path) == real or (Path(path).samefile(real) and Path(real).stat().st_nlink == 1)
    return False
