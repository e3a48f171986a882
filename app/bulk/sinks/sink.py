"""What the loop asks of a sink, and what the sinks that fill a folder share."""

import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from litesplit.bulk.inputs import InputFile, LoadedInput, sha256
from litesplit.bulk.journal import Journal, JournalEntry
from litesplit.bulk.pipelines import ResultPart

# These would fail every result that follows. Any other error fails one input.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_NAME_BYTES = 255
_SHORTENED_BYTES = 200


class SinkError(Exception):
    """One input's results cannot be stored. The other inputs go on."""


class Sink:
    """It gets each part of an input's results, and then `commit` or `fail`, before those of the next input."""

    def write(self, part: ResultPart) -> None:
        """Take some results."""

    def commit(self, last: ResultPart) -> None:
        """Keep the results that were written since the last input's, in place of any that this one had."""

    def fail(self, last: ResultPart) -> bool:
        """End an input that failed. Returns True if its earlier results stay where its error would be."""
        return False


class ResumableSink(Sink):
    """A file or a folder, with a journal from which a later run resumes."""

    path: Path
    journal: Journal
    # Whether an input whose name is taken gets a longer one. If not, `is_done` refuses it.
    lengthens_names = True

    def opened(self) -> AbstractContextManager[None]:
        """The context within which it takes results. It is entered with the journal locked."""
        return nullcontext()

    def is_free(self, name: str, file: InputFile) -> bool:
        """Whether this input, which has no results here, may take the name."""
        return not self.journal.get(name)

    def is_done(self, loaded: LoadedInput, entry: JournalEntry | None) -> bool:
        """Whether the results of the input's present bytes are here. `entry` is what the journal has of it."""
        return bool(entry and entry.is_done and entry.sha256 == loaded.file.sha256)

    def may_have_results(self, unreadable: InputFile) -> bool:
        """Whether an error would take the place of results of this file, or of anything in such a folder."""
        return False


@contextmanager
def failing_alone(verb: str) -> Iterator[None]:
    """Turn an error of the system into one input's failure, unless no other input could do better."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_ERRORS:
            raise
        raise SinkError(f"Cannot {verb} {error.filename or 'its result'}: {error.strerror}.") from error


def name_before(name: str, suffix: str) -> str:
    """The input's name, shortened where the suffix would not fit a file system's limit."""
    folder, slash, last = name.rpartition("/")
    encoded = os.fsencode(last)
    if len(encoded) + len(suffix) <= _NAME_BYTES:
        return name
    return f"{folder}{slash}{encoded[:_SHORTENED_BYTES].decode(errors='ignore')}~{sha256(encoded)[:16]}"
