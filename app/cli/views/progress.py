"""What a bulk command says on standard error: its progress, each file that failed or was skipped, and the totals."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from rich.progress import MofNCompleteColumn, Progress, TextColumn

from litesplit.cli.views.tables import plain_console
from litesplit.logs import printable


class Fate(StrEnum):
    DONE = "done"
    ALREADY_DONE = "already done"
    FAILED = "failed"
    OTHER_KIND = "of other kinds passed over"
    HIDDEN = "hidden ones passed over"
    REPEATED = "repeated ones passed over"


_INPUT_FATES = Fate.DONE, Fate.ALREADY_DONE, Fate.FAILED


class Tally:
    def __init__(self) -> None:
        self.counts, self._notes, self._console = Counter[Fate](), Counter[str](), plain_console(stderr=True)
        self._first_files: dict[str, str] = {}
        columns = (
            *Progress.get_default_columns()[1:],
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        # Standard output may carry results, which must not pass through the console.
        self._progress = Progress(*columns, console=self._console, redirect_stdout=False)
        self._task = self._progress.add_task("")

    @contextmanager
    def running(self, total: int, show_bar: bool = True) -> Iterator[None]:
        """Show the bar meanwhile if this is a terminal, and the notes and totals afterwards."""
        self._progress.disable = not (show_bar and self._console.is_terminal)
        self._progress.reset(self._task, total=total)
        with self._progress:
            yield
        for note, files in self._notes.items():
            first = f" The first is {self._first_files[note]}." if note in self._first_files else ""
            self.say(f"For {files:,} file(s): {note}{first}")
        shown = (f"{self.counts[fate]:,} {fate}" for fate in Fate if self.counts[fate] or fate is Fate.DONE)
        self.say(f"Files: {', '.join(shown)}.")

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def show(self, text: str) -> None:
        """Put the text beside the bar, until the next file is counted."""
        self._progress.update(self._task, description=printable(text))

    def note(self, name: str, note: str) -> None:
        """Count a note for the end, where it names the first of its files."""
        self._notes[note] += 1
        self._first_files.setdefault(note, name)

    def count(self, name: str, fate: Fate, problem: str | None = None, notes: Iterable[str] = ()) -> None:
        self.counts[fate] += 1
        self._notes.update(set(notes))
        self._progress.update(self._task, advance=fate in _INPUT_FATES, description="")
        if problem:
            self.say(f"{name}: {problem}")


def read_problem(error: OSError, path: object) -> str:
    """Why the input at this path could not be read."""
    return f"{error.strerror}{'' if error.filename in (None, str(path)) else f': {error.filename}'}."
