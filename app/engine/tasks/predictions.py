"""The results of a prediction, as frozen data that crosses between processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from litesplit.engine.results.encoding import described, optional
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, SettingSource, Task
from litesplit.errors import LitesplitError

InputKind = Literal["image", "audio", "text", "array"]
_MAX_NAME = 200


def text_name(text: str) -> str:
    """What a result calls a text: its start."""
    return (text if len(text) <= _MAX_NAME else text[: _MAX_NAME - 3] + "...").encode(errors="replace").decode()


class Origin(NamedTuple):
    """What a sample was made from, which is all that its result needs to know of it."""

    name: str
    placement: Placement | None = None
    # Of a window, in seconds.
    start: float | None = None
    end: float | None = None
    # Why it has no result.
    error: LitesplitError | None = None
    # Of a text's line: its number, and how it starts.
    line: int | None = None
    text: str | None = None
    # The text is longer than the model takes.
    truncated: bool = False
    # It was given as the model's own tensors, to which no setting applies.
    is_array: bool = False


@dataclass(frozen=True, slots=True)
class Category:
    index: int
    label: str | None
    score: float
    head: str | None = field(default=None, metadata=optional("Its output, where the model has several."))


@dataclass(frozen=True, slots=True)
class Share:
    index: int
    label: str | None
    share: float = field(metadata=described("Of the mask's pixels that lie on the picture, from 0 to 1."))


@dataclass(frozen=True, slots=True)
class Keypoint:
    name: str | None
    x: float
    y: float
    score: float | None


@dataclass(frozen=True, slots=True)
class Detection:
    index: int
    label: str | None
    score: float
    box: Sequence[int] = field(metadata=described("x, y, width and height, in the picture's pixels."))
    keypoints: Sequence[Keypoint] | None = field(default=None, metadata=optional("Where the model gives them."))
    angle: float | None = field(default=None, metadata=optional("In radians, clockwise about the box's centre."))
    mask: bytes | None = field(
        default=None, repr=False, metadata=optional("A PNG of 0 and 1 that covers the box, in base64.")
    )


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result for one picture, text or window of a recording. It has the fields of its task, or an error."""

    input: str
    start: float | None = field(default=None, metadata=optional("Of a window, in seconds."))
    end: float | None = field(default=None, metadata=optional("Of a window, in seconds."))
    classes: Sequence[Category] | Sequence[Share] | None = field(default=None, metadata=optional("Best first."))
    detections: Sequence[Detection] | None = field(default=None, metadata=optional("Best first."))
    keypoints: Sequence[Keypoint] | None = field(default=None, metadata=optional("In the picture's pixels."))
    embedding: Sequence[float] | None = field(default=None, metadata=optional("As the model gives it."))
    mask: bytes | None = field(default=None, repr=False, metadata=optional("A PNG of class indices, in base64."))
    image: bytes | None = field(default=None, repr=False, metadata=optional("A PNG, in base64."))
    extent: Sequence[float] | None = field(
        default=None, metadata=optional("The box of the picture that the mask or image covers.")
    )
    error: str | None = field(default=None, metadata=optional("Why this input has no result."))
    code: str | None = field(default=None, metadata=optional("The error's code."))
    line: int | None = field(default=None, metadata=optional("With `lines`, its number, from 1."))
    text: str | None = field(default=None, metadata=optional("With `lines`, how the line starts."))
    truncated: bool | None = field(default=None, metadata=optional("True where the model read only the text's start."))

    @classmethod
    def of(cls, origin: Origin, **found: Any) -> Self:
        """The result with the fields of its task, or with the origin's error."""
        return cls(
            input=origin.name,
            start=origin.start,
            end=origin.end,
            error=str(origin.error) if origin.error else None,
            code=origin.error.code if origin.error else None,
            line=origin.line,
            text=origin.text,
            truncated=origin.truncated or None,
            **found,
        )


@dataclass(frozen=True, slots=True)
class Predictions:
    """The results for some inputs, in their order, and the settings that gave them."""

    task: Task
    settings: Settings = field(
        metadata=described("Those that were used, less the task, the labels and the vocabulary.")
    )
    sources: Mapping[str, SettingSource] = field(
        metadata=described("Where each came from, the task and labels included.")
    )
    unused: Sequence[str] = field(metadata=described("Settings that were given, and had no effect."))
    results: Sequence[Prediction]
    partitions: Sequence[PartitionRun] = field(metadata=described("What ran the model."))


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    """What a file says of itself."""

    name: str | None
    description: str | None
    version: str | None
    author: str | None
    license: str | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    sample_rate: int | None
    labels: Sequence[str] | None


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """What a model does, as far as its file tells."""

    task: Task | None = field(metadata=described("Null where the file does not tell it."))
    tasks: Sequence[Task] = field(metadata=described("Every task that the outputs fit."))
    takes: InputKind | None = field(metadata=described("Null for a model with several signatures."))
    metadata: ModelMetadata | None
