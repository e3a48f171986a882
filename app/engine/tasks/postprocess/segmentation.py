"""Segmentation: for each pixel a score for each class, one confidence, or the class itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litesplit.engine.media.image import encode_png
from litesplit.engine.tasks.ports import PixelMap, Port, Ports, pixel_map
from litesplit.engine.tasks.postprocess.detection import ultralytics
from litesplit.engine.tasks.postprocess.postprocessor import (
    Fields,
    Outputs,
    Postprocessor,
    label_at,
    labels_of,
    numbers,
    stated_settings,
)
from litesplit.engine.tasks.postprocess.scores import activated, check_no_softmax, check_threshold, gives_probabilities
from litesplit.engine.tasks.predictions import Share
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import NO_SETTINGS, ScoreActivation, Settings, Task
from litesplit.engine.tensors.quantization import is_quantized
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.mediapipe_options import segmenter_options

_MAX_CLASSES = 256


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    maps = [found for port in ports.outputs if picture and (found := pixel_map(port, picture))]
    if len(maps) != 1 or maps[0].channels > _MAX_CLASSES:
        return None
    found = maps[0]
    port = found.port
    options = segmenter_options(ports.metadata)
    is_ultralytics = ports.metadata.exported.task == "semantic"
    is_integer = port.tensor.dtype.numpy.kind in "biu" and not is_quantized(port.tensor)
    has_indices = found.channels == 1 and (
        is_integer or port.op == "ARG_MAX" or (is_ultralytics and len(port.shape) == 3)
    )
    is_confidence = found.channels == 1 and not has_indices
    has_logits = options.has_logits if options is not None else is_ultralytics and not port.is_probability
    is_unscaled = is_confidence and options is None and not is_ultralytics and not gives_probabilities(port)
    count = 0 if has_indices else max(found.channels, 2)
    labels = _exported_labels(ports, count) if is_ultralytics else _labels(ports, found, count)

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        values = found.values(outputs[port.name])
        if is_confidence:
            mask = (
                activated(values[..., 0], ScoreActivation.SIGMOID if has_logits else settings.scores)
                > settings.threshold
            )
        elif has_indices:
            mask = numbers(values, "scores")[..., 0]
        else:
            mask = _best_classes(numbers(values, "scores"))
        if not 0 <= mask.min() <= mask.max() < _MAX_CLASSES:
            raise ValueError(f"its classes run from {mask.min()} to {mask.max()}, past a mask's 8 bits")
        mask = mask.astype(np.uint8)
        return {"mask": encode_png(mask), "classes": _shares(mask, placement, settings), "extent": placement.extent}

    def check(settings: Settings) -> None:
        if is_unscaled:
            check_threshold(settings, port.metadata.threshold)
            check_no_softmax(settings)

    # Three channels may be a picture, one a depth, and a small grid features. A tanh gives colours or motion.
    has_class_channels = found.channels not in (1, 3) and found.magnification == 1 and -1 not in port.shape[1:]
    has_logits_of_classes = has_class_channels and port.op != "TANH"
    # A softmax with one channel runs along a side, as it does over the letters in a line of text.
    is_softmax = port.op in ("SOFTMAX", "DIV")
    ends_in_scores = port.op == "ARG_MAX" or (port.is_probability and is_softmax != is_confidence)
    is_shown = (has_logits_of_classes or ends_in_scores) and found.is_shown and not port.metadata.is_rgb
    is_sure = bool(labels) or options is not None or is_shown
    return Postprocessor(
        Task.SEGMENTATION,
        read,
        is_sure=is_sure and (len(ports.outputs) == 1 or bool(labels)),
        classes=count,
        uses=("threshold", "scores") if is_unscaled else ("threshold",) if is_confidence else (),
        stated=stated_settings(labels, port.metadata.threshold),
        defaults=replace(
            ultralytics.FITTING if is_ultralytics else NO_SETTINGS,
            threshold=0.5,
            labels=("background", "foreground") if is_confidence else None,
        ),
        padding=ultralytics.PADDING if is_ultralytics else 0,
        check=check,
    )


def _labels(ports: Ports, found: PixelMap, count: int) -> Sequence[str]:
    """The file's labels for so many classes, or with 0 for a map of indices."""
    port = found.port
    if not count:
        return port.metadata.value_labels or port.metadata.axis_labels
    labels = labels_of(ports, port, count)
    if found.channels == 1 and not labels and (own := labels_of(ports, port, 1)):
        return ("background", *own)
    return labels


def _exported_labels(ports: Ports, count: int) -> Sequence[str]:
    """The same from an Ultralytics export. One of a single class does not name the background."""
    names = ports.metadata.exported.names
    labels = ("background", *names) if len(names) == 1 else names
    return labels if count in (0, len(labels)) else ()


def _best_classes(scores: Array) -> Array:
    """The position of each pixel's highest score, or of the first of several."""
    if not scores[..., 0].flags.c_contiguous:
        return np.asarray(scores.argmax(-1))
    # Where each class is a plane of its own, `argmax` would first copy them all to put them side by side.
    classes, best = np.zeros(scores.shape[:2], np.uint8), scores[..., 0].copy()
    for index in range(1, scores.shape[2]):
        np.maximum(classes, (scores[..., index] > best) * np.uint8(index), out=classes)
        np.maximum(best, scores[..., index], out=best)
    return classes


def _shares(mask: Array, placement: Placement, settings: Settings) -> list[Share]:
    """The classes that occur outside a letterbox's padding, the largest first."""
    scale = np.array(mask.shape[::-1]) / placement.input
    left, top = (placement.target[:2] * scale).astype(int)
    width, height = np.ceil(placement.target[2:] * scale).astype(int)
    counts = np.bincount(mask[top : top + height, left : left + width].reshape(-1))
    present = [index for index in np.argsort(-counts, kind="stable").tolist() if counts[index]]
    return [Share(index, label_at(settings.labels, index), float(counts[index] / counts.sum())) for index in present]
