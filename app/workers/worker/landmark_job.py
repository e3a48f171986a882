"""A decoder's part in a bundle's prediction: all but running the members, for which it asks the HTTP process."""

from collections.abc import Sequence

import numpy as np

from litesplit.engine.media.formats import File
from litesplit.engine.results.encoding import to_json
from litesplit.engine.tasks.landmarks.bundle import Member
from litesplit.engine.tasks.landmarks.rounds import (
    MemberCall,
    MemberInput,
    Rounds,
    answers_to,
    batch_of,
    samples_by_member,
)
from litesplit.engine.tasks.landmarks.streams import InputStream, LandmarkPipeline, LiveFrame, advanced
from litesplit.engine.tasks.landmarks.tracking import Tracking
from litesplit.engine.tensors.outputs import BatchOutputs
from litesplit.workers.ipc.codec import packed, unpacked
from litesplit.workers.ipc.messages import FindLandmarks, LandmarkRound, ModelBatch

# The pixels of one call's windows. With more, a few calls fill the shared memory, and sending costs more than cutting.
_WINDOW_ROOM = 1 << 19


class LandmarkJob:
    def __init__(
        self, job: FindLandmarks, pipeline: LandmarkPipeline, inputs: Sequence[tuple[str, File | str]], deadline: float
    ) -> None:
        live = None
        if job.state is not None:
            live = LiveFrame(unpacked(job.state, Tracking) if job.state else Tracking(), job.timestamp)
        self.deadline = deadline
        self._is_live = bool(live)
        self._window_room = _WINDOW_ROOM if job.cuts_on_device else None
        self._streams = [InputStream(pipeline, name, given, live=live) for name, given in inputs]
        self._work = self._finding()
        self._calls: Sequence[MemberCall] = ()
        # What has not been sent yet.
        self._results: list[tuple[int, bytes]] = []

    def _finding(self) -> Rounds[None]:
        while waiting := {position: each for position, each in enumerate(self._streams) if not each.is_done}:
            found = yield from advanced(list(waiting.values()))
            for position, results in zip(waiting, found, strict=True):
                self._results += [(position, to_json(result)) for result in results]

    def next_round(self, cursor: int, outputs: Sequence[Sequence[BatchOutputs]] = ()) -> LandmarkRound:
        """Go on with the outputs of the last round's batches, until there are further calls or none are left."""
        try:
            self._calls = self._work.send(answers_to(self._calls, outputs)) if self._calls else next(self._work)
        except StopIteration:
            self._calls = ()
        results, self._results = self._results, []
        return LandmarkRound(
            batches=[self._batch(member, samples) for member, samples in samples_by_member(self._calls).items()],
            results=[(position, np.frombuffer(result, np.uint8)) for position, result in results],
            cursor=cursor if self._calls else None,
            state=packed(self._streams[0].tracking) if self._is_live and not self._calls else None,
        )

    def _batch(self, member: Member, samples: Sequence[MemberInput]) -> ModelBatch:
        inputs, windows = batch_of(member, samples, self._window_room)
        return ModelBatch(member.id, member.signature.key, inputs=inputs, rows=len(samples), windows=windows)
