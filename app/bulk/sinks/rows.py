"""Predictions as rows in any `RowFormat`: printed, or in a file that a later run resumes."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from litesplit.bulk.inputs import InputFile, sha256
from litesplit.bulk.job import other_settings
from litesplit.bulk.journal import Journal, JournalEntry
from litesplit.bulk.pipelines import ResultPart
from litesplit.bulk.replacing import replacing
from litesplit.bulk.sinks.sink import ResumableSink, Sink, SinkError
from litesplit.config import MIB
from litesplit.engine.tasks.predictions import Origin, Prediction
from litesplit.engine.tasks.settings import Task
from litesplit.errors import BadConfiguration

FRAME_FIELDS = "frame", "start"
NO_FRAME_COLUMNS = "the file of results was begun with no columns for frames: choose another -o, or add --overwrite"


@dataclass(kw_only=True)
class RowEncoder:
    """One format of rows, for the results of one model."""

    task: Task
    # The fields that say which part of an input a result is of, such as `start` and `end`.
    part_fields: Sequence[str] = ()
    # Those that this model's results have beyond what their task always has.
    further_fields: Sequence[str] = ()
    is_file: bool
    is_terminal: bool
    holds_pictures = True

    def header(self) -> bytes:
        return b""

    def encode(self, results: Iterable[Prediction]) -> bytes:
        raise NotImplementedError

    def rows(self, part: ResultPart) -> bytes:
        if not self.part_fields and any(each.frame is not None for each in part.predictions):
            raise SinkError(f"It is a video, and {NO_FRAME_COLUMNS}.")
        failure = [Prediction.of(Origin(part.input.shown_name, error=part.error))] if part.error else []
        return self.encode([*part.predictions, *failure])


class PrintedRows(Sink):
    def __init__(self, stream: IO[bytes], encoder: RowEncoder) -> None:
        self._stream = stream
        self._encoder = encoder
        self._header = encoder.header()

    def write(self, part: ResultPart) -> None:
        self._stream.write(self._header + self._encoder.rows(part))
        self._stream.flush()
        self._header = b""


class RowFile(ResumableSink):
    """Rows are appended, and the journal has the place of each input's. Replaced ones go when the run ends."""

    def __init__(self, path: Path, encoder: RowEncoder, manifest: Mapping[str, Any], overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise BadConfiguration(f"{path} is no regular file, so it cannot be resumed: leave out -o, and redirect.")
        self.path = path.resolve()
        self.journal = journal_of(self.path)
        self.manifest = manifest
        self._encoder = encoder
        self._overwrite = overwrite
        # Of the rows of the input that is being written.
        self._start = self._size = self._crc32 = 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Raises if the file holds anything but results of this model and these settings."""
        with self.journal.locked():
            if self._overwrite or not self.path.exists() or not self.path.stat().st_size:
                # An empty file starts afresh, so a kill between these steps does no harm.
                self.path.write_bytes(b"")
                self.journal.rewrite((), {"manifest": self.manifest})
                self.path.write_bytes(self._encoder.header())
            elif not self.journal.header:
                raise self._refusal(f"has no journal in {self.journal.path.parent}")
            elif self.journal.header["manifest"] != self.manifest:
                raise self._refusal(other_settings(self.journal.header["manifest"], self.manifest))
            self._start = first = self._tidy()
            self.journal.update_header({"closed": False})
            failed = self.journal.failed_names()
            with self.path.open("ab") as self._file:
                yield
            self._clear_listed_folders(failed)
            if failed or self._start > first:
                self._tidy()
            # From here on, anything more in the file is somebody else's.
            self.journal.update_header({"closed": True})

    def may_have_results(self, unreadable: InputFile) -> bool:
        if self.journal.has_any_inside(unreadable):
            return True
        if known := self.journal.at(unreadable):
            return known.is_done
        # What is absent may have been a link, which is known by its target.
        is_absent = not os.path.exists(unreadable.path)  # noqa: PTH110
        return any(entry.is_done and (is_absent or not entry.path) for entry in self.journal.named_like(unreadable))

    def write(self, part: ResultPart) -> None:
        self._file.write(rows := self._encoder.rows(part))
        self._size += len(rows)
        self._crc32 = zlib.crc32(rows, self._crc32)

    def commit(self, last: ResultPart, is_done: bool = True) -> None:
        self._file.flush()
        entry = JournalEntry(last.input.name, last.input.file.real, last.input.file.sha256)
        self.journal.add(entry._replace(is_done=is_done, start=self._start, size=self._size, crc32=self._crc32))
        self._start += self._size
        self._size = self._crc32 = 0

    def fail(self, last: ResultPart) -> bool:
        if not ((earlier := self.journal.get(last.input.name)) and earlier.is_done):
            self.commit(last, is_done=False)
            return False
        self._file.truncate(self._start)
        self._size = self._crc32 = 0
        return True

    def _refusal(self, what: str) -> BadConfiguration:
        return BadConfiguration(
            f"{self.path} {what}, so it is kept: choose another -o, or replace it with --overwrite."
        )

    def _clear_listed_folders(self, failed: Iterable[str]) -> None:
        """Take out the error of a folder that was absent or closed, and can now be listed."""
        for entry in map(self.journal.get, failed):
            if entry and os.path.isdir(entry.path) and os.access(entry.path, os.R_OK):  # noqa: PTH112
                self.journal.add(entry._replace(size=0, crc32=0))

    def _tidy(self) -> int:
        """Leave each input's last whole rows, and no others, in the file and the journal. Returns the file's size."""
        header = self._encoder.header()
        places, is_tidy = self._find_rows(header)
        *starts, end = accumulate((size for _, size in places), initial=len(header))
        if is_tidy:
            os.truncate(self.path, end)
            return end
        with replacing(self.path) as new, self.path.open("rb") as old:
            new.write(header)
            for start, size in places:
                new.writelines(_blocks(old, start, size))
        kept = zip(self.journal.entries(), starts, strict=False)
        self.journal.rewrite((entry._replace(start=start) for entry, start in kept), self.journal.header)
        return end

    def _find_rows(self, header: bytes) -> tuple[list[tuple[int, int]], bool]:
        """The start and size of each entry's rows, as far as the file goes, and whether all follow each other.

        Raises if the file has been edited.
        """
        was_closed = self.journal.header.get("closed")
        length = self.path.stat().st_size
        places: list[tuple[int, int]] = []
        end = len(header)
        is_tidy = True
        with self.path.open("rb") as file:
            if file.read(end) != header:
                raise self._refusal("has been edited")
            for entry in self.journal.entries():
                # The rows may have moved up already, since the file is tidied before its journal.
                start = next((at for at in (end, entry.start) if _holds(file, at, entry)), None)
                if start is None:
                    # A power cut can lose the file's end, and keep the journal's.
                    if was_closed or entry.start + entry.size <= length:
                        raise self._refusal("has been edited")
                    return places, False
                places.append((start, entry.size))
                is_tidy = is_tidy and entry.start == end
                end += entry.size
        if was_closed and end < length:
            raise self._refusal("has been edited")
        return places, is_tidy


def journal_of(path: Path) -> Journal:
    """The journal of the file of rows at this resolved path."""
    return Journal(path.parent, sha256(os.fsencode(path.name))[:16], of=path)


def _blocks(file: IO[bytes], start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    return (file.read(min(left, MIB)) for left in range(size, 0, -MIB))


def _holds(file: IO[bytes], start: int, entry: JournalEntry) -> bool:
    """Whether the entry's rows are at this place in the file."""
    crc32 = 0
    for block in _blocks(file, start, entry.size):
        crc32 = zlib.crc32(block, crc32)
    return crc32 == entry.crc32 and file.tell() == start + entry.size
