"""Running a bundle's members in this process: straight on LiteRT, or in batches through their runners."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from litesplit.engine.litert.normalize import normalize
from litesplit.engine.options import Precision, RunOptions, prefers_torch
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.litert import RewrittenSegment
from litesplit.engine.tasks.landmarks.bundle import LandmarkBundle, Member
from litesplit.engine.tasks.landmarks.rounds import (
    MemberInput,
    Rounds,
    answers_to,
    batch_of,
    samples_by_member,
    stacked,
)
from litesplit.engine.tasks.predictor import CPU_BATCH, GPU_BATCH
from litesplit.engine.tensors.outputs import BatchOutputs, last_partitions
from litesplit.engine.tensors.samples import BatchAxis, Samples
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.origins import numbered

if TYPE_CHECKING:
    from litesplit.engine.runtime.runner import ModelRunner

T = TypeVar("T")
RunMember = Callable[[Member, Sequence[MemberInput]], Sequence[BatchOutputs]]
# The most pixels that go to the device for one batch of crops.
_WINDOW_ROOM = 32 << 20


def runs_on_litert(options: RunOptions, has_gpu: Callable[[], bool]) -> bool:
    """Whether the members need no torch. Then `auto` times nothing."""
    is_fast = (options.precision or options.target_options.default_precision) is Precision.FAST
    return is_fast and not prefers_torch(options.target_options.target, has_gpu)


class Members:
    """Answers the calls of a bundle's work. Any number of threads may use it."""

    # How many inputs gain from running together.
    batch_size = 1

    def __init__(self, bundle: LandmarkBundle) -> None:
        # For each member, what ran its last batch, or an earlier one that fell back.
        self._ran: dict[Member, Sequence[PartitionRun]] = dict.fromkeys(bundle.members, ())

    def take_partitions(self) -> list[PartitionRun]:
        """What has run since this was last called, member by member."""
        ran, self._ran = self._ran, dict.fromkeys(self._ran, ())
        return [partition for own in ran.values() for partition in own]

    def answer(self, work: Rounds[T], threads: int) -> T:
        """The work's result. LiteRT may take so many threads for it."""
        with self._running(threads) as run:
            try:
                calls = next(work)
                while True:
                    outputs = {member: run(member, samples) for member, samples in samples_by_member(calls).items()}
                    for member, parts in outputs.items():
                        self._ran[member] = last_partitions(self._ran[member], parts)
                    calls = work.send(answers_to(calls, list(outputs.values())))
            except StopIteration as done:
                result: T = done.value
                return result

    def _running(self, threads: int) -> AbstractContextManager[RunMember]:
        """A context that gives a `RunMember` for one piece of work."""
        raise NotImplementedError


class LiteRtMembers(Members):
    """Each piece of work borrows interpreters of its own, which is far quicker than threads within one small model."""

    def __init__(self, bundle: LandmarkBundle) -> None:
        super().__init__(bundle)
        # By their number of threads.
        self._idle: dict[int, list[dict[Member, RewrittenSegment]]] = {}

    @contextmanager
    def _running(self, threads: int) -> Iterator[RunMember]:
        idle = self._idle.setdefault(threads, [])
        try:
            segments = idle.pop()
        except IndexError:
            segments = {}

        def run(member: Member, samples: Sequence[MemberInput]) -> list[BatchOutputs]:
            if member not in segments:
                model = normalize(numbered(member.model))
                piece = model.graphs[member.signature.subgraph]
                segments[member] = RewrittenSegment(model=model, piece=piece, threads=threads, note=None)
            return [_invoked(member, segments[member], sample) for sample in samples]

        yield run
        idle.append(segments)


def _invoked(member: Member, segment: RewrittenSegment, sample: MemberInput) -> BatchOutputs:
    signature = member.signature
    batch = Batch({signature.inputs[name]: array for name, array in stacked(member, [sample]).items()})
    complete(segment.run([batch]))
    if batch.error:
        return BatchOutputs(1, {}, error=batch.error)
    return BatchOutputs(1, {name: batch.values[index] for name, index in signature.outputs.items()}, tuple(batch.ran))


class RunnerMembers(Members):
    """The members' runners share one device, on which pieces of work take turns. It cuts the crops too."""

    def __init__(
        self, bundle: LandmarkBundle, options: RunOptions, runner_of: Callable[[TfliteModel], "ModelRunner"]
    ) -> None:
        super().__init__(bundle)
        self._runners = {member: runner_of(member.model) for member in bundle.members}
        self._options = {
            member: RunOptions(member.signature.key, options.target_options, options.precision)
            for member in bundle.members
        }
        is_gpu = self._runners[bundle.detector].device.torch_device.type == "cuda"
        is_on_torch = prefers_torch(options.target_options.target, lambda: is_gpu)
        self._window_room = _WINDOW_ROOM if is_on_torch else None
        self.batch_size = GPU_BATCH if is_gpu and is_on_torch else CPU_BATCH
        self._turn = threading.Lock()

    def _running(self, threads: int) -> AbstractContextManager[RunMember]:
        return nullcontext(self._run)

    def _run(self, member: Member, samples: Sequence[MemberInput]) -> Sequence[BatchOutputs]:
        from litesplit.engine.tasks.landmarks.device_crops import runner_inputs

        inputs = Samples(BatchAxis.EXTRA, len(samples), runner_inputs(*batch_of(member, samples, self._window_room)))
        runner = self._runners[member]
        with self._turn:
            request = runner.admit(member.signature, inputs, self._options[member])
            request.batch.is_separate = True
            complete(runner.start([request]))
        return request.outputs()
