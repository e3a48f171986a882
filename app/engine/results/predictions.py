"""The settings of a prediction and its results, as frozen data that crosses between processes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from math import isfinite
from numbers import Integral, Real
from typing import Any, Literal, Self

from litesplit.engine.options import Resize as Resize
from litesplit.engine.results.encoding import described, optional
from litesplit.engine.results.runs import PartitionRun
from litesplit.errors import LitesplitError, MalformedRequest

Source = Literal["request", "saved", "metadata", "default"]
InputKind = Literal["image", "audio", "text", "array"]
MAX_SAMPLE_RATE = 768_000


class Task(StrEnum):
    CLASSIFICATION = "classification"
    DETECTION = "detection"
    SEGMENTATION = "segmentation"
    KEYPOINTS = "keypoints"
    EMBEDDING = "embedding"
    IMAGE = "image"


@dataclass(frozen=True, slots=True)
class Settings:
    """How inputs become tensors, and tensors results. None leaves a setting to the model."""

    task: Task | None = field(default=None, metadata=optional("Needed only where the file does not tell it."))
    top_k: int | None = field(default=None, metadata=optional("The most classes or boxes in a result."))
    threshold: float | None = field(default=None, metadata=optional("The lowest score that counts."))
    iou: float | None = field(default=None, metadata=optional("A box that overlaps a better one by more is dropped."))
    labels: Sequence[str] | None = field(default=None, metadata=optional("One for each class or keypoint."))
    mean: Sequence[float] | None = field(
        default=None, metadata=optional("A pixel p, from 0 to 255, becomes (p - mean) / std.")
    )
    std: Sequence[float] | None = field(default=None, metadata=optional("One value, or one for each channel."))
    resize: Resize | None = field(default=None, metadata=optional("How a picture is fitted to the input's shape."))
    antialias: bool | None = field(default=None, metadata=optional("Smooth a picture as it is shrunk."))
    sample_rate: int | None = field(default=None, metadata=optional("The rate that the model takes, in hertz."))
    hop: float | None = field(default=None, metadata=optional("Seconds from one window's start to the next's."))
    half_pixel: bool | None = field(
        default=None, metadata=optional("False resizes from the pixels' corners, as MediaPipe does on a CPU.")
    )

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            convert, wanted = _RULES[name]
            try:
                object.__setattr__(self, name, convert(value))
            except (ValueError, TypeError, OverflowError) as error:
                raise MalformedRequest(f"The setting {name} is {repr(value)[:80]}: give {wanted}.") from error

    def given(self) -> dict[str, Any]:
        """The settings that are not None, by name."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}


def _required(holds: bool, value: Any) -> Any:
    if not holds:
        raise ValueError(value)
    return value


def _number(value: Any) -> float:
    return float(_required(isinstance(value, Real) and not isinstance(value, bool) and isfinite(value), value))


def _count(value: Any, most: int) -> int:
    return int(_required(isinstance(value, Integral) and 1 <= _number(value) <= most, value))


def _switch(value: Any) -> bool:
    return bool(_required(isinstance(value, bool), value))


def _channels(value: Any) -> tuple[float, ...]:
    values = tuple(map(_number, value if isinstance(value, Iterable) and not isinstance(value, bytes) else [value]))
    _required(1 <= len(values) <= 4, values)
    return values


def _labels(value: Any) -> tuple[str, ...]:
    labels = tuple(_required(not isinstance(value, str | Mapping | set), value))
    _required(bool(labels) and all(isinstance(label, str) for label in labels), labels)
    return tuple(label.encode().decode() for label in labels)


# For each setting, a function that gives its checked value, and what it takes.
_RULES: Mapping[str, tuple[Any, str]] = {
    "task": (Task, f"one of {', '.join(Task)}"),
    "top_k": (lambda value: _count(value, 2**31), "a whole number above 0"),
    "threshold": (_number, "a number"),
    "iou": (lambda value: _required(0 <= _number(value) <= 1, float(value)), "a number from 0 to 1"),
    "labels": (_labels, "a list of texts"),
    "mean": (_channels, "one number, or one for each channel"),
    "std": (
        lambda value: _required(min(map(abs, values := _channels(value))) >= 1, values),
        "one number, or one for each channel, of 1 or more, since pixels run from 0 to 255",
    ),
    "resize": (Resize, f"one of {', '.join(Resize)}"),
    "antialias": (_switch, "true or false"),
    "half_pixel": (_switch, "true or false"),
    "sample_rate": (lambda value: _count(value, MAX_SAMPLE_RATE), f"whole hertz, from 1 to {MAX_SAMPLE_RATE:,}"),
    "hop": (lambda value: _required(0 < _number(value) < 1e9, float(value)), "seconds, above 0"),
}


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

    @classmethod
    def failed(cls, name: str, error: LitesplitError, start: float | None = None, end: float | None = None) -> Self:
        return cls(name, start, end, error=str(error), code=error.code)


@dataclass(frozen=True, slots=True)
class Predictions:
    """The results for some inputs, in their order, and the settings that gave them."""

    task: Task
    settings: Settings = field(metadata=described("Those that were used, less the task and the labels."))
    sources: Mapping[str, Source] = field(metadata=described("Where each came from, the task and labels included."))
    unused: Sequence[str] = field(metadata=described("Settings that were given, and mean nothing for this model."))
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
