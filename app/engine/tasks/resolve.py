"""A prediction's task and settings: which apply to the model, what value each takes, and whether they fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from litesplit.engine.media.labels import check_label_count
from litesplit.engine.tasks.postprocess.postprocessor import Postprocessor
from litesplit.engine.tasks.preprocess.audio import stated_rate
from litesplit.engine.tasks.preprocess.image import check_scaling, stated_scaling
from litesplit.engine.tasks.preprocess.text import check_vocabulary
from litesplit.engine.tasks.settings import (
    PICTURE_SETTINGS,
    SOUND_SETTINGS,
    TEXT_SETTINGS,
    Settings,
    SettingSource,
    as_settings_fault,
    merged,
    setting_layers,
)
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.metadata import Metadata
from litesplit.errors import InvalidSettings, LitesplitError, UnknownTask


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
        applying.update(PICTURE_SETTINGS, ["hop"])
        if chosen.get("antialias", found.defaults.antialias):
            applying.remove("half_pixel")
        stated |= stated_scaling(model.picture)
    elif model.takes != "text" and model.waveform:
        applying.update(SOUND_SETTINGS)
        stated |= stated_rate(model.waveform)
    if model.takes_with(chosen.get("vocabulary")) == "text":
        applying.update(TEXT_SETTINGS)
        if any(port.tensor.dtype is DType.STRING for port in model.ports.inputs):
            applying.remove("vocabulary")
    if found.is_sure and (model.ports.metadata.tensors or model.ports.metadata.exported.names):
        stated["task"] = found.task
    defaults = replace(found.defaults, task=found.task)
    settings, sources = merged(setting_layers(request, saved, stated, defaults), applying)
    _check_inputs(model, settings)
    found.check(settings)
    if settings.labels and found.classes and sources["labels"] in ("saved", "request"):
        with as_settings_fault():
            check_label_count(settings.labels, found.classes)
    return Resolved(found, settings, sources, unused=[name for name in chosen if name not in applying])


def _check_inputs(model: TaskDetection, settings: Settings) -> None:
    with as_settings_fault():
        if model.picture:
            check_scaling(model.picture, settings.mean or (), settings.std or ())
        if settings.vocabulary and model.ports.inputs:
            check_vocabulary(model.ports, settings.vocabulary)


def check_fit(model: TfliteModel, metadata: Metadata, settings: Settings) -> None:
    """Raise unless the settings fit one of the signatures. They may leave a task that is not told to each request.

    Of a model that fits no task, only those count that make its inputs, for raw outputs.
    """
    problems: list[LitesplitError] = []
    for signature in model.entry_points:
        found = TaskDetection(model, signature, metadata)
        is_open = not settings.task and not found.postprocessor(settings) and found.tasks
        for task in found.tasks if is_open else [None]:
            try:
                if found.tasks or settings.task:
                    resolve(found, Settings(task=task), settings)
                else:
                    stated: dict[str, Any] = stated_scaling(found.picture) if found.picture else {}
                    _check_inputs(found, Settings(**stated | settings.given()))
                return
            except (InvalidSettings, UnknownTask) as error:
                problems.append(error)
    raise problems[0]
