"""Detection by a model that picks its own boxes, and gives their corners, classes, scores and count."""

from collections.abc import Sequence

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.detection.boxes import (
    DEFAULT_THRESHOLD,
    corners_of,
    detections,
    in_pixels,
    ranked,
)
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, numbers, stated_settings
from litesplit.engine.tasks.postprocess.scores import activated, as_probabilities, calibrator, check_no_softmax
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, Task
from litesplit.engine.tflite.custom_operators import DETECTION, DetectionOptions, detection_options
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.metadata import BoxFormat

_OPERATOR_FORMAT = BoxFormat((1, 0, 3, 2))
_UPPER_LEFT, _CENTRE = 2, 3
# A lower threshold in the operator, such as the usual 1e-8, only spares it work.
_LEAST_CHOSEN_THRESHOLD = 0.2


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    if not picture or not (roles := _by_operator(ports) or _by_metadata(ports)):
        return None
    boxes, classes, scores, count = roles
    stated_format = boxes.metadata.box
    form = stated_format if stated_format and (stated_format.order or boxes.op != DETECTION) else _OPERATOR_FORMAT
    # Some files describe their outputs in the other of the two orders, so these are taken wherever they stand.
    described = [port.metadata for port in (scores, classes, boxes, count)]
    labels = next(
        filter(None, (each.value_labels or each.axis_labels for each in described)), ports.metadata.loose_labels
    )
    threshold = next((each.threshold for each in described if each.threshold is not None), None)
    calibration = next(filter(None, (each.calibration for each in described)), None)
    calibrated = calibrator(calibration)
    options = detection_options(boxes.producer) if boxes.producer and boxes.op == DETECTION else None

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        found = _filled_slots(numbers(outputs[count.name], "boxes").item(), outputs[scores.name].size, options)
        corners = outputs[boxes.name].reshape(-1, 4)[found][:, list(form.order or range(4))].astype(np.float32)
        if form.kind in (_UPPER_LEFT, _CENTRE):
            corners = corners_of(corners[:, :2] + corners[:, 2:] / 2 * (form.kind == _UPPER_LEFT), corners[:, 2:])
        corners /= np.array(placement.input * 2 if form.is_in_pixels else 1, np.float32)
        indices = outputs[classes.name].reshape(-1)[found].round().astype(int)
        values = outputs[scores.name].reshape(-1)[found].astype(np.float32)
        values = (
            calibrated(activated(values, None), indices) if calibration else as_probabilities(values, settings.scores)
        )
        best = ranked(corners, values, settings)[: settings.top_k]
        return {"detections": detections(in_pixels(corners[best], placement), indices[best], values[best], settings)}

    has_own_threshold = options and options.score_threshold >= _LEAST_CHOSEN_THRESHOLD
    return Postprocessor(
        Task.DETECTION,
        read,
        classes=options.classes if options else 0,
        uses=("top_k", "threshold") if scores.is_probability or calibration else ("top_k", "threshold", "scores"),
        stated=stated_settings(labels, threshold),
        defaults=Settings(threshold=None if has_own_threshold else DEFAULT_THRESHOLD),
        check=check_no_softmax,
    )


def _filled_slots(count: float, slots: int, options: DetectionOptions | None) -> Array:
    """The operator's fast form counts boxes, and gives each several slots, of which one is filled for each class."""
    every = np.arange(slots)
    if not options or options.is_regular or options.classes_per_detection <= 1:
        return every[every < count]
    box, rank = np.divmod(every, min(options.classes_per_detection, slots + 1))
    return every[(box < count) & (rank < options.classes)]


def _by_operator(ports: Ports) -> Sequence[Port] | None:
    """The outputs in the order of the operator's results. TensorFlow 1 and 2 list them differently."""
    by_slot = {port.slot: port for port in ports.outputs if port.op == DETECTION}
    return [by_slot[slot] for slot in range(4)] if by_slot.keys() == {0, 1, 2, 3} else None


def _by_metadata(ports: Ports) -> Sequence[Port] | None:
    boxes = next((port for port in ports.outputs if port.metadata.box), None)
    if len(ports.outputs) != 4 or not boxes or not all(port.is_numeric for port in ports.outputs):
        return None
    others = [port for port in ports.outputs if port is not boxes]
    count = min(reversed(others), key=lambda port: len(port.shape))
    lists = [port for port in others if port is not count]
    lists.sort(key=lambda port: not (port.metadata.value_labels or port.metadata.name == "category"))
    return [boxes, *lists, count]
