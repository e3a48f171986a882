"""What passes between an HTTP process and a worker."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import LitesplitError

INFERENCE, INSPECTION = "inference", "inspection"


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


class Settle(NamedTuple):
    """Follows the reply to each step that has run. A `Cancel` of its call stands for `NOT_SENT`."""

    ticket: int
    outcome: StepOutcome


class FindSequence(NamedTuple):
    """Asks for the model on which a sequence is open under that name, if it is."""

    name: str
    sequence: SequenceId
    model_id: str = ""


class SequenceOnOtherModel(LitesplitError):
    """A step's name has moved since its start. The argument is the sequence's model, on which the pool runs it."""


class Infer(NamedTuple):
    model_id: str
    signature: str
    inputs: Mapping[str, Array | Files]
    target_options: TargetOptions
    precision: Precision
    step: SequenceStep | None = None
    # False where the request left them to the defaults, which within a sequence are those of its start.
    has_explicit_target: bool = True
    has_explicit_precision: bool = True
    top_k: int = 0
    # Shares a batch with no other request.
    unbatched: bool = False


class Inferred(NamedTuple):
    outputs: Mapping[str, Array]
    execution: dict[str, Any]
    samples: int
    top: dict[str, Any] | None = None
    model_id: str = ""
    # For a step, what identifies it in its `Settle`.
    ticket: int | None = None


def ticket_of(result: object) -> int | None:
    """The ticket of a reply's result, if it is that of a step."""
    return result.ticket if type(result) is Inferred else None


class Warm(NamedTuple):
    """Asks for runs of each signature under each plan, and for notes on those that failed."""

    model_id: str
    signatures: Sequence[str]
    plans: Sequence[tuple[TargetOptions, Precision]]
    # Seconds for each run.
    timeout: float


# A text, or a file's name and its bytes, which as an array cross in shared memory.
PredictInput = str | tuple[str, Array]


class Predict(NamedTuple):
    model_id: str
    signature: str
    inputs: Sequence[PredictInput]
    # The bytes of a file for each further input of the model.
    other_inputs: Mapping[str, Array]
    target_options: TargetOptions
    precision: Precision
    settings: Settings
    saved: Settings


class Predicted(NamedTuple):
    # The bytes of the reply's JSON.
    reply: Array
    execution: dict[str, Any]
    samples: int


class CheckSettings(NamedTuple):
    """Asks for an error if the settings do not fit the model."""

    model_id: str
    settings: Settings


class Tune(NamedTuple):
    """Asks for the timings of the target `auto`, which are measured now if they are not stored."""

    model_id: str
    target_options: TargetOptions


class Compare(NamedTuple):
    model_id: str
    signature: str
    # None for a random sample.
    inputs: Mapping[str, Array | Files] | None
    target_options: TargetOptions
    precision: Precision
    tolerance: float | None = None
    seed: int = 0


class Unpack(NamedTuple):
    """Asks for the models in the bundle that comes with the call."""

    model_id: str = ""


class Describe(NamedTuple):
    """Asks for a description of the file that comes with the call or, without one, of the stored model."""

    model_id: str


class Explain(NamedTuple):
    """Asks for the report on a model's split, or for the advice on it."""

    model_id: str
    target_options: TargetOptions
    as_advice: bool = False
    # For the target `auto`, what `Tune` gave.
    timings: Sequence[dict[str, Any]] = ()


Job = Infer | FindSequence | Warm | Predict | CheckSettings | Tune | Compare | Describe | Explain | Unpack


class Call(NamedTuple):
    # Identifies the call in its `Reply` or `Cancel`.
    call_id: int
    job: Job
    # On the monotonic clock, which the processes of one machine share.
    sent: float
    deadline: float
    request_id: str | None = None


class Cancel(NamedTuple):
    call_id: int


class Forget(NamedTuple):
    """Tells a worker to unload a model."""

    model_id: str


class Reply(NamedTuple):
    call_id: int
    result: Any = None
    error: LitesplitError | None = None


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
