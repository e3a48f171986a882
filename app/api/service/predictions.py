"""The way of `/predict`: each input through a decoder, the shared batcher and a decoder again, several at a time."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from litesplit.api.codec.schemas.inference import PredictFields
from litesplit.api.service.inference import Allowance
from litesplit.api.service.service import Service
from litesplit.engine.media.formats import START_BYTES, Kind, kind_of
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tasks.predictions import Origin, text_name
from litesplit.engine.tasks.settings import NO_SETTINGS, Settings
from litesplit.engine.tensors.outputs import BatchOutputs, last_partitions
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import DecoderCrashed, OutOfMemory, TooLarge
from litesplit.store.models import Record
from litesplit.workers.ipc.codec import packed_settings
from litesplit.workers.ipc.messages import (
    Decode,
    Infer,
    Inferred,
    ModelBatch,
    Postprocess,
    Postprocessed,
    PredictInput,
    Preprocess,
)
from litesplit.workers.pool.decoders import retrying

# Small inputs go to a decoder together, up to so many and so many bytes.
_CHUNK_INPUTS, _CHUNK_BYTES = 64, 1 << 16
# For each decoder, the chunks of one request that are under way: enough to keep it busy while others are with a worker.
_CHUNKS_FOR_A_DECODER = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class PredictRequest:
    fields: PredictFields
    settings: Settings
    inputs: Sequence[PredictInput]
    # Files under any other name, which must be that of one of the model's inputs.
    other_inputs: Mapping[str, Array]


class ChunkResults(NamedTuple):
    """Some results of a chunk, which are put in the order of their positions."""

    position: int
    json: Array
    results: int


def _chunks(inputs: Sequence[PredictInput]) -> Iterator[Sequence[PredictInput]]:
    start = size = 0
    for position, given in enumerate(inputs):
        length = len(given if isinstance(given, str) else given[1])
        if position > start and (position - start == _CHUNK_INPUTS or size + length > _CHUNK_BYTES):
            yield inputs[start:position]
            start, size = position, 0
        size += length
    yield inputs[start:]


class PredictRun:
    """One request, from its inputs to their results."""

    def __init__(
        self,
        service: Service,
        record: Record,
        signature: str,
        *,
        request: PredictRequest,
        saved: Settings,
        allowance: Allowance,
    ) -> None:
        self._service = service
        self._record = record
        self._signature = signature
        self._request = request
        self._saved = saved
        self._allowance = allowance
        self._settings = packed_settings(request.settings, saved)
        self._plan = service.plan(request.fields)
        self._began = time.monotonic()
        self._deadline = service.deadline(request.fields.timeout_ms)
        self._chunks = list(_chunks(request.inputs))
        self._other_inputs: dict[str, Array] = {}
        # For each input that has been read, whether it is an array. The settings also apply to further inputs.
        kinds = {kind_of(content[:START_BYTES].tobytes()) for content in request.other_inputs.values()}
        self._are_arrays = {False} if kinds - {Kind.ARRAY} else set()
        self._result_bytes = 0
        self.result_count = 0
        self.summary = b""
        # Its largest batch, its longest wait, and the time of all its batches.
        self.ran = Inferred.unrun(self.model_id, *self._plan)
        # For each model, what ran its last batch, or an earlier one that fell back.
        self._partitions: dict[str, Sequence[PartitionRun]] = {}

    @property
    def model_id(self) -> str:
        return str(self._record["id"])

    @property
    def partitions(self) -> tuple[PartitionRun, ...]:
        return tuple(partition for own in self._partitions.values() for partition in own)

    @property
    def compute_ms(self) -> float:
        """Its batches may have run side by side, or as one."""
        return round(min(self.ran.compute_ms, 1000 * (time.monotonic() - self._began)), 3)

    async def results(self) -> list[Array]:
        """The JSON of the results in order, each array with one or several."""
        if self._request.other_inputs:
            await self._decode_other_inputs()
        if len(self._chunks) == 1:
            return await self._results_of(self._chunks[0])
        found: dict[int, list[Array]] = {}
        waiting = enumerate(self._chunks)

        async def take_chunks() -> None:
            for position, chunk in waiting:
                found[position] = await self._results_of(chunk)

        # A chunk has up to two calls out, and a request must not fill the queue by itself.
        most = max(self._service.config.limits.max_queue // 2, 1)
        width = min(_CHUNKS_FOR_A_DECODER * self._service.decoders.count, most)
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(width, len(self._chunks))):
                    tasks.create_task(take_chunks())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results for position in sorted(found) for results in found[position]]

    async def _decode_other_inputs(self) -> None:
        # They count as saved ones, which are not refused where they do not apply to a further input.
        settings = packed_settings(NO_SETTINGS, Settings(**self._saved.given() | self._request.settings.given()))
        files = {name: [(name, content)] for name, content in self._request.other_inputs.items()}
        job = Decode(self.model_id, self._signature, settings=settings, files=files)
        self._other_inputs = await retrying(partial(self._service.decoders.call, job, self._deadline))
        self._allowance.add(sum(array.nbytes for array in self._other_inputs.values()), is_complete=True)

    async def _results_of(self, chunk: Sequence[PredictInput]) -> list[Array]:
        """The chunk's results. An input that ends its decoder or exhausts its memory is found, and fails alone."""
        try:
            return await retrying(partial(self._attempt, chunk))
        except (DecoderCrashed, OutOfMemory) as error:
            if len(chunk) > 1:
                return [results for given in chunk for results in await self._results_of([given])]
            self._check_only_input([error])
            name = text_name(chunk[0]) if isinstance(chunk[0], str) else chunk[0][0]
            results = await retrying(partial(self._failed, Origin(name, error=error)))
            self._count(1, results.nbytes)
            return [results]

    async def _failed(self, origin: Origin) -> Array:
        return await self._postprocess([origin], ())

    async def _attempt(self, chunk: Sequence[PredictInput]) -> list[Array]:
        found: list[ChunkResults] = []
        try:
            await self._run(chunk, found)
        except Exception:
            # The chunk may be run again.
            self.result_count -= sum(each.results for each in found)
            self._result_bytes -= (size := sum(each.json.nbytes for each in found))
            self._allowance.remove(size)
            raise
        return [each.json for each in sorted(found, key=lambda each: each.position)]

    async def _run(self, chunk: Sequence[PredictInput], found: list[ChunkResults]) -> None:
        """Add the chunk's results to those `found`, and count them, as they come."""
        is_long = len(self._chunks) > 1
        job = Preprocess(
            model_id=self.model_id,
            signature=self._signature,
            settings=self._settings,
            inputs=chunk,
            other_inputs=self._other_inputs,
            is_long=is_long,
        )
        async with aclosing(self._service.decoders.batches(job, self._deadline)) as batches:
            async for batch in batches:
                is_long |= batch.cursor is not None
                self._check_only_input([origin.error for origin in batch.origins])
                samples = ModelBatch(self.model_id, self._signature, inputs=batch.inputs, rows=batch.rows)
                parts = await self._infer(samples, is_long) if batch.rows else ()
                found.append(
                    ChunkResults(0, await self._postprocess(batch.origins, parts, is_long), len(batch.origins))
                )
                self._count(len(batch.origins), found[-1].json.nbytes)

    async def _infer(self, batch: ModelBatch, is_long: bool) -> Sequence[BatchOutputs]:
        job = Infer(
            model_id=batch.model_id,
            signature=batch.signature,
            inputs=batch.inputs,
            rows=batch.rows,
            target_options=self._plan[0],
            precision=self._plan[1],
            is_separate=True,
            is_long=is_long,
            windows=batch.windows,
        )
        size = sum([each.nbytes for each in (batch.windows or batch.inputs).values()])
        try:
            self._allowance.add(size, is_complete=True)
            inferred = await self._service.pool.infer(job, self._deadline)
        finally:
            self._allowance.remove(size)
        self._check_only_input([part.error for part in inferred.parts])
        self.ran = inferred._replace(
            parts=(),
            batch_size=max(inferred.batch_size, self.ran.batch_size),
            queue_ms=max(inferred.queue_ms, self.ran.queue_ms),
            compute_ms=inferred.compute_ms + self.ran.compute_ms,
        )
        self._partitions[batch.model_id] = last_partitions(self._partitions.get(batch.model_id, ()), inferred.parts)
        return inferred.parts

    async def _postprocess(
        self, origins: Sequence[Origin], parts: Sequence[BatchOutputs], is_long: bool = False
    ) -> Array:
        self._are_arrays.update([origin.is_array for origin in origins if not origin.error])
        job = Postprocess(
            model_id=self.model_id,
            signature=self._signature,
            settings=self._settings,
            origins=origins,
            parts=parts,
            is_long=is_long,
            only_arrays=self._are_arrays == {True},
        )
        done: Postprocessed = await self._service.decoders.call(job, self._deadline)
        # Another chunk may have shown meanwhile that it no longer holds.
        if job.only_arrays == (self._are_arrays == {True}):
            self.summary = done.summary
        # A copy, since the slot that it lies in may be far larger.
        return done.results.copy()

    def _count(self, results: int, size: int) -> None:
        limits = self._service.config.limits
        self.result_count += results
        self._result_bytes += size
        self._allowance.add(size, is_complete=True)
        limits.check_reply(self._result_bytes, "results")
        if self.result_count > limits.max_samples:
            raise TooLarge(f"The inputs give more results than {limits.named('max_samples')}: send less at once.")

    def _check_only_input(self, errors: Sequence[Exception | None]) -> None:
        """A request whose only input has no room is refused as a whole."""
        for error in errors if len(self._request.inputs) == 1 else ():
            if isinstance(error, OutOfMemory):
                raise error
