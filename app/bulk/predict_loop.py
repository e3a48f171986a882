"""The loop of `predict`: find the inputs, pass those without results to a runner, and write what it gives."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from litesplit.bulk.input_names import Source
from litesplit.bulk.inputs import BulkFiles, Input, read_input, sha256
from litesplit.bulk.predictor import Predicted, Unread
from litesplit.bulk.released_names import NO_PATH, locate_sources
from litesplit.bulk.result_file import Printed, ResultFile
from litesplit.bulk.result_folder import write_problem
from litesplit.bulk.sinks.drawings import DrawingFolder
from litesplit.cli.views.progress import Fate, Tally, read_problem
from litesplit.engine.media.formats import File, Kind
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.predictor import Predictor
from litesplit.engine.tasks.settings import Task
from litesplit.errors import BadConfiguration, InputMismatch

# What to look for in folders, by what the model takes. One that takes an array may well take a waveform.
_KINDS = {
    "image": (Kind.IMAGE, Kind.ARRAY),
    "audio": (Kind.RECORDING, Kind.ARRAY),
    "array": (Kind.RECORDING, Kind.ARRAY),
    "text": (Kind.ARRAY,),
}
_KEPT = "Any earlier results are kept."
_NAME_TAKEN = "The name is another file's, so the results have a longer one."
_NAME_UNSURE = (
    f"{NO_PATH} Those of a like name came from other bytes, either another file's or this one's before an edit. "
    "Both are kept, under different names: --overwrite starts afresh."
)
_PLACE_TAKEN = (
    "The drawing has another name than the results: it had that before, or its place holds another input's drawing or "
    "a file of unknown origin, such as an earlier release's drawing, which only --overwrite replaces."
)


class _Running(NamedTuple):
    """An input that the runner holds."""

    # What the output knows it by.
    key: str
    sha256: str
    file: Input | None = None
    # Whether a later run would notice that its drawing is missing.
    needs_drawing: bool = False


class PredictLoop:
    def __init__(
        self, predictor: Predictor, arguments: Sequence[str], texts: Sequence[str], out: Path | None, draw: Path | None
    ) -> None:
        """Finds the inputs, and names what it skips. Raises if there is none."""
        takes_text, self._tally = predictor.takes == "text", Tally()
        if texts and not takes_text:
            raise InputMismatch("The model takes no text: give files in place of --text.")
        sentences = [each for each in arguments if takes_text and _is_sentence(each)]
        # A file of results holds each input once.
        self._texts = list(dict.fromkeys([*sentences, *texts])) if out else [*sentences, *texts]
        paths, kinds = [Path(each) for each in arguments if each not in sentences], _KINDS[predictor.takes]
        self._files = BulkFiles(paths, draw, kinds, takes_text=takes_text, written=out)
        self.total = self._files.count(self._tally.count) + len(self._texts)
        if not self.total:
            raise BadConfiguration(f"No input is {'a text' if takes_text else kinds[0]}, which the model takes.")
        for name in predictor.unused:
            self._tally.say(f"--{name.replace('_', '-')} means nothing for this model, and has no effect.")
        self._drawn_kinds = {Kind.IMAGE, *[Kind.ARRAY] * (predictor.task in (Task.IMAGE, Task.SEGMENTATION))}
        self._drawings: DrawingFolder | None = None
        self._running: dict[str, _Running] = {}

    def run(
        self,
        runner: Callable[[Iterator[File]], Iterator[Predicted]],
        encode: Callable[[Iterable[Prediction]], bytes],
        output: Printed | ResultFile,
        drawings: DrawingFolder | None,
        whole: bool,
        show_bar: bool,
    ) -> int:
        """Write the results of every input that has none yet, and return how many failed."""
        self._drawings, problem = drawings, None
        with self._tally.running(self.total, show_bar):
            if isinstance(output, ResultFile):
                self._locate_sources(output)
            # One after the other, since a text may be the same as a file's name.
            for part in chain(runner(self._pending_texts(output)), runner(self._pending_files(output, whole))):
                if part.fatal:
                    raise part.fatal
                output.write(encode(part.results))
                problem = problem or next((each.error for each in part.results if each.error), None)
                if part.is_last:
                    self._finish(part, problem, output)
                    problem = None
                else:
                    self._tally.show(f"{part.name} {timedelta(seconds=int(part.results[-1].end or 0))}")
        return self._tally.counts[Fate.FAILED]

    def _locate_sources(self, output: ResultFile) -> None:
        located = locate_sources(output.names, self._files, output.path.parent, self._tally.note, with_failed=True)
        if self._drawings:
            self._drawings.adopt(source for source in located if source.sha256)
        output.names.add(*located)

    def _finish(self, part: Predicted, problem: str | None, output: Printed | ResultFile) -> None:
        running = self._running.pop(part.name, None) or _Running(part.name, "")
        is_good = not problem
        if self._drawings and running.file and part.drawings:
            try:
                if (name := self._drawings.save(part.name, running.file, running.sha256, part.drawings)) != part.name:
                    self._tally.note(f"{part.name}, as {name}", _PLACE_TAKEN)
            except OSError as error:
                problem = write_problem(error)
                is_good = running.needs_drawing
        if not is_good and isinstance(output, ResultFile) and output.has_good_results(running.key):
            output.discard()
            problem = f"{problem} {_KEPT}"
        else:
            output.finish(running.key, running.sha256 if is_good else "")
        self._tally.count(part.name, Fate.FAILED if problem else Fate.DONE, problem, part.notes)

    def _pending_texts(self, output: Printed | ResultFile) -> Iterator[File]:
        for text in self._texts:
            # The mark keeps a text that starts like some format from being taken for it.
            digest = sha256(content := text.encode("utf-8-sig", "replace"))
            if output.is_done(key := output.key_of_text(text, digest), digest):
                self._tally.count(text, Fate.ALREADY_DONE)
            else:
                self._running[text] = _Running(key, digest)
                yield File(text, content)

    def _pending_files(self, output: Printed | ResultFile, whole: bool) -> Iterator[File]:
        remembers = isinstance(output, ResultFile) or bool(self._drawings)
        for file in self._files.walk():
            try:
                read = read_input(file.name, file.path, whole)
                digest = sha256(read.content) if remembers else ""
            except OSError as error:
                problem = read_problem(error, file.path)
                if isinstance(output, ResultFile) and output.may_have_good_results(file):
                    self._tally.count(file.name, Fate.FAILED, f"{problem} {_KEPT}")
                else:
                    # It passes through the runner, to keep its place among the results.
                    name = self._name(file, "", output) if remembers else file.name
                    yield Unread(name, problem.encode(errors="backslashreplace"))
                continue
            if not remembers:
                yield read
                continue
            name = self._name(file := file.with_content(digest), digest, output)
            kind = read.kind if self._drawings else None
            needs_drawing = kind in self._drawn_kinds
            if output.is_done(name, digest) and not (
                self._drawings and needs_drawing and not self._drawings.is_drawn(file, digest, kind is Kind.IMAGE)
            ):
                self._tally.count(name, Fate.ALREADY_DONE)
            else:
                self._running[name] = _Running(key=name, sha256=digest, file=file, needs_drawing=needs_drawing)
                yield read._replace(name=name)

    def _name(self, file: Input, digest: str, output: Printed | ResultFile) -> str:
        """The name of the file's results, which is the file's alone from here on."""
        own = output.names.own(file, digest)
        source = Source(own.name if own else self._new_name(file, digest, output), file.real, digest)
        if source != own:
            output.names.add(source)
        return source.name

    def _new_name(self, file: Input, digest: str, output: Printed | ResultFile) -> str:
        """The name that the file's drawing has, or else the shortest that no other file's results or drawing have."""
        drawings = self._drawings
        if drawings and (drawn := drawings.names.own(file, digest)) and not output.names.get(drawn.name):
            return drawn.name
        free = (name for name in file.longer_names() if not output.names.get(name))
        name = next(name for name in free if not drawings or drawings.is_free(name, file))
        if digest and output.has_unknown_sources and any(not each.path for each in output.names.named_like(file)):
            self._tally.note(f"{file.name}, as {name}", _NAME_UNSURE)
        elif name != file.name:
            self._tally.note(f"{file.name}, as {name}", _NAME_TAKEN)
        return name


def _is_sentence(argument: str) -> bool:
    """Whether this is a text itself: it has several words, and is neither a file nor like the name of one."""
    extension = os.path.splitext(argument)[1][1:]  # noqa: PTH122
    return len(argument.split()) > 1 and not os.path.lexists(argument) and not extension.isalnum()
