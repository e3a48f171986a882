"""What passes between an HTTP process and a worker."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec import Struct

from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.tasks.landmarks.windows import Windows
from litesplit.engine.tasks.predictions import Origin
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tensors.outputs import BatchOutputs
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.errors import LitesplitError, SequenceLost

INFERENCE, INSPECTION, DECODER = "inference", "inspection", "decoder"
# A file's name and its bytes, which as an array cross in shared memory.
SentFile = tuple[str, Array]
# A text or a file.
PredictInput = str | SentFile


class _Tagged(Struct, tag=True, array_like=True):
    """Crosses as a list of its class's name and its fields."""


class _ModelJob(_Tagged):
    # The record that its reply's result is, where that is more than plain data.
    gives: ClassVar[type | None] = None
    model_id: str


class WorkerEnded(Exception):
    """The worker ended before it answered."""

    def __init__(self, was_running: bool) -> None:
        super().__init__(was_running)
        self.was_running = was_running


class NeedsModel(Exception):
    """A Ray actor does not have the model's bytes yet."""


class SequenceOnOtherModel(LitesplitError):
    """A step's name has moved since its start. The argument is the sequence's model, on which the pool runs it."""


def state_gone(sequence_id: str) -> SequenceLost:
    return SequenceLost(
        f"The state of the sequence {sequence_id!r} is gone, as its worker ended or gave way to another: "
        "start it again."
    )


class SequenceId(NamedTuple):
    """A sequence's id, which means something only to the caller that chose it."""

    caller: str
    id: str


class SequenceStep(NamedTuple):
    """A request's position in a stateful sequence."""

    sequence_id: str
    starts: bool
    ends: bool
    # The model's name that the request gave, if it gave one.
    name: str = ""
    # Stands for the request's API key, which no worker is given. Empty on a server without keys.
    caller: str = ""
    # False where the request left them to the defaults, which within a sequence are those of its start.
    has_explicit_target: bool = True
    has_explicit_precision: bool = True

    @property
    def sequence(self) -> SequenceId:
        return SequenceId(self.caller, self.sequence_id)


class StepOutcome(Enum):
    """What became of the reply to a step that has run."""

    # The step counts.
    SENT = auto()
    # The state stays as it was before the step.
    NOT_SENT = auto()
    # The caller may or may not take the step as done, so the sequence is lost.
    IN_DOUBT = auto()


class Inferred(NamedTuple):
    # One part, unless the job's rows were separate.
    parts: Sequence[BatchOutputs]
    model_id: str
    target: str
    precision: str
    # The largest batch that any of its rows was in.
    batch_size: int
    queue_ms: float
    compute_ms: float
    # How many such rows the worker would run as one batch.
    batch_rows: int
    # For a step, what identifies it in its `Settle`.
    ticket: int | None
    # For a step of no rows, what the last one's `Settle` brought. It is empty at a sequence's start.
    state: bytes | None = None

    @classmethod
    def unrun(cls, model_id: str, target_options: TargetOptions, precision: Precision) -> "Inferred":
        return cls(
            parts=(),
            model_id=model_id,
            target=target_options.target,
            precision=precision,
            batch_size=0,
            queue_ms=0,
            compute_ms=0,
            batch_rows=0,
            ticket=None,
        )


def ticket_of(result: object) -> int | None:
    """The ticket of a reply's result, if it is that of a step."""
    return result.ticket if type(result) is Inferred else None


class Infer(_ModelJob):
    """Asks for a run of samples that have been checked. It is all that an inference worker sees of any route."""

    gives = Inferred
    signature: str
    # Each with a leading axis of `rows`.
    inputs: dict[str, Array]
    # A step of none only takes the sequence's turn and its state, for a caller that computes the next state itself.
    rows: int
    target_options: TargetOptions
    precision: Precision
    step: SequenceStep | None = None
    # The rows are of unrelated inputs, so one's error is its own.
    is_separate: bool = False
    # It is one of many that a large request makes, so it must not queue ahead of small requests.
    is_long: bool = False
    # Shares a batch with no other request.
    unbatched: bool = False
    # In place of `inputs`, crops that the worker's device cuts.
    windows: dict[str, Windows] | None = None


class FindSequence(_ModelJob):
    """Asks for the model on which a sequence is open under that name, if it is."""

    name: str
    sequence: SequenceId


class Warm(_ModelJob):
    """Asks for runs of each signature under each plan, and for notes on those that failed. A decoder only loads it."""

    signatures: Sequence[str]
    plans: Sequence[tuple[TargetOptions, Precision]]
    # Seconds for each run.
    timeout: float


class Tune(_ModelJob):
    """Asks for the timings of the target `auto`, which are measured now if they are not stored."""

    target_options: TargetOptions


class Compare(_ModelJob):
    signature: str
    # None for a random sample.
    inputs: dict[str, Array] | None
    target_options: TargetOptions
    precision: Precision
    tolerance: float | None = None
    seed: int = 0


class Decode(_ModelJob):
    """Asks a decoder for each input's files as one array."""

    signature: str
    # From `packed_settings`, as in the jobs below.
    settings: bytes
    files: dict[str, list[SentFile]]


