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
from litesplit.engine.backends.batch_row import complete
from litesplit.engine.dtypes import Array
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice, File, Files, Kernels, RunOptions
from litesplit.engine.runner import ModelRunner, Request
from litesplit.engine.tasks.files import decode_inputs, files_by_input
from litesplit.engine.tasks.ranking import top_of_request
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError
from litesplit.workers.own_process import open_own_device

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
    # Why a partition did not run as planned.
    notes: tuple[str, ...] = ()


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
        self._options = RunOptions(settings.signature, settings.choice, settings.precision)
        self._decoders = ThreadPoolExecutor(threads)

    def run(self, files: Iterable[File]) -> Iterator[Outcome]:
        batch: list[tuple[str, Request]] = []
        for name, decoding in self._decoded_ahead(files):
            try:
                batch.append((name, decoding.result()))
            except LitesplitError as error:
                yield Outcome(name, error=str(error))
            if sum(len(request.rows) for _, request in batch) >= self.batch_size:
                yield from self._run_batch(batch)
                batch = []
        yield from self._run_batch(batch)

    def run_all(self, files: Iterable[File]) -> list[Outcome]:
        return list(self.run(files))

    def _decoded_ahead(self, files: Iterable[File]) -> Iterator[tuple[str, "Future[Request]"]]:
        ahead: deque[tuple[str, Future[Request], int]] = deque()
        for file in files:
            ahead.append((file.name, self._decoders.submit(self._decode, file), len(file.content)))
            while len(ahead) > 2 * self.batch_size or sum(size for *_, size in ahead) > _BYTES_AHEAD:
                yield ahead.popleft()[:2]
        yield from (entry[:2] for entry in ahead)

    def _decode(self, file: File) -> Request:
        signature = self.runner.signature(self.settings.signature)
        parts = files_by_input(file, signature.inputs, self.limits)
        inputs = {name: self.settings.decoding._replace(files=[part]) for name, part in parts.items()}
        return self.runner.request(decode_inputs(self.runner, signature, inputs), self._options)

    def _run_batch(self, batch: list[tuple[str, Request]]) -> Iterator[Outcome]:
        complete(self.runner.start([request for _, request in batch], self.batch_size))
        for name, request in batch:
            try:
                yield self._outcome(name, request)
            except LitesplitError as error:
                yield Outcome(name, error=str(error))

    def _outcome(self, name: str, request: Request) -> Outcome:
        result, top_k = self.runner.result(request), self.settings.top_k
        top = {".json": orjson.dumps(top_of_request(self.runner, request, top_k))} if top_k else {}
        notes = tuple(partition.note for partition in result.partitions if partition.note)
        return Outcome(name, top | {".npz": _npz(result.outputs)}, notes=notes)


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
