"""The file of results that `predict` writes, with a journal beside it from which a later run resumes.

The journal's first line is the run's model and settings. Each further one is an `Entry`, in the order of the file.
Which file an entry's name stands for is in `InputNames`.
"""

import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from filelock import FileLock, Timeout

from litesplit.bulk.input_names import InputNames, Source
from litesplit.bulk.inputs import OWN_FOLDER, Input, sha256
from litesplit.bulk.replacing import from_start, replacing
from litesplit.config import MIB
from litesplit.errors import BadConfiguration

# The journal's last line once a run has ended, after which anything more in the file is somebody else's.
_CLOSED = b'"closed"\n'
# The name of the entry for what comes before the results, which is no file's name and no text's.
_HEADER = None
# Before a text, this keeps its entry apart from that of a file with such a name.
_TEXT = "\0"


class Entry(NamedTuple):
    """The results of one input: so many bytes of the file."""

    name: str | None
    # Empty if the input failed, so that it is tried again.
    input_sha256: str
    size: int
    crc32: int


class Printed:
    """Results that go to a stream, and cannot be resumed."""

    has_unknown_sources = False

    def __init__(self, stream: IO[bytes], header: bytes) -> None:
        self._stream, self._header = stream, header
        self.names = InputNames(None)

    def key_of_text(self, text: str, input_sha256: str) -> str:
        return text

    def is_done(self, name: str, input_sha256: str) -> bool:
        return False

    def write(self, content: bytes) -> None:
        self._stream.write(self._header + content)
        self._stream.flush()
        self._header = b""

    def finish(self, name: str, input_sha256: str) -> None:
        """End the results of an input, which are all that was written since the last call."""


