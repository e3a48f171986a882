"""Detection by MediaPipe's models without suppression, whose anchors and decoding are in their metadata."""

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.detection.boxes import (
    DEFAULT_THRESHOLD,
    corners_of,
    detections,
    in_pixels,
    is_sound,
    points_of,
    suppressed,
)
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, labels_of, stated_settings
from litesplit.engine.tasks.postprocess.scores import activated, best_first, calibrator
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import ScoreActivation, Settings, Task
from litesplit.engine.tflite.mediapipe_options import detector_options


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    decoding = detector_options(ports.metadata)
    if not picture or not decoding or len(ports.outputs) != 2:
        return None
    anchors, scales = decoding.anchors, decoding.scales
    boxes, scores = sorted(ports.outputs, key=lambda p: (p.shape[-1:] != (decoding.coordinates,), not p.metadata.box))
    calibrated = calibrator(scores.metadata.calibration)
    point_columns = [[y + 1, y] for y in decoding.keypoints]

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        every = outputs[scores.name].reshape(len(anchors), decoding.classes)
        classes = every.argmax(1)
        values = every[np.arange(len(anchors)), classes].astype(np.float32)
        values = calibrated(activated(values, ScoreActivation.SIGMOID if decoding.has_logits else None), classes)
        # Only the boxes that reach the threshold are decoded.
        found = best_first(values, settings.threshold)
        raw = outputs[boxes.name].reshape(len(anchors), decoding.coordinates).take(found, 0)
        own = anchors.take(found, 0)
        sizes = raw[:, [3, 2]] / scales[2:]
        sizes = (np.exp(sizes) if decoding.has_log_sizes else sizes) * own[:, 2:]
        corners = corners_of(raw[:, [1, 0]] / scales[:2] * own[:, 2:] + own[:, :2], sizes)
        best = suppressed(corners, np.flatnonzero(is_sound(corners)), settings)
        points = []
        if point_columns:
            offsets = raw[best][:, point_columns] / scales[:2] * own[best, None, 2:]
            points = points_of(offsets + own[best, None, :2], placement)
        pixels = in_pixels(corners[best], placement)
        return {"detections": detections(pixels, classes[found[best]], values[found[best]], settings, points)}

    labels = labels_of(ports, scores, decoding.classes) or scores.metadata.axis_labels or scores.metadata.value_labels
    return Postprocessor(
        Task.DETECTION,
        read,
        classes=decoding.classes,
        uses=("top_k", "threshold", "iou"),
        stated=stated_settings(labels, scores.metadata.threshold),
        defaults=Settings(top_k=100, threshold=DEFAULT_THRESHOLD, iou=0.3),
    )
