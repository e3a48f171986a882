"""Which value each setting takes: the request's, the saved one, the metadata's or the default, in that order."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from litesplit.engine.media.labels import check_label_count
from litesplit.engine.options import Resize
from litesplit.engine.results.predictions import MAX_SAMPLE_RATE, Settings, Source
from litesplit.engine.tasks.pixels import image_layout, stated_scaling
from litesplit.engine.tasks.postprocess.reader import Reader
from litesplit.engine.tasks.task_detection import Recognition
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.metadata import Metadata
from litesplit.errors import InputMismatch, InvalidSettings, LitesplitError, UnknownTask

_FOR_PICTURES, _FOR_SOUND = ("mean", "std", "resize", "antialias"), ("sample_rate", "hop")


class Resolved(NamedTuple):
    reader: Reader
    settings: Settings
    sources: Mapping[str, Source]
    # Those of the request and the saved ones that mean nothing for this model.
    unused: Sequence[str]


def resolve(model: Recognition, request: Settings, saved: Settings) -> Resolved:
    """Raises `UnknownTask` or `InvalidSettings` if the settings do not fit the model."""
    chosen = saved.given() | request.given()
    reader = model.reader(Settings(task=chosen.get("task"), labels=chosen.get("labels")))
    stated, applying = reader.stated.given(), {"task", *reader.uses}
    if reader.classes is not None:
        applying.add("labels")
    if model.takes == "image" and model.picture:
        applying.update(_FOR_PICTURES)
        if not chosen.get("antialias", reader.defaults.antialias):
            applying.add("half_pixel")
        stated |= stated_scaling(model.picture.name, model.picture.tensor, model.picture.metadata)
    elif model.takes != "text" and model.waveform:
        applying.update(_FOR_SOUND)
        if 0 < (rate := model.waveform.metadata.sample_rate) <= MAX_SAMPLE_RATE:
            stated["sample_rate"] = rate
    defaults = {"task": reader.task, "resize": Resize.STRETCH, "antialias": False} | reader.defaults.given()
    if reader.is_sure and (model.ports.metadata.tensors or model.ports.metadata.exported.names):
        stated["task"] = reader.task
    layers: dict[Source, Mapping[str, Any]] = {
        "default": defaults,
        "metadata": stated,
        "saved": saved.given(),
        "request": request.given(),
    }
    sources = {name: source for source, layer in layers.items() for name in layer if name in applying}
    settings = Settings(**{name: layers[source][name] for name, source in sources.items()})
    if sources.get("labels") in ("saved", "request"):
        _check_labels(settings.labels or (), reader)
    _check_scaling(settings, model)
    return Resolved(reader, settings, sources, [name for name in chosen if name not in applying])


def check_fit(model: TfliteModel, metadata: Metadata, settings: Settings) -> None:
    """Raise unless the settings fit one of the signatures. They may leave an untold task to each request."""
    problems: list[LitesplitError] = []
    for signature in model.entry_points:
        found = Recognition(model, signature, metadata)
        is_open = not settings.task and not found.told(settings.labels) and found.tasks
        for task in found.tasks if is_open else [None]:
            try:
                resolve(found, Settings(task), settings)
                return
            except (InvalidSettings, UnknownTask) as error:
                problems.append(error)
    raise problems[0]


def _check_labels(labels: Sequence[str], reader: Reader) -> None:
    try:
        check_label_count(labels, reader.classes or len(labels))
    except InputMismatch as error:
        raise InvalidSettings(str(error)) from error


def _check_scaling(settings: Settings, model: Recognition) -> None:
    if bool(settings.mean) != bool(settings.std):
        raise InvalidSettings("Only one of mean and std is known: give both.")
    if settings.mean and settings.std and (port := model.picture):
        channels = image_layout(port.name, port.tensor).channels
        if not {len(settings.mean), len(settings.std)} <= {1, channels}:
            raise InvalidSettings(
                f"Input {port.name!r} has {channels} channel(s), but mean is {list(settings.mean)} and std is "
                f"{list(settings.std)}: give one value, or one for each channel."
            )
