"""Segmentation: for each pixel a score for each class, one confidence, or the class itself."""

import numpy as np

from litesplit.engine.media.image import encode_png
from litesplit.engine.tasks.ports import Port, Ports, pixel_map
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
from litesplit.engine.tasks.settings import ScoreActivation, Settings, Task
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
    is_integer = port.tensor.dtype.numpy.kind in "biu" and not is_quantized(port.tensor)
    has_indices = found.channels == 1 and (is_integer or port.op == "ARG_MAX")
    is_confidence = found.channels == 1 and not has_indices
    has_logits = options is not None and options.has_logits
    is_unscaled = is_confidence and options is None and not gives_probabilities(port)
    count = 0 if has_indices else max(found.channels, 2)
    labels = labels_of(ports, port, count) if count else port.metadata.value_labels or port.metadata.axis_labels
    if is_confidence and not labels and (own := labels_of(ports, port, 1)):
        labels = ("background", *own)

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        values = found.values(outputs[port.name])
        if is_confidence:
            mask = (
                activated(values[..., 0], ScoreActivation.SIGMOID if has_logits else settings.scores)
                > settings.threshold
            )
        else:
            mask = numbers(values, "scores")[..., 0] if has_indices else numbers(values, "scores").argmax(-1)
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
        defaults=Settings(threshold=0.5, labels=("background", "foreground") if is_confidence else None),
        check=check,
    )


def _shares(mask: Array, placement: Placement, settings: Settings) -> list[Share]:
    """The classes that occur outside a letterbox's padding, the largest first."""
    scale = np.array(mask.shape[::-1]) / placement.input
    left, top = (placement.target[:2] * scale).astype(int)
    width, height = np.ceil(placement.target[2:] * scale).astype(int)
    counts = np.bincount(mask[top : top + height, left : left + width].reshape(-1))
    present = [index for index in np.argsort(-counts, kind="stable").tolist() if counts[index]]
    return [Share(index, label_at(settings.labels, index), float(counts[index] / counts.sum())) for index in present]
