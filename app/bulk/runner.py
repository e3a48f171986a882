"""Running many files through one model with no server: decoded in threads, and run in batches."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import orjson

from litesplit.bulk.read_ahead import Piece, ReadAhead
from litesplit.bulk.sinks.npz import GrowingNpz, npz
from litesplit.config import Limits
from litesplit.engine.media.arrays import read_arrays
from litesplit.engine.media.formats import File, Kind
from litesplit.engine.options import Kernels, Precision, RunOptions, TargetOptions
from litesplit.engine.runtime.backends.batch_row import complete
from litesplit.engine.runtime.runner import ModelRunner, Request
from litesplit.engine.tasks.postprocess.ranking import top_of_request
from litesplit.engine.tasks.predictor import detect_task
from litesplit.engine.tasks.preprocess.preprocessor import Preprocessor
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError
from litesplit.workers.process_setup import open_own_device

_OWN_RATE = "The model states no sample rate, so each recording was taken at its own: give --sample-rate to resample."


@dataclass(frozen=True)
class BulkSettings:
    """All that the results depend on, apart from the model."""

    signature: str
    target_options: TargetOptions
    precision: Precision
    decoding: Settings
    top_k: int

    def recorded(self) -> dict[str, Any]:
        """The settings for a folder's manifest."""
        given = self.decoding
        later = {"hop": given.hop, "resize": given.resize, "half_pixel": given.half_pixel}
        return {
            "signature": self.signature,
            "choice": self.target_options,
            "precision": self.precision,
            "decoding": [(), given.mean or (), given.std or (), given.sample_rate or 0],
            "top_k": self.top_k,
        } | {name: value for name, value in later.items() if value is not None}


class Outcome(NamedTuple):
    name: str
    # What to write, by the suffix that it gets. The .npz comes last.
    results: Mapping[str, bytes | IO[bytes]] = {}
    error: str | None = None
    # Why a partition did not run as planned.
    notes: tuple[str, ...] = ()


@dataclass
class _Gathered:
    """The results of one file so far."""

    windows: GrowingNpz = field(default_factory=GrowingNpz)
    # Those of a file that is one request.
    arrays: bytes | None = None
    top: dict[str, Any] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    error: LitesplitError | None = None


class BulkRunner:
    def __init__(
        self,
        content: bytes,
        settings: BulkSettings,
        limits: Limits,
        batch_size: int,
        device: str,
        threads: int,
        kernels: Kernels,
        tile_cache: Path | None = None,
    ) -> None:
        self.settings, self.limits, self.batch_size = settings, limits, batch_size
        opened = open_own_device(device, threads, kernels, tile_cache)
        self.runner = ModelRunner(read_model(content, limits), opened, threads, limits)
        self._options = RunOptions(settings.signature, settings.target_options, settings.precision)
        self._model = detect_task(self.runner, settings.signature)
        self._preprocessor = Preprocessor(self._model, limits, settings.decoding)
        self._ahead = ReadAhead(self._decode, _measure, ThreadPoolExecutor(threads), batch_size)

    def run(self, files: Iterable[File]) -> Iterator[Outcome]:
        gathered, is_first = _Gathered(), True
        for batch in self._ahead.batches(files):
            complete(self.runner.start([request for piece in batch for request in piece.items], self.batch_size))
            for piece in batch:
                try:
                    self._gather(gathered, piece, is_whole=is_first and not piece.rest and len(piece.items) == 1)
                except LitesplitError as error:
                    gathered.error = gathered.error or error
                if is_first := not piece.rest:
                    yield self._outcome(piece.file, gathered)
                    gathered = _Gathered()

    def run_all(self, files: Iterable[File]) -> list[Outcome]:
        """The outcomes with their results as bytes, which can be sent to another process."""
        return [
            each._replace(results={key: x if isinstance(x, bytes) else x.read() for key, x in each.results.items()})
            for each in self.run(files)
        ]

    @staticmethod
    def lost(name: str, problem: str) -> Outcome:
        return Outcome(name, error=problem)

    def _decode(self, file: File) -> Iterator[Request]:
        """One request, or one for each window of a recording that has several."""
        names = [port.name for port in self._model.ports.inputs]
        if len(names) > 1:
            yield self.runner.request(read_arrays(file, names, self.limits), self._options)
            return
        samples = (each.inputs for each in self._preprocessor.for_input(names[0], file))
        first = list(islice(samples, 2))
        for inputs in chain(first, samples):
            yield self.runner.request({name: x[None] if first[1:] else x for name, x in inputs.items()}, self._options)

    def _gather(self, gathered: _Gathered, piece: Piece[Request], is_whole: bool) -> None:
        if piece.error:
            raise piece.error
        results, top_k = [self.runner.result(request) for request in piece.items], self.settings.top_k
        gathered.notes |= {partition.note for result in results for partition in result.partitions if partition.note}
        if is_whole:
            gathered.arrays = npz(results[0].outputs)
            gathered.top = top_of_request(self.runner, piece.items[0], top_k) if top_k else {}
            return
        for request, result in zip(piece.items, results, strict=True):
            gathered.windows.extend(result.outputs)
            for name, ranked in top_of_request(self.runner, request, top_k).items() if top_k else ():
                gathered.top.setdefault(name, []).extend(ranked)

    def _outcome(self, file: File, gathered: _Gathered) -> Outcome:
        if gathered.error:
            return Outcome(file.name, error=str(gathered.error))
        if file.kind is Kind.RECORDING and not self._knows_rate():
            gathered.notes.add(_OWN_RATE)
        results: dict[str, bytes | IO[bytes]] = {".json": orjson.dumps(gathered.top)} if self.settings.top_k else {}
        results[".npz"] = gathered.arrays or gathered.windows.finish()
        return Outcome(file.name, results, notes=tuple(gathered.notes))

    def _knows_rate(self) -> bool:
        return any(self._preprocessor.sound_settings(port).sample_rate for port in self._model.ports.inputs)


def _measure(request: Request) -> tuple[int, int]:
    return len(request.rows), sum(array.nbytes for array in request.held)
