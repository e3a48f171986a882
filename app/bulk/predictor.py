"""Predicting for many files with no server. Threads decode the next batch and read the last while this one computes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from litesplit.bulk.read_ahead import Piece, ReadAhead
from litesplit.config import Limits
from litesplit.engine.media.formats import File
from litesplit.engine.options import Kernels, RunOptions
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tasks.postprocess.drawing import drawings
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.predictor import Computed, Predictor
from litesplit.engine.tasks.preprocess.preprocessor import Prepared
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import InvalidSettings, LitesplitError, UnreadableFile, WorkerLost
from litesplit.workers.process_setup import open_own_device


@dataclass(frozen=True)
class PredictJob:
    options: RunOptions
    settings: Settings
    other_inputs: Mapping[str, Array]
    draw: bool


class Unread(File):
    """A file that could not be read, with why in place of its content."""

    __slots__ = ()


class Predicted(NamedTuple):
    """Results of one file. Those of a long recording come in several of these, one after the other."""

    name: str
    results: Sequence[Prediction]
    is_last: bool = True
    # What to write, by the suffix that it gets.
    drawings: Mapping[str, bytes] = {}
    # Why a partition did not run as planned.
    notes: tuple[str, ...] = ()
    # From another process: an error that every file would meet.
    fatal: LitesplitError | None = None


class BulkPredictor:
    def __init__(
        self,
        content: bytes,
        job: PredictJob,
        limits: Limits,
        batch_size: int | None,
        device: str,
        threads: int,
        kernels: Kernels,
        tile_cache: Path | None = None,
    ) -> None:
        opened = open_own_device(device, threads, kernels, tile_cache)
        runner = ModelRunner(read_model(content, limits), opened, threads, limits)
        self.predictor = Predictor(runner, job.options, job.settings, other_inputs=job.other_inputs)
        self._job, self._limits, self._pool = job, limits, ThreadPoolExecutor(threads)
        self._batch_size = batch_size or self.predictor.batch_size
        self._ahead = ReadAhead(self._prepare, lambda item: (1, item.nbytes), self._pool, self._batch_size)

    def run(self, files: Iterable[File]) -> Iterator[Predicted]:
        """The results, in the files' order. Raises an error that is no fault of any one file."""
        reading: list[Future[Predicted]] = []
        for batch in self._ahead.batches(files):
            if fatal := next((piece.error for piece in batch if isinstance(piece.error, InvalidSettings)), None):
                yield from (each.result() for each in reading)
                raise fatal
            computed = self._compute([item for piece in batch for item in piece.items])
            earlier, reading = (
                reading,
                [self._pool.submit(self._read, piece, list(islice(computed, len(piece.items)))) for piece in batch],
            )
            yield from (each.result() for each in earlier)
        yield from (each.result() for each in reading)

    def run_all(self, files: Iterable[File]) -> list[Predicted]:
        try:
            return list(self.run(files))
        except LitesplitError as error:
            return [Predicted("", (), fatal=error)]

    @staticmethod
    def lost(name: str, problem: str) -> Predicted:
        return Predicted(name, [Prediction.failed(shown_name(name), WorkerLost(problem))])

    def _prepare(self, file: File) -> Iterator[Prepared]:
        name = shown_name(file.name)
        if isinstance(file, Unread):
            raise UnreadableFile(f"The file {name[-120:]!r} cannot be read: {file.read().decode()}")
        yield from self.predictor.prepare(name, File(name, file.content))

    def _compute(self, items: Sequence[Prepared]) -> Iterator[Computed]:
        for first in range(0, len(items), self._batch_size):
            yield from self.predictor.run(items[first : first + self._batch_size])

    def _read(self, piece: Piece[Prepared], computed: Sequence[Computed]) -> Predicted:
        file, results = piece.file, [self.predictor.read(each) for each in computed]
        if piece.error:
            results.append(Prediction.failed(shown_name(file.name), piece.error))
        drawn = {}
        if self._job.draw and isinstance(file.content, bytes) and len(results) == 1 and not results[0].error:
            drawn = drawings(file.content, results[0], self._limits)
        notes = {partition.note for each in computed for partition in each.partitions if partition.note}
        return Predicted(file.name, results, not piece.rest, drawn, tuple(notes))


def shown_name(name: str) -> str:
    """The name as valid text. A file's name may hold bytes of another encoding."""
    return name.encode(errors="backslashreplace").decode()
