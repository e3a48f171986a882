"""Classification: a score for each class, in one output or in several heads."""

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports, pixel_map
from litesplit.engine.tasks.postprocess.postprocessor import (
    Fields,
    Outputs,
    Postprocessor,
    label_at,
    labels_of,
    stated_settings,
)
from litesplit.engine.tasks.postprocess.scores import (
    activated,
    best_first,
    calibrator,
    check_no_softmax,
    check_threshold,
    gives_probabilities,
)
from litesplit.engine.tasks.predictions import Category
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Resize, ScoreActivation, Settings, Task

_ULTRALYTICS_DEFAULTS = Settings(top_k=5, mean=(0,), std=(255,), resize=Resize.CROP, antialias=True)


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    vectors = [port for port in ports.outputs if port.vector_length]
    # Labels of another number describe something else, such as the one class of a detector's many boxes.
    labelled = [port for port in vectors if labels_of(ports, port, port.vector_length)]
    scored = [port for port in vectors if port.is_probability or port.op == "LOG_SOFTMAX"]
    heads = labelled or scored or (vectors if len(ports.outputs) == 1 else [])
    if not heads:
        return None
    labels = [labels_of(ports, head, head.vector_length) for head in heads]
    calibrators = [calibrator(head.metadata.calibration) for head in heads]
    unscaled = [head for head in heads if not gives_probabilities(head)]
    is_single = len(heads) == 1

    def read(outputs: Outputs, _: Placement, settings: Settings) -> Fields:
        classes = []
        for head, own_labels, calibrated in zip(heads, labels, calibrators, strict=True):
            # A model that takes a recording of any length gives a row for each of its own frames.
            rows = outputs[head.name].astype(np.float32).reshape(-1, head.vector_length)
            scores = activated(rows, settings.scores if head in unscaled else None).mean(0)
            scores = calibrated(scores, np.arange(len(scores)))
            threshold = head.metadata.threshold if settings.threshold is None else settings.threshold
            names, name = (settings.labels, None) if is_single else (own_labels, head.metadata.name or head.name)
            best = best_first(scores, threshold)[: settings.top_k].tolist()
            classes += [
                Category(index=index, label=label_at(names, index), score=float(scores[index]), head=name)
                for index in best
            ]
        return {"classes": sorted(classes, key=lambda each: -each.score)}

    stated = stated_settings(labels[0], heads[0].metadata.threshold) if is_single else Settings()

    def check(settings: Settings) -> None:
        for head in unscaled:
            check_threshold(settings, stated.threshold)
            if head.vector_length == 1:
                check_no_softmax(settings)

    # A flag beside other outputs, such as whether a hand is there, does not make the model a classifier.
    has_classes = any(port.vector_length > 1 for port in labelled)
    # Nor does a score for each pixel.
    is_map = any(port.unflattened or (picture and port.op == "LOGISTIC" and pixel_map(port, picture)) for port in heads)
    is_all_scores = all(port in labelled or port in scored for port in ports.outputs) and not is_map
    is_logarithm = unscaled and all(head.op == "LOG_SOFTMAX" for head in unscaled)
    is_ultralytics = ports.metadata.exported.task == "classify"
    defaults = Settings(top_k=5, scores=ScoreActivation.SOFTMAX if is_logarithm else None)
    return Postprocessor(
        Task.CLASSIFICATION,
        read,
        is_sure=has_classes or is_all_scores,
        classes=heads[0].vector_length if is_single else None,
        uses=("top_k", "threshold", "scores") if unscaled else ("top_k", "threshold"),
        stated=stated,
        defaults=_ULTRALYTICS_DEFAULTS if is_ultralytics else defaults,
        check=check,
    )
