"""What a bulk command says on standard error: its progress, each file that failed or was skipped, and the totals."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.progress import MofNCompleteColumn, Progress, TextColumn

from litesplit.bulk.progress import FileStatus, Reporter
from litesplit.cli.views.tables import plain_console
from litesplit.logs import printable

_INPUT_STATUSES = FileStatus.DONE, FileStatus.ALREADY_DONE, FileStatus.FAILED


class Tally(Reporter):
    def __init__(self, show_bar: bool) -> None:
        self.counts = Counter[FileStatus]()
        self._notes = Counter[str]()
        self._console = plain_console(stderr=True)
        self._first_files: dict[str, str] = {}
        columns = (
            *Progress.get_default_columns()[1:],
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        # Standard output may carry results, which must not pass through the console.
        self._progress = Progress(*columns, console=self._console, redirect_stdout=False)
        self._progress.disable = not (show_bar and self._console.is_terminal)
        self._task = self._progress.add_task("")

    @contextmanager
    def running(self, total: int) -> Iterator[None]:
        """Show the bar meanwhile if this is a terminal, and the notes and totals afterwards."""
        self._progress.reset(self._task, total=total)
        with self._progress:
            yield
        for note, files in self._notes.items():
            first = f" The first is {self._first_files[note]}." if note in self._first_files else ""
            self.say(f"For {files:,} file(s): {note}{first}")
        shown = (
            f"{self.counts[status]:,} {status}"
            for status in FileStatus
            if self.counts[status] or status is FileStatus.DONE
        )
        self.say(f"Files: {', '.join(shown)}.")

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def show(self, text: str) -> None:
        self._progress.update(self._task, description=printable(text))

    def note(self, name: str, note: str) -> None:
        self._notes[note] += 1
        self._first_files.setdefault(note, name)

    def count(self, name: str, status: FileStatus, problem: str | None = None, notes: Iterable[str] = ()) -> None:
        self.counts[status] += 1
        self._notes.update(set(notes))
        self._progress.update(self._task, advance=status in _INPUT_STATUSES, description="")
        if problem:
            self.say(f"{name}: {problem}")
