"""What `fix` is asked, and what its child process answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from litesplit.config import Limits
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.results.mobile import FixReport
from litesplit.engine.tflite.dtypes import Shape


@dataclass(frozen=True, slots=True, kw_only=True)
class FixOptions:
    target: str
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    allow_io_changes: bool = False
    # Whether to run the result on the real accelerator, where there is a driver.
    on_accelerator: bool = True
    # False for an app that asks the GPU for float32.
    fp16: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class FixJob:
    content: bytes
    options: FixOptions
    # The user's inputs.
    calls: Sequence[SignatureCall]
    limits: Limits
    # For the accelerator alone. It is on the monotonic clock, which a machine's processes share.
    deadline: float


@dataclass(frozen=True, slots=True)
class Progress:
    """What to hand over if the step that begins does not end. The last one of a search is its result."""

    step: str
    report: FixReport
    # The file and its tail, or None if they are those of the last progress, or at first the original.
    files: tuple[bytes, bytes | None] | None


def out_of_time(step: str) -> str:
    return f"{step} did not end in time: allow more with the timeout, unless the model loops for ever."
