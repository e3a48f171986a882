"""How inputs become tensors and tensors results, as frozen data that crosses between processes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from enum import StrEnum
from math import isfinite
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from litesplit.engine.media.formats import File
from litesplit.engine.results.encoding import optional
from litesplit.errors import InputMismatch, InvalidSettings, MalformedRequest


class Resize(StrEnum):
    """How a picture is fitted to an input of other proportions: distorted, padded, or cut to its centre."""

    STRETCH = "stretch"
    LETTERBOX = "letterbox"
    CROP = "crop"


class ScoreActivation(StrEnum):
    """What turns a model's scores into probabilities. `raw` takes them as they are."""

    RAW = "raw"
    SIGMOID = "sigmoid"
    SOFTMAX = "softmax"


SettingSource = Literal["request", "saved", "metadata", "default"]
MAX_SAMPLE_RATE = 768_000
MAX_LAYERS = 32


class Task(StrEnum):
    CLASSIFICATION = "classification"
    DETECTION = "detection"
    SEGMENTATION = "segmentation"
    KEYPOINTS = "keypoints"
    LANDMARKS = "landmarks"
    EMBEDDING = "embedding"
    IMAGE = "image"


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How inputs become tensors, and tensors results. None leaves a setting to the model."""

    task: Task | None = field(default=None, metadata=optional("Needed only where the file does not tell it."))
    top_k: int | None = field(default=None, metadata=optional("The most classes, boxes, faces, hands or people."))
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
    hop: float | None = field(default=None, metadata=optional("Seconds from one window or frame to the next."))
    half_pixel: bool | None = field(
        default=None, metadata=optional("False resizes from the pixels' corners, as MediaPipe does on a CPU.")
    )
    scores: ScoreActivation | None = field(default=None, metadata=optional("What turns the scores into probabilities."))
    white: float | None = field(
        default=None, metadata=optional("The value of white in a picture of floats or of more than 8 bits.")
    )
    anchors: Sequence[int] | None = field(
        default=None, metadata=optional("The stride of each layer of a MediaPipe detector's anchors.")
    )
    vocabulary: Sequence[str] | None = field(default=None, metadata=optional("A text model's tokens, by number."))
    lines: bool | None = field(default=None, metadata=optional("Take each line of a text as a text of its own."))
    track: bool | None = field(default=None, metadata=optional("Follow landmarks from one frame to the next."))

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


def _listed(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, bytes) else [value]


def _channels(value: Any) -> tuple[float, ...]:
    values = tuple(map(_number, _listed(value)))
    _required(1 <= len(values) <= 4, values)
    return values


def _strides(value: Any) -> tuple[int, ...]:
    strides = tuple(_count(each, 4096) for each in _listed(value))
    _required(1 <= len(strides) <= MAX_LAYERS, strides)
    return strides


def _texts(value: Any) -> tuple[str, ...]:
    texts = tuple(_required(not isinstance(value, str | Mapping | set), value))
    # This raises for what is no text, and for half of a surrogate pair.
    "".join(_required(bool(texts), texts)).encode()
    return texts if set(map(type, texts)) == {str} else tuple(text.encode().decode() for text in texts)


# For each setting, a function that gives its checked value, and what it takes.
_RULES: Mapping[str, tuple[Any, str]] = {
    "task": (Task, f"one of {', '.join(Task)}"),
    "top_k": (lambda value: _count(value, 2**31), "a whole number above 0"),
    "threshold": (_number, "a number"),
    "iou": (lambda value: _required(0 <= _number(value) <= 1, float(value)), "a number from 0 to 1"),
    "scores": (ScoreActivation, f"one of {', '.join(ScoreActivation)}"),
    "anchors": (_strides, "the stride of each layer in pixels, such as 8, 16, 16 and 16"),
    "labels": (_texts, "a list of texts"),
    "vocabulary": (_texts, "a list of tokens"),
    "lines": (_switch, "true or false"),
    "track": (_switch, "true or false"),
    "white": (lambda value: _required(1e-30 < _number(value) < 1e30, float(value)), "a number above 0"),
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


NO_SETTINGS = Settings()
PICTURE_SETTINGS = "mean", "std", "resize", "antialias", "half_pixel", "white"
SOUND_SETTINGS = "sample_rate", "hop"
TEXT_SETTINGS = "vocabulary", "lines"
# Those that turn a file into a tensor, and so hold for every way in.
INPUT_SETTINGS = *PICTURE_SETTINGS, *SOUND_SETTINGS
DEFAULTS = Settings(resize=Resize.STRETCH, antialias=False)


def setting_layers(
    request: Settings, saved: Settings, stated: Mapping[str, Any], defaults: Settings
) -> dict[SettingSource, Mapping[str, Any]]:
    """The settings from each source. A later one overrules an earlier. `defaults` are those of the model's task."""
    return {
        "default": DEFAULTS.given() | defaults.given(),
        "metadata": stated,
        "saved": saved.given(),
        "request": request.given(),
    }


def merged(
    layers: Mapping[SettingSource, Mapping[str, Any]], names: Collection[str]
) -> tuple[Settings, dict[str, SettingSource]]:
    """The settings of these names, and the source of each."""
    sources = {name: source for source, layer in layers.items() for name in layer if name in names}
    return Settings(**{name: layers[source][name] for name, source in sources.items()}), sources


@contextmanager
def as_settings_fault() -> Iterator[None]:
    """Report a mismatch that every input would meet as one of the settings."""
    try:
        yield
    except InputMismatch as error:
        raise InvalidSettings(str(error)) from error


def nothing_to_track() -> InputMismatch:
    return InputMismatch(
        "Only a bundle's landmarks are tracked through a sequence: predict with this model outside one."
    )


def check_only_pictures(signature: str | None, other_inputs: Collection[str]) -> None:
    if signature is not None or other_inputs:
        given = "a signature" if signature is not None else f"the input {next(iter(other_inputs))[:80]!r}"
        raise MalformedRequest(f"A bundle takes only pictures and videos, and not {given}: leave that out.")


def check_one_frame(count: int) -> None:
    if count != 1:
        raise InputMismatch(f"A step of a sequence takes one picture, and not {count}: send them one by one.")


class Files(NamedTuple):
    """One input, as files that are still to be decoded. Each gives one sample or more."""

    files: Sequence[File]
    settings: Settings = NO_SETTINGS
    # Those that are kept with the model, which `settings` overrule.
    saved: Settings = NO_SETTINGS
