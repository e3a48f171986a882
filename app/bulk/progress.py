"""What a bulk run tells its caller as it goes."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import Protocol


class FileStatus(StrEnum):
    DONE = "done"
    ALREADY_DONE = "already done"
    FAILED = "failed"
    OTHER_KIND = "of other kinds passed over"
    HIDDEN = "hidden ones passed over"
    REPEATED = "repeated ones passed over"


class Reporter(Protocol):
    def running(self, total: int) -> AbstractContextManager[None]:
        """The context within which so many inputs are counted."""

    def say(self, text: str) -> None:
        """Tell the user at once."""

    def show(self, text: str) -> None:
        """Tell how far a long input has come, until the next one is counted."""

    def note(self, name: str, note: str) -> None:
        """Keep a remark on this input for the end, where it comes once for all the inputs that have it."""

    def count(self, name: str, status: FileStatus, problem: str | None = None, notes: Iterable[str] = ()) -> None:
        """Count a file that is finished or skipped."""
