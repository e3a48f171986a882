"""A prediction's task and settings: which apply to the model, what value each takes, and whether they fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from litesplit.engine.media.text import check_label_count
from litesplit.engine.tasks.postprocess.postprocessor import Postprocessor
from litesplit.engine.tasks.preprocess.audio import stated_rate
from litesplit.engine.tasks.preprocess.image import check_scaling, stated_scaling
from litesplit.engine.tasks.settings import (
    PICTURE_SETTINGS,
    SOUND_SETTINGS,
    Settings,
    SettingSource,
    merged,
    setting_layers,
)
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.metadata import Metadata
from litesplit.errors import InputMismatch, InvalidSettings, LitesplitError, UnknownTask


class Resolved(NamedTuple):
    postprocessor: Postprocessor
    settings: Settings
    sources: Mapping[str, SettingSource]
    # Those of the request and the saved ones that mean nothing for this model.
    unused: Sequence[str]


def resolve(model: TaskDetection, request: Settings, saved: Settings) -> Resolved:
    """Raises `UnknownTask` or `InvalidSettings` if the settings do not fit the model."""
    chosen = saved.given() | request.given()
    if not (found := model.postprocessor(request, saved)):
        raise model.unknown_task(chosen.get("task"))
    stated = found.stated.given()
    applying = {"task", *found.uses}
    if found.classes is not None:
        applying.add("labels")
    if model.takes == "image" and model.picture:
        applying.update(PICTURE_SETTINGS)
        if chosen.get("antialias", found.defaults.antialias):
            applying.remove("half_pixel")
        stated |= stated_scaling(model.picture)
    elif model.takes != "text" and model.waveform:
        applying.update(SOUND_SETTINGS)
        stated |= stated_rate(model.waveform)
    if found.is_sure and (model.ports.metadata.tensors or model.ports.metadata.exported.names):
        stated["task"] = found.task
    defaults = replace(found.defaults, task=found.task)
    settings, sources = merged(setting_layers(request, saved, stated, defaults), applying)
    try:
        if settings.labels and sources["labels"] in ("saved", "request"):
            check_label_count(settings.labels, found.classes or len(settings.labels))
        if model.picture:
            check_scaling(model.picture, settings.mean or (), settings.std or ())
    except InputMismatch as error:
        raise InvalidSettings(str(error)) from error
    return Resolved(found, settings, sources, unused=[name for name in chosen if name not in applying])


def check_fit(model: TfliteModel, metadata: Metadata, settings: Settings) -> None:
    """Raise unless the settings fit one of the signatures. They may leave a task that is not told to each request."""
    problems: list[LitesplitError] = []
    for signature in model.entry_points:
        found = TaskDetection(model, signature, metadata)
        is_open = not settings.task and not found.postprocessor(settings) and found.tasks
        for task in found.tasks if is_open else [None]:
            try:
                resolve(found, Settings(task=task), settings)
                return
            except (InvalidSettings, UnknownTask) as error:
                problems.append(error)
    raise problems[0]
