"""The results of a prediction, as frozen data that crosses between processes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from litesplit.engine.results.encoding import Packed, described, optional
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, SettingSource, Task
from litesplit.engine.tflite.dtypes import Array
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
    # Of a window, a frame or a damaged stretch, in seconds.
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
    frame: int | None = None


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
    z: float | None = field(default=None, metadata=optional("A landmark's depth, in the unit of x. Less is nearer."))
    presence: float | None = field(default=None, metadata=optional("How surely a pose's point is in the picture."))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Keypoints(Packed, Sequence[Keypoint]):
    """Landmarks, of which a face has hundreds. NumPy takes them as rows of x, y and z."""

    names: Sequence[str | None]
    places: Array
    # Rows of each point's score and presence.
    certainty: Array | None = None

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        x, y, z = self.places[index].tolist()
        score, presence = (None, None) if self.certainty is None else self.certainty[index].tolist()
        return Keypoint(name=self.names[index], x=x, y=y, score=score, z=z, presence=presence)

    def __iter__(self) -> Iterator[Keypoint]:
        return (Keypoint(**fields) for fields in self.plain())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.places.astype(dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def plain(self) -> list[dict[str, Any]]:
        rows = zip(self.names, *self.places.T.tolist(), strict=True)
        points = [{"name": name, "x": x, "y": y, "score": None, "z": z} for name, x, y, z in rows]
        for point, (score, presence) in zip(
            points, () if self.certainty is None else self.certainty.tolist(), strict=False
        ):
            point.update(score=score, presence=presence)
        return points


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
    handedness: float | None = field(default=None, metadata=optional("How sure a hand's label is."))
    world_keypoints: Sequence[Keypoint] | None = field(
        default=None, metadata=optional("In metres from the centre of the hand or the hips.")
    )
    classes: Sequence[Category] | None = field(default=None, metadata=optional("Gestures or blendshapes, best first."))
    transformation_matrix: Sequence[Sequence[float]] | None = field(
        default=None, metadata=optional("4 by 4, from MediaPipe's canonical face to this one, in centimetres.")
    )


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result for one picture, frame, text or window of a recording. It has the fields of its task, or an error."""

    input: str
    frame: int | None = field(default=None, kw_only=True, metadata=optional("Its number in a video, from 0."))
    start: float | None = field(default=None, metadata=optional("Of a window or a frame, in seconds."))
    end: float | None = field(default=None, metadata=optional("Of a window or a damaged stretch, in seconds."))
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
            frame=origin.frame,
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
