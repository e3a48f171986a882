"""The way of `/predict` for a bundle: a decoder leads each input, and its members' calls go to the shared batcher."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

import numpy as np

from litesplit.api.service.bundles import members_of
from litesplit.api.service.catalog import require_runnable
from litesplit.api.service.predictions import ChunkResults, PredictRun
from litesplit.engine.options import Precision, TargetOptions, prefers_torch
from litesplit.engine.results.encoding import to_json
from litesplit.engine.tasks.predictions import Origin, Prediction
from litesplit.engine.tasks.settings import nothing_to_track
from litesplit.engine.tensors.outputs import BatchOutputs
from litesplit.engine.tflite.bundles import naming_member
from litesplit.engine.tflite.dtypes import Array
from litesplit.workers.ipc.messages import FindLandmarks, Infer, LandmarkRound, PredictInput, SequenceStep
from litesplit.workers.pool.link import Delivery


class LandmarkRun(PredictRun):
    # For a step of a sequence. Its `state` is the last step's until this one has its result.
    _step: Delivery | None = None

    async def begin_step(self, step: SequenceStep, delivery: Delivery) -> None:
        """Take the sequence's state from its worker, which holds later steps back until the `delivery` is settled."""
        target_options, precision = self._plan
        job = Infer(
            model_id=self.model_id,
            signature="",
            inputs={},
            rows=0,
            target_options=target_options,
            precision=precision,
            step=step,
        )
        held = await self._service.pool.infer(job, self._deadline, delivery)
        # The name may have moved, and the sequence stays on its own model, under its own plan.
        self._record = await self._service.runnable(held.model_id)
        if not self._record.get("members"):
            raise nothing_to_track()
        if held.target != target_options.target:
            target_options = TargetOptions(held.target)
        self._plan = target_options, Precision(held.precision)
        delivery.state = held.state
        self._step = delivery

    async def results(self) -> list[Array]:
        for path, member in (await members_of(self._service.catalog, self._record)).items():
            with naming_member(path):
                require_runnable(member)
        return await super().results()

    async def _run(self, chunk: Sequence[PredictInput], found: list[ChunkResults]) -> None:
        # A window is larger than its crop, which counts where it would cross the network.
        is_local = not self._service.config.ray_address
        job = FindLandmarks(
            model_id=self.model_id,
            settings=self._settings,
            inputs=chunk,
            state=self._step.state if self._step and chunk else None,
            timestamp=self._request.fields.timestamp,
            cuts_on_device=is_local and prefers_torch(self._plan[0].target, lambda: self._service.pool.has_gpu),
        )
        is_long = len(self._chunks) > 1

        async def run_members(asked: LandmarkRound) -> list[Sequence[BatchOutputs]]:
            return await asyncio.gather(*(self._infer(batch, is_long) for batch in asked.batches))

        async with aclosing(self._service.decoders.rounds(job, self._deadline, run_members)) as rounds:
            async for each in rounds:
                is_long |= bool(each.results)
                self.summary = each.summary or self.summary
                if self._step and each.state:
                    self._step.state = each.state
                for position, result in each.results:
                    # A copy, since the slot that it lies in may be far larger.
                    found.append(ChunkResults(position, result.copy(), 1))
                    self._count(1, result.nbytes)

    async def _failed(self, origin: Origin) -> Array:
        # For the summary, which no other input may bring.
        await self._run((), [])
        return np.frombuffer(to_json(Prediction.of(origin)), np.uint8)