class ResultFile:
    """Results are appended. Those that a later one replaces are taken out when the run ends."""

    def __init__(self, path: Path, manifest: Mapping[str, Any], header: bytes, overwrite: bool = False) -> None:
        self.path, self._header, self._overwrite = path.resolve(), header, overwrite
        self._manifest = json.dumps(manifest, default=list).encode() + b"\n"
        self._own = self.path.parent / OWN_FOLDER / sha256(os.fsencode(self.path.name))[:16]
        self._journal_path = self._own.with_suffix(".journal")
        self._names_path = self._own.with_suffix(".names")
        self.names = InputNames(self._names_path)
        self.has_unknown_sources = False
        self._done: dict[str | None, str] = {}
        self._size = self._crc32 = 0

    @contextmanager
    def opened(self) -> Iterator["ResultFile"]:
        """Raises if another run is writing the file, or if it holds anything but results of this model and settings."""
        self._own.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self._own.with_suffix(".lock"), timeout=0))
            except Timeout:
                raise BadConfiguration(f"Another run is writing {self.path}: wait, or choose another -o.") from None
            if self._overwrite or not self.path.exists() or not self.path.stat().st_size:
                self.path.write_bytes(b"")
                self._journal_path.write_bytes(self._manifest)
                self._names_path.unlink(missing_ok=True)
            entries = self._tidy(closed=False)
            self._done = {entry.name: entry.input_sha256 for entry in entries}
            self._read_names(entries)
            failed = [entry.name for entry in entries if entry.size and not entry.input_sha256]
            del entries
            with self.path.open("ab") as self._file, self._journal_path.open("ab") as self._journal:
                if _HEADER not in self._done:
                    self.write(self._header)
                    self.finish(_HEADER, "")
                yield self
                self._clear_listed_folders(failed)
            self._tidy(closed=True)

    def _read_names(self, entries: list[Entry]) -> None:
        # The names tell as much as the results do, so they get the same permissions.
        with replacing(self._names_path, like=self.path) as new, self._names_path.open("a+b") as old:
            shutil.copyfileobj(from_start(old), new)
        self.names.refresh()
        files = {name: digest for name, digest, *_ in entries if name is not None and not name.startswith(_TEXT)}
        unknown = files.keys() - self.names.all_names()
        self.names.assume(Source(name, "", files[name]) for name in unknown)
        self.has_unknown_sources = bool(unknown)

    def _clear_listed_folders(self, failed: list[str | None]) -> None:
        """Take out the error of a folder that was absent or closed, and can now be listed."""
        for source in (self.names.get(name) for name in failed if name is not None):
            if source and os.path.isdir(source.path) and os.access(source.path, os.R_OK):  # noqa: PTH112
                self.finish(source.name, "")

    def key_of_text(self, text: str, input_sha256: str) -> str:
        """The name of a text's entry. Earlier releases used the text itself."""
        source = self.names.get(text) if self.has_unknown_sources else None
        return text if source and not source.path and source.sha256 in (input_sha256, "") else _TEXT + text

    def has_good_results(self, name: str) -> bool:
        return bool(self._done.get(name))

    def may_have_good_results(self, file: Input) -> bool:
        """Whether there may be results of a file that cannot be read, or of anything in such a folder."""
        if self.names.inside(file):
            return True
        if known := self.names.at(file):
            return self.has_good_results(known.name)
        # What is absent may have been a link, which is known by its target.
        is_absent = not os.path.exists(file.path)  # noqa: PTH110
        return any(self.has_good_results(x.name) and (is_absent or not x.path) for x in self.names.named_like(file))

    def is_done(self, name: str, input_sha256: str) -> bool:
        return self._done.get(name) == input_sha256

    def write(self, content: bytes) -> None:
        self._file.write(content)
        self._size, self._crc32 = self._size + len(content), zlib.crc32(content, self._crc32)

    def finish(self, name: str | None, input_sha256: str) -> None:
        """End the results of an input, which are all that was written since the last call."""
        self._file.flush()
        self._journal.write(_line(Entry(name, input_sha256, self._size, self._crc32)))
        self._journal.flush()
        self._size = self._crc32 = 0

    def discard(self) -> None:
        """Take back all that was written since the last input's results ended."""
        self._file.flush()
        self._file.truncate(os.fstat(self._file.fileno()).st_size - self._size)
        self._size = self._crc32 = 0

    def _refusal(self, what: str) -> BadConfiguration:
        return BadConfiguration(
            f"{self.path} {what}, so it is kept: choose another -o, or replace it with --overwrite."
        )

    def _read_journal(self) -> tuple[list[Entry], bool]:
        """The entries, and whether their run ended."""
        if not self._journal_path.exists():
            raise self._refusal(f"has no journal in {self._own.parent}")
        entries, line = [], b""
        with self._journal_path.open("rb") as journal:
            if journal.readline() != self._manifest:
                raise self._refusal("holds the results of another model or other settings")
            # A killed run may have cut the last line short.
            with suppress(ValueError, TypeError):
                for line in journal:
                    entries.append(Entry(*json.loads(line)))
        return entries, line == _CLOSED

    def _find(self, entries: list[Entry], was_closed: bool) -> dict[Entry, int]:
        """The offset of each input's last results, in the order of the file."""
        last, found, offset, length = {entry.name: entry for entry in entries}, {}, 0, self.path.stat().st_size
        with self.path.open("rb") as file:
            for entry in entries:
                if offset + entry.size <= length and _crc32(_blocks(file, offset, entry.size)) == entry.crc32:
                    found[entry] = offset
                    offset += entry.size
                # Results that were replaced may be gone, since the file is tidied before its journal.
                elif entry is last[entry.name]:
                    # A power cut can lose the file's end, and keep the journal's.
                    if was_closed or offset + entry.size <= length:
                        raise self._refusal("has been edited")
                    break
        if was_closed and offset < length:
            raise self._refusal("has been edited")
        return dict(sorted({entry.name: (entry, at) for entry, at in found.items()}.values(), key=lambda pair: pair[1]))

    def _tidy(self, closed: bool) -> list[Entry]:
        """Leave each input's last whole results, and nothing else, in the file and the journal."""
        found = self._find(*self._read_journal())
        size = sum(entry.size for entry in found)
        if all(offset + entry.size <= size for entry, offset in found.items()):
            os.truncate(self.path, size)
        else:
            with replacing(self.path) as new, self.path.open("rb") as old:
                for entry, offset in found.items():
                    new.writelines(_blocks(old, offset, entry.size))
        with replacing(self._journal_path, like=self.path) as journal:
            journal.writelines([self._manifest, *map(_line, found), _CLOSED * closed])
        return list(found)


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _blocks(file: IO[bytes], offset: int, size: int) -> Iterator[bytes]:
    file.seek(offset)
    return (file.read(min(left, MIB)) for left in range(size, 0, -MIB))


def _crc32(blocks: Iterator[bytes]) -> int:
    value = 0
    for block in blocks:
        value = zlib.crc32(block, value)
    return value
