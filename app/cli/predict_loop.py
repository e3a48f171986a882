"""The loop of `predict`: find the inputs, pass those without results to a runner, and write what it gives."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import chain
from pathlib import Path

from litesplit.cli.bulk_files import BulkFiles, read_input, sha256
from litesplit.cli.bulk_results import name_before, write_problem
from litesplit.cli.bulk_tally import Fate, Tally, read_problem
from litesplit.cli.replacing import write_files
from litesplit.cli.result_file import Printed, ResultFile
from litesplit.engine.predictions import Prediction
from litesplit.engine.requests import File
from litesplit.engine.tasks import drawing
from litesplit.engine.tasks.kinds import Kind, kind_of
from litesplit.engine.tasks.predictor import Predictor
from litesplit.errors import BadConfiguration, InputMismatch
from litesplit.workers.bulk_predictor import Predicted, Unread
from litesplit.workers.read_ahead import InputFile

# What to look for in folders, by what the model takes. One that takes an array may well take a waveform.
_KINDS = {
    "image": (Kind.IMAGE, Kind.ARRAY),
    "audio": (Kind.RECORDING, Kind.ARRAY),
    "array": (Kind.RECORDING, Kind.ARRAY),
    "text": (Kind.ARRAY,),
}


class PredictLoop:
    def __init__(
        self, predictor: Predictor, arguments: Sequence[str], texts: Sequence[str], out: Path | None, draw: Path | None
    ) -> None:
        """Finds the inputs, and names what it skips. Raises if there is none."""
        takes_text, self._draw, self._tally = predictor.takes == "text", draw, Tally()
        if texts and not takes_text:
            raise InputMismatch("The model takes no text: give files in place of --text.")
        sentences = [each for each in arguments if takes_text and _is_sentence(each)]
        # A file of results holds each input once.
        self._texts = list(dict.fromkeys([*sentences, *texts])) if out else [*sentences, *texts]
        paths, kinds = [Path(each) for each in arguments if each not in sentences], _KINDS[predictor.takes]
        self._files = BulkFiles(paths, draw, kinds, takes_text=takes_text, written=out, longer_names=True)
        self.total = self._files.count(self._tally.count) + len(self._texts)
        if not self.total:
            raise BadConfiguration(f"No input is {'a text' if takes_text else kinds[0]}, which the model takes.")
        for name in predictor.unused:
            self._tally.say(f"--{name.replace('_', '-')} means nothing for this model, and has no effect.")
        # The hash of each input that the runner holds.
        self._running: dict[str, str] = {}

    def run(
        self,
        runner: Callable[[Iterator[InputFile]], Iterator[Predicted]],
        encode: Callable[[Iterable[Prediction]], bytes],
        output: Printed | ResultFile,
        whole: bool,
        show_bar: bool,
    ) -> int:
        """Write the results of every input that has none yet, and return how many failed."""
        problem = None
        with self._tally.running(self.total, show_bar):
            for part in runner(self._pending(output, whole)):
                if part.fatal:
                    raise part.fatal
                output.write(encode(part.results))
                problem = problem or next((each.error for each in part.results if each.error), self._save(part))
                if not part.is_last:
                    self._tally.show(f"{part.name} {timedelta(seconds=int(part.results[-1].end or 0))}")
                    continue
                input_sha256 = self._running.pop(part.name, "")
                output.finish(part.name, "" if problem else input_sha256)
                self._tally.count(part.name, Fate.FAILED if problem else Fate.DONE, problem, part.notes)
                problem = None
        return self._tally.counts[Fate.FAILED]

    def _pending(self, output: Printed | ResultFile, whole: bool) -> Iterator[InputFile]:
        # The mark keeps a text that starts like some format from being taken for it.
        texts = ((text, text.encode("utf-8-sig", "replace")) for text in self._texts)
        sources: Iterator[tuple[str, bytes | Path]] = chain(texts, self._files.walk())
        for name, source in sources:
            try:
                file = read_input(name, source, whole) if isinstance(source, Path) else File(name, source)
                input_sha256 = sha256(file.content) if output.remembers else ""
            except OSError as error:
                # It passes through the runner, to keep its place among the results.
                yield Unread(name, read_problem(error, source).encode(errors="backslashreplace"))
                continue
            if output.is_done(name, input_sha256) and not self._lacks_drawing(file):
                self._tally.count(name, Fate.ALREADY_DONE)
            else:
                self._running[name] = input_sha256
                yield file

    def _save(self, part: Predicted) -> str | None:
        """Write the input's drawings. Returns why not, if they cannot be."""
        files = {self._drawing(part.name, suffix): content for suffix, content in part.drawings.items()}
        try:
            for path in files:
                path.parent.mkdir(parents=True, exist_ok=True)
            write_files(files)
        except OSError as error:
            return write_problem(error)
        return None

    def _drawing(self, name: str, suffix: str) -> Path:
        assert self._draw
        return self._draw / f"{name_before(name, drawing.MASK_SUFFIX)}{suffix}"

    def _lacks_drawing(self, file: InputFile) -> bool:
        is_drawn = self._draw and isinstance(file, File) and kind_of(file.content) is Kind.IMAGE
        return bool(is_drawn) and not any(self._drawing(file.name, suffix).exists() for suffix in drawing.SUFFIXES)


def _is_sentence(argument: str) -> bool:
    """Whether this is a text itself: it has several words, and is neither a file nor like the name of one."""
    extension = os.path.splitext(argument)[1][1:]  # noqa: PTH122
    return len(argument.split()) > 1 and not os.path.lexists(argument) and not extension.isalnum()