class Preprocessed(NamedTuple):
    origins: Sequence[Origin]
    # Each with a row for every origin that has no error.
    inputs: dict[str, Array]
    rows: int
    # Where there is more, what asks for it in a `Resume`. A `Cancel` of this number gives it up.
    cursor: int | None


class Preprocess(_ModelJob):
    """Asks a decoder for the first batch of the samples that some inputs make."""

    gives = Preprocessed
    signature: str
    settings: bytes
    inputs: Sequence[PredictInput]
    other_inputs: dict[str, Array]
    # As for `Infer`.
    is_long: bool = False


class Resume(_ModelJob):
    """Asks a decoder for the next batch of a `Preprocess`."""

    gives = Preprocessed
    cursor: int


class Postprocessed(NamedTuple):
    # The JSON of each result, with commas between them.
    results: Array
    # A JSON object with the task and the settings that were used.
    summary: bytes


class Postprocess(_ModelJob):
    """Asks a decoder for the results of samples that have run."""

    gives = Postprocessed
    signature: str
    settings: bytes
    origins: Sequence[Origin]
    parts: Sequence[BatchOutputs]
    is_long: bool = False
    # As for `Pipeline.summary`.
    only_arrays: bool = False


class ModelBatch(NamedTuple):
    """Samples for one model, as in `Infer`."""

    model_id: str
    signature: str
    inputs: dict[str, Array]
    rows: int
    windows: dict[str, Windows] | None = None


class LandmarkRound(NamedTuple):
    # What the decoder needs run before it can go on.
    batches: Sequence[ModelBatch]
    # The JSON of each new result, after the position of its input.
    results: Sequence[tuple[int, np.ndarray]]
    # As in `Preprocessed`, for an `AnswerRound`.
    cursor: int | None
    # In a step's last round, the sequence's next state.
    state: bytes | None
    # In the first round, as in `Postprocessed`.
    summary: bytes = b""


class FindLandmarks(_ModelJob):
    """Asks a decoder for the first round of a bundle's work on some inputs."""

    gives = LandmarkRound
    settings: bytes
    inputs: Sequence[PredictInput]
    # Only for a step of a sequence.
    state: bytes | None = None
    timestamp: float | None = None
    cuts_on_device: bool = False


class AnswerRound(_ModelJob):
    """Gives a decoder the outputs of each batch of a `LandmarkRound`, and asks for the next."""

    gives = LandmarkRound
    cursor: int
    outputs: Sequence[Sequence[BatchOutputs]]


class Rank(_ModelJob):
    """Asks a decoder for the highest scores of each output."""

    signature: str
    outputs: BatchOutputs
    # Those of one sample's inputs.
    shapes: dict[str, Shape]
    count: int
    is_batch: bool


class CheckSettings(_ModelJob):
    """Asks for an error if the settings do not fit the model."""

    settings: Settings


class Unpack(_ModelJob):
    """Asks for the models in the bundle that comes with the call."""

    model_id: str = ""


class Describe(_ModelJob):
    """Asks for a description of the file that comes with the call or, without one, of the stored model."""


class Explain(_ModelJob):
    """Asks for the report on a model's split, or for the advice on it."""

    target_options: TargetOptions
    as_advice: bool = False
    # For the target `auto`, what `Tune` gave.
    timings: Sequence[dict[str, Any]] = ()


InferenceJob = Infer | FindSequence | Warm | Tune | Compare
DecoderJob = Decode | Preprocess | Resume | Postprocess | FindLandmarks | AnswerRound | Rank | Warm
Job = InferenceJob | DecoderJob | CheckSettings | Describe | Explain | Unpack


class Call(_Tagged):
    """Gets exactly one `Reply` from a local worker, even if it is cancelled, since that frees its slots."""

    # Identifies the call in its `Reply` or `Cancel`.
    call_id: int
    job: Job
    # On the caller's monotonic clock, which the processes of one machine share.
    sent: float
    deadline: float
    request_id: str | None = None
    # Shared memory for the reply's arrays.
    reply_slot: Array | None = None


class Cancel(_Tagged):
    call_id: int


class Settle(_Tagged):
    """Follows the reply to each step that has run. A `Cancel` of its call stands for `NOT_SENT`."""

    ticket: int
    outcome: StepOutcome
    # For a step of no rows, the state that it leaves.
    state: bytes | None = None


class Forget(_Tagged):
    """Tells a worker to unload a model."""

    model_id: str


class Reply(_Tagged):
    call_id: int
    result: Any = None
    error: Exception | None = None
    # From a Ray actor, its worker's. The pool detects a lost sequence by a change, and cannot wait for a status.
    pid: int | None = None


class Status(NamedTuple):
    pid: int | None
    host: str
    device: str
    role: str
    state: str
    models: Sequence[str] = ()
    restarts: int = 0
    memory_bytes: int = 0
    gpu_memory_bytes: int = 0
    name: str = ""
    threads: int = 0
    dropped_kernels: int = 0
    problem: str | None = None


class StatusUpdate(_Tagged):
    status: Status


Message = Call | Cancel | Settle | Forget | Reply | StatusUpdate
