"""Classification: a score for each class, in one output or in several heads."""

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.postprocessor import (
    Fields,
    Outputs,
    Postprocessor,
    label_at,
    labels_of,
    stated_settings,
)
from litesplit.engine.tasks.postprocess.scores import best_first, calibrator
from litesplit.engine.tasks.predictions import Category
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Resize, Settings, Task

_ULTRALYTICS_DEFAULTS = Settings(top_k=5, mean=(0,), std=(255,), resize=Resize.CROP, antialias=True)


_PROBABILITIES = "SOFTMAX", "LOGISTIC", "LOG_SOFTMAX"


def match(ports: Ports, _: Port | None) -> Postprocessor | None:
    vectors = [port for port in ports.outputs if port.vector_length]
    labelled = [port for port in vectors if port.metadata.axis_labels or labels_of(ports, port, port.vector_length)]
    scored = [port for port in vectors if port.op in _PROBABILITIES]
    heads = labelled or scored or (vectors if len(ports.outputs) == 1 else [])
    if not heads:
        return None
    labels = [labels_of(ports, head, head.vector_length) for head in heads]
    calibrators = [calibrator(head.metadata.calibration) for head in heads]
    is_single = len(heads) == 1

    def read(outputs: Outputs, _: Placement, settings: Settings) -> Fields:
        classes = []
        for head, own_labels, calibrated in zip(heads, labels, calibrators, strict=True):
            # A model that takes a recording of any length gives a row for each of its own frames.
            scores = outputs[head.name].astype(np.float32).reshape(-1, head.vector_length).mean(0)
            scores = calibrated(scores, np.arange(len(scores)))
            threshold = head.metadata.threshold if settings.threshold is None else settings.threshold
            names, name = (settings.labels, None) if is_single else (own_labels, head.metadata.name or head.name)
            best = best_first(scores, threshold)[: settings.top_k].tolist()
            classes += [
                Category(index=index, label=label_at(names, index), score=float(scores[index]), head=name)
                for index in best
            ]
        return {"classes": sorted(classes, key=lambda each: -each.score)}

    is_ultralytics = ports.metadata.exported.task == "classify"
    return Postprocessor(
        Task.CLASSIFICATION,
        read,
        is_sure=bool(labelled) or len(scored) == len(ports.outputs),
        classes=heads[0].vector_length if is_single else None,
        uses=("top_k", "threshold"),
        stated=stated_settings(labels[0], heads[0].metadata.threshold) if is_single else Settings(),
        defaults=_ULTRALYTICS_DEFAULTS if is_ultralytics else Settings(top_k=5),
    )
