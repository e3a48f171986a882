"""Calls to the decoders, none of which may cost an input more than its own faults do."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from litesplit.engine.tensors.outputs import BatchOutputs
from litesplit.errors import DamagedModel, DecoderCrashed, StoreUnavailable
from litesplit.workers.ipc.messages import (
    DECODER,
    AnswerRound,
    DecoderJob,
    FindLandmarks,
    LandmarkRound,
    Preprocess,
    Preprocessed,
    Resume,
    WorkerEnded,
)
from litesplit.workers.pool.link import LocalLink
from litesplit.workers.pool.routing import Pool

T = TypeVar("T")
# How often a waiting call looks whether its decoder is held by another's input.
_PATIENCE_SECONDS = 0.25


async def retrying(work: Callable[[], Awaitable[T]]) -> T:
    """Do work with the decoders, and again if one ends meanwhile. It takes two ends under its own call to blame it."""
    has_run = False
    while True:
        try:
            return await work()
        except WorkerEnded as ended:
            if ended.was_running and has_run:
                raise DecoderCrashed(
                    "The input crashed its decoder twice, or took all its memory: save it again, or send a smaller one."
                ) from None
            has_run |= ended.was_running


class Decoders:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @property
    def count(self) -> int:
        return len(self._pool.with_role(DECODER))

    async def call(self, job: DecoderJob, deadline: float) -> Any:
        """The job's result. Raises `WorkerEnded` if a decoder ended while it ran this job."""
        return (await self._call(job, deadline))[1]

    async def _call(self, job: DecoderJob, deadline: float) -> tuple[LocalLink, Any]:
        while True:
            link = self._pool.least_busy(DECODER, job.model_id)
            assert isinstance(link, LocalLink)
            answer = link.submit(job, deadline)
            watching = self._watch(link, answer)
            try:
                return link, await answer
            except WorkerEnded as ended:
                if ended.was_running:
                    raise
            except (StoreUnavailable, DamagedModel) as error:
                await self._pool.note_load_failure(DECODER, job.model_id, error)
            finally:
                watching.cancel()

    def _watch(self, link: LocalLink, answer: "asyncio.Future[Any]") -> asyncio.TimerHandle:
        """Take the call back, for another decoder, if it comes to wait behind an input that is slow."""

        def look() -> None:
            if answer.done():
                return
            others = [other for other in self._pool.with_role(DECODER) if other.status.state == "ready"]
            if link.is_stalled and not all(other.is_stalled for other in others):
                link.withdraw(answer)
            self._watch(link, answer)

        return asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, look)

    async def batches(self, job: Preprocess, deadline: float) -> AsyncGenerator[Preprocessed]:
        """The job's samples, a batch at a time. The decoder makes the next while the caller has this one.

        Raises `WorkerEnded` if that decoder ends before the last. Close it if it is not read to its end.
        """
        link, batch = await self._call(job, deadline)
        while batch.cursor is not None:
            following = link.submit(Resume(job.model_id, batch.cursor), deadline)
            try:
                yield batch
                batch = await following
            except BaseException:
                # The decoder keeps the rest of a batch that nobody has taken.
                if not following.cancel() and not following.cancelled() and not following.exception():
                    link.cancel(following.result().cursor or 0)
                raise
        yield batch

    async def rounds(
        self,
        job: FindLandmarks,
        deadline: float,
        run: Callable[[LandmarkRound], Awaitable[Sequence[Sequence[BatchOutputs]]]],
    ) -> AsyncGenerator[LandmarkRound]:
        """The job's rounds, each answered with what `run` makes of its batches. Otherwise it is as `batches`."""
        link, asked = await self._call(job, deadline)
        while asked.cursor is not None:
            try:
                yield asked
                outputs = await run(asked)
            except BaseException:
                link.cancel(asked.cursor)
                raise
            asked = await link.call(AnswerRound(job.model_id, asked.cursor, outputs), deadline)
        yield asked
