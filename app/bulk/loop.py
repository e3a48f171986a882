"""The loop of a bulk run: name each input, pass those that are not done to a runner, and give the sinks its results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta

from litesplit.bulk.inputs import BulkInputs, InputFile, LoadedInput
from litesplit.bulk.job import BulkJob
from litesplit.bulk.journal import JournalEntry
from litesplit.bulk.locating import NO_PATH, locate_inputs
from litesplit.bulk.pipelines import ResultPart, Runner
from litesplit.bulk.progress import FileStatus, Reporter
from litesplit.bulk.sinks.rows import RowFile
from litesplit.bulk.sinks.sink import ResumableSink, Sink, SinkError
from litesplit.bulk.upgrade import upgrade_journal
from litesplit.engine.media.formats import Kind

_KEPT = "Any earlier results are kept."
_NAME_TAKEN = "The name is another file's, so the results have a longer one."
_NAME_UNSURE = (
    f"{NO_PATH} Those of a like name came from other bytes, either another file's or this one's before an edit. "
    "Both are kept, under different names: --overwrite starts afresh."
)


class BulkLoop:
    def __init__(self, sinks: Sequence[Sink], reporter: Reporter, notes: Mapping[Kind, Sequence[str]] = {}) -> None:
        """The first sink names the results, and commits them last. `notes` are for each finished input of a kind."""
        self._sinks = sinks
        self._resumable = [sink for sink in sinks if isinstance(sink, ResumableSink)]
        # What is printed is never done before.
        self._resumes = len(self._resumable) == len(sinks)
        self._reporter = reporter
        self._notes = notes
        self._has_pathless = False
        # The names of the inputs that the runner holds, which no journal has yet.
        self._running: set[str] = set()

    def run(self, job: BulkJob, inputs: BulkInputs, runner: Runner, *, total: int, whole: bool) -> None:
        """With `whole`, the runner gets the bytes of every input, and no paths."""
        with ExitStack() as stack:
            for sink in self._resumable:
                with sink.journal.locked():
                    if isinstance(sink, RowFile):
                        upgrade_journal(sink, job, inputs.texts)
                    stack.enter_context(sink.opened())
            with self._reporter.running(total):
                if self._resumes:
                    self._locate(inputs)
                loaded = inputs.load(whole=whole, hashed=bool(self._resumable))
                self._write(runner(self._pending(loaded) if self._resumable else loaded))

    def _locate(self, inputs: BulkInputs) -> None:
        """Find the inputs of entries with no path. What the other sinks have under their names is theirs too."""
        first, *others = self._resumable
        located = locate_inputs(first.journal, inputs, first.path.parent, self._reporter.note)
        for journal in (sink.journal for sink in others):
            with journal.locked():
                unowned = (x for x in located if x.is_done and journal.has_results(x.name) and not journal.get(x.name))
                journal.add(*(JournalEntry(entry.name, entry.path, entry.sha256) for entry in unowned))
        with first.journal.locked():
            first.journal.add(*located)
        self._has_pathless = bool(first.journal.without_path())

    def _pending(self, inputs: Iterable[LoadedInput]) -> Iterator[LoadedInput]:
        """The inputs that some sink lacks, each with the name of its results."""
        sinks = self._resumable
        for loaded in inputs:
            if loaded.problem and self._resumes and sinks[0].may_have_results(loaded.file):
                self._reporter.count(loaded.shown_name, FileStatus.FAILED, f"{loaded.problem} {_KEPT}")
                continue
            entries = [sink.journal.find(loaded.file) for sink in sinks]
            loaded = loaded._replace(name=entries[0].name if entries[0] else self._new_name(loaded.file, entries))
            try:
                may_be_done = self._resumes and not loaded.problem
                if may_be_done and all(sink.is_done(loaded, x) for sink, x in zip(sinks, entries, strict=True)):
                    self._reporter.count(loaded.shown_name, FileStatus.ALREADY_DONE)
                    continue
            except SinkError as error:
                self._reporter.count(loaded.file.name, FileStatus.FAILED, str(error))
                continue
            self._running.add(loaded.name)
            yield loaded

    def _new_name(self, file: InputFile, entries: Sequence[JournalEntry | None]) -> str:
        """The name that another sink has for the input, or else the shortest that is free in all."""
        first = self._resumable[0]
        if not first.lengthens_names:
            return file.name
        for name in (entry.name for entry in entries if entry):
            if name not in self._running and first.is_free(name, file):
                return name
        names = (name for name in file.longer_names() if name not in self._running)
        name = next(name for name in names if all(sink.is_free(name, file) for sink in self._resumable))
        if file.sha256 and self._has_pathless and any(not entry.path for entry in first.journal.named_like(file)):
            self._reporter.note(f"{file.name}, as {name}", _NAME_UNSURE)
        elif name != file.name:
            self._reporter.note(f"{file.name}, as {name}", _NAME_TAKEN)
        return name

    def _write(self, parts: Iterable[ResultPart]) -> None:
        problem = None
        notes: set[str] = set()
        for part in parts:
            errors = (each.error for each in part.predictions if each.error)
            problem = problem or next(errors, str(part.error) if part.error else None)
            notes.update(part.notes)
            try:
                for sink in self._sinks:
                    sink.write(part)
                if part.is_last and not problem:
                    for sink in reversed(self._sinks):
                        sink.commit(part)
            except SinkError as error:
                problem = problem or str(error)
            if part.is_last:
                self._finish(part, problem, notes)
                problem = None
                notes = set()
            elif part.predictions:
                last = part.predictions[-1]
                reached = f"line {last.line:,}" if last.line else timedelta(seconds=int(last.end or last.start or 0))
                self._reporter.show(f"{part.input.shown_name} {reached}")

    def _finish(self, last: ResultPart, problem: str | None, notes: set[str]) -> None:
        self._running.discard(last.input.name)
        if problem:
            kept = [sink.fail(last) for sink in self._sinks]
            problem = f"{problem} {_KEPT}" if any(kept) else problem
        elif self._notes:
            notes.update(self._notes.get(last.input.kind, ()))
        self._reporter.count(last.input.shown_name, FileStatus.FAILED if problem else FileStatus.DONE, problem, notes)
