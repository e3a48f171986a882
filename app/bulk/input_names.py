"""Which file each name among a bulk run's results stands for.

The record is a log in the results' own folder. A line is a `Source`, which replaces any earlier one of its name, or
else the path at which the results lay when the lines after it were written.
"""

import json
import os
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from litesplit.bulk.inputs import Input, sha256
from litesplit.bulk.replacing import replacing
from litesplit.errors import BadConfiguration

# `moved_from` is where the results lay when the line was written, unless they lie there still.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE sources (name BLOB PRIMARY KEY, path BLOB, sha256 BLOB, moved_from BLOB) WITHOUT ROWID;
CREATE INDEX by_path ON sources (path);
"""
_INSERT = "REPLACE INTO sources VALUES (?, ?, ?, ?)"


class Source(NamedTuple):
    """The file that a name stands for."""

    name: str
    # With every link resolved. Empty where it is not known.
    path: str
    # Empty if the file could not be read.
    sha256: str


class InputNames:
    """Runs that share a log hold a lock from `refresh` until after `add`."""

    def __init__(self, log: Path | None, has_results: Callable[[str], bool] = lambda _: True) -> None:
        """With no log, names last for this run. A name that has no results stands for nothing."""
        self._log = log
        self._has_results = has_results
        self._folder = os.path.realpath(log.parent.parent) if log else ""
        self._last_folder = ""
        self._read_bytes = 0
        self._is_cut = False
        # A temporary database moves to disk as it grows, so memory does not grow with the number of files.
        self._index = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._index.executescript(_SCHEMA)
        weakref.finalize(self, self._index.close)

    def create(self, sources: Iterable[Source]) -> None:
        """Start the log with these, all or none."""
        assert self._log
        with replacing(self._log) as file:
            file.write(_line(self._folder))
            file.writelines(map(_line, sources))

    def refresh(self) -> None:
        """Read the lines that are new. Where the results have moved, find out whether each input moved with them."""
        assert self._log
        is_first = not self._read_bytes
        with suppress(FileNotFoundError):
            if self._log.stat().st_size > self._read_bytes:
                with self._log.open("rb") as file:
                    file.seek(self._read_bytes)
                    self._execute(_INSERT, self._rows(file))
                    self._read_bytes = file.tell()
                if is_first:
                    self._follow_move()

    def _rows(self, file: IO[bytes]) -> Iterator[tuple[bytes, ...]]:
        for line in file:
            self._is_cut = not line.endswith(b"\n")
            # A killed run may have cut a line short.
            with suppress(ValueError, TypeError):
                if isinstance(value := json.loads(line), str):
                    self._last_folder = value
                else:
                    yield _encoded(*Source(*value), "" if self._last_folder == self._folder else self._last_folder)

    def _follow_move(self) -> None:
        found, twins = [], []
        for name, path, digest, folder in self._select("*", "length(moved_from)"):
            old = Source(name, path, digest)
            new = old._replace(path=_moved(path, folder, self._folder))
            existing = [each for each in dict.fromkeys((old, new)) if os.path.exists(each.path)]  # noqa: PTH110
            if len(existing) == 2:
                twins.append((old, new, _has_its_bytes(new)))
            elif existing:
                found += existing
            else:
                # It is absent for now, so the log keeps both possibilities.
                self.assume([new])
        is_copy = 2 * sum(is_equal for _, _, is_equal in twins) > len(twins)
        found += [new if is_equal or is_copy or not _has_its_bytes(old) else old for old, new, is_equal in twins]
        self.add(*found)

    def assume(self, sources: Iterable[Source]) -> None:
        """Take these as given for this run, and leave the log as it is."""
        self._execute(_INSERT, (_encoded(*source, "") for source in sources))

    def add(self, *sources: Source) -> None:
        if self._log and sources:
            with self._log.open("ab") as file:
                file.write(b"\n" * self._is_cut + (_line(self._folder) if self._last_folder != self._folder else b""))
                file.writelines(map(_line, sources))
                self._read_bytes = file.tell()
            self._last_folder = self._folder
            self._is_cut = False
        self.assume(sources)

    def get(self, name: str) -> Source | None:
        return next(iter(self._sources("name = ?", name)), None)

    def at(self, file: Input) -> Source | None:
        """The source with this file's path."""
        return next(iter(self._sources("path = ? ORDER BY name != ?", file.real, file.name)), None)

    def own(self, file: Input, digest: str) -> Source | None:
        """The source that is this file, or that was this file before it moved."""
        if known := self.at(file):
            return known
        for source in self.named_like(file):
            is_gone = not os.path.exists(source.path)  # noqa: PTH110
            if source.sha256 == digest if is_gone else _is_same_file(source.path, file.real):
                return source
        return None

    def named_like(self, file: Input) -> list[Source]:
        """The sources under any name that some spelling gives this file, with its present name first."""
        names = file.possible_names()
        return self._sources(f"name IN ({', '.join('?' * len(names))}) ORDER BY name != ?", *names, file.name)

    def inside(self, folder: Input) -> list[Source]:
        """A source that lies in this folder by its name, or one that does by its path, if there is any."""
        by_name = self._sources("name > ? AND name < ? LIMIT 1", *_range_inside(folder.name, "/"))
        return by_name or self._sources("path > ? AND path < ? LIMIT 1", *_range_inside(folder.real, os.sep))

    def all_names(self) -> set[str]:
        return {name for (name,) in self._select("name", "true")}

    def without_path(self) -> list[Source]:
        return self._sources("path = ?", "")

    def _sources(self, condition: str, *values: str) -> list[Source]:
        rows = self._select("name, path, sha256", condition, *values)
        return [source for row in rows if self._has_results((source := Source(*row)).name)]

    def _select(self, columns: str, condition: str, *values: str) -> list[list[str]]:
        rows = self._execute(f"SELECT {columns} FROM sources WHERE {condition}", _encoded(*values))
        return [[value.decode(errors="surrogatepass") for value in row] for row in rows]

    def _execute(self, statement: str, values: tuple[bytes, ...] | Iterator[tuple[bytes, ...]]) -> list[Any]:
        """The rows of a statement, which runs once for a tuple and else for each."""
        try:
            run = self._index.execute if isinstance(values, tuple) else self._index.executemany
            return run(statement, values).fetchall()  # type: ignore[arg-type]
        except sqlite3.OperationalError as error:
            raise BadConfiguration(f"Cannot index the results' names ({error}): make room in TMPDIR.") from error


def _line(value: Source | str) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _encoded(*values: str) -> tuple[bytes, ...]:
    """SQLite's text is valid Unicode, which a file's name need not be."""
    return tuple([value.encode(errors="surrogatepass") for value in values])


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


def _has_its_bytes(source: Source) -> bool:
    with suppress(OSError):
        return (path := Path(source.path)).is_file() and sha256(path) == source.sha256
    return False


def _is_same_file(path: str, real: str) -> bool:
    """Whether a newer link, another mount or another case leads from `path` to the file. Hard links are two files."""
    with suppress(OSError):
        return os.path.realpath(path) == real or (Path(path).samefile(real) and Path(real).stat().st_nlink == 1)
    return False
