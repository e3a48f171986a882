"""Running many files through one model with no server: decoded in threads, and run in batches."""

import io
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from litesplit.config import MIB, Limits
from litesplit.engine.autotune import tune
from litesplit.engine.backends.batch_row import complete
from litesplit.engine.backends.loaded_model import LoadedModel
from litesplit.engine.backends.torch.device import open_device
from litesplit.engine.dtypes import Array
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice, File, Files, Kernels
from litesplit.engine.samples import Samples
from litesplit.engine.tasks.files import files_by_input
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError

_BYTES_AHEAD = 128 * MIB


@dataclass(frozen=True)
class BulkSettings:
    """All that the results depend on, apart from the model."""

    signature: str
    choice: Choice
    precision: Precision
    # Its files are left empty.
    decoding: Files
    top_k: int


class Outcome(NamedTuple):
    name: str
    # What to write, by the suffix that it gets. The last marks the file as done.
    results: Mapping[str, bytes] = {}
    error: str | None = None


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
        self.model = LoadedModel(
            read_model(content, limits), open_device(device, threads, kernels, tile_cache), threads
        )
        self._decoders = ThreadPoolExecutor(threads)

    def run(self, files: Iterable[File]) -> Iterator[Outcome]:
        batch: list[tuple[str, Samples]] = []
        for name, decoding in self._decoded_ahead(files):
            try:
                batch.append((name, decoding.result()))
            except LitesplitError as error:
                yield Outcome(name, error=str(error))
            if sum(len(samples.rows) for _, samples in batch) >= self.batch_size:
                yield from self._run_batch(batch)
                batch = []
        yield from self._run_batch(batch)

    def run_all(self, files: Iterable[File]) -> list[Outcome]:
        return list(self.run(files))

    def _decoded_ahead(self, files: Iterable[File]) -> Iterator[tuple[str, "Future[Samples]"]]:
        ahead: deque[tuple[str, Future[Samples], int]] = deque()
        for file in files:
            ahead.append((file.name, self._decoders.submit(self._decode, file), len(file.content)))
            while len(ahead) > 2 * self.batch_size or sum(size for *_, size in ahead) > _BYTES_AHEAD:
                yield ahead.popleft()[:2]
        yield from (entry[:2] for entry in ahead)

    def _decode(self, file: File) -> Samples:
        key = self.settings.signature
        parts = files_by_input(file, self.model.signatures[key].inputs, self.limits)
        inputs = {name: self.settings.decoding._replace(files=[part]) for name, part in parts.items()}
        return self.model.samples(key, inputs, self.limits)

    def _run_batch(self, batch: list[tuple[str, Samples]]) -> Iterator[Outcome]:
        model, key, choice, precision = (
            self.model,
            self.settings.signature,
            self.settings.choice,
            self.settings.precision,
        )
        rows = [[model.row(key, sample) for sample in samples.rows] for _, samples in batch]
        waiting = [row for own in rows for row in own]

        def fastest() -> list[int]:
            try:
                return list(tune(model, key, choice, precision, batch[0][1].rows[0])["ops_to_replace"])
            except LitesplitError:
                return []

        for start in range(0, len(waiting), self.batch_size):
            complete(model.executable(key, choice, precision, fastest).run(waiting[start : start + self.batch_size]))
        for (name, samples), own in zip(batch, rows, strict=True):
            try:
                arrays = _npz(model.outputs(key, samples, own))
            except LitesplitError as error:
                yield Outcome(name, error=str(error))
                continue
            top = (
                {".json": orjson.dumps(model.top(key, samples, own, self.settings.top_k))}
                if self.settings.top_k
                else {}
            )
            yield Outcome(name, top | {".npz": arrays})


def _npz(arrays: Mapping[str, Array]) -> bytes:
    """`numpy.savez` takes names as keywords, among which some are its own."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype({"O": bytes, "V": np.float32}.get(array.dtype.kind, array.dtype), copy=False)
            # A name from a model must not become a path outside the folder that someone unzips this in.
            with archive.open(f"{name.replace('..', '__').lstrip('/')}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)
    return packed.getvalue()
