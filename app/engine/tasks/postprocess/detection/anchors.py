"""Detection by MediaPipe's models without suppression, whose anchors and decoding are in their metadata."""

from typing import NamedTuple

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.detection.boxes import corners_of, detections, in_pixels, ranked, suppressed
from litesplit.engine.tasks.postprocess.keypoints import keypoints_of
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, labels_of, stated_settings
from litesplit.engine.tasks.postprocess.scores import calibrator, sigmoid
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, Task
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.flatbuffer import BYTE, FLOAT, INT, Buffer
from litesplit.errors import InvalidModel


class _Decoding(NamedTuple):
    # A row for each: the centre's x and y, the width and the height.
    anchors: Array
    classes: int
    coordinates: int
    # Where each keypoint's y lies among a box's values. Its x follows.
    keypoints: range
    scales: Array
    has_log_sizes: bool
    has_logits: bool


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    decoding = _decoding(ports.metadata.custom.get("DETECTOR_METADATA", b""))
    if not picture or not decoding or len(ports.outputs) != 2:
        return None
    anchors, scales = decoding.anchors, decoding.scales
    boxes, scores = sorted(ports.outputs, key=lambda p: (p.shape[-1:] != (decoding.coordinates,), not p.metadata.box))
    calibrated = calibrator(scores.metadata.calibration)

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        raw = outputs[boxes.name].reshape(len(anchors), decoding.coordinates)
        every = outputs[scores.name].reshape(len(anchors), decoding.classes)
        classes = every.argmax(1)
        values = every[np.arange(len(anchors)), classes].astype(np.float32)
        values = calibrated(sigmoid(values) if decoding.has_logits else values, classes)
        sizes = raw[:, [3, 2]] / scales[2:]
        sizes = (np.exp(sizes) if decoding.has_log_sizes else sizes) * anchors[:, 2:]
        corners = corners_of(raw[:, [1, 0]] / scales[:2] * anchors[:, 2:] + anchors[:, :2], sizes)
        best = suppressed(corners, ranked(corners, values, settings), settings)
        columns = [[y + 1, y] for y in decoding.keypoints]
        points = [
            keypoints_of(raw[i][columns,] / scales[:2] * anchors[i, 2:] + anchors[i, :2], placement, None)
            for i in (best if columns else ())
        ]
        pixels = in_pixels(corners[best], placement)
        return {"detections": detections(pixels, classes[best], values[best], settings, points)}

    labels = labels_of(ports, scores, decoding.classes) or scores.metadata.axis_labels or scores.metadata.value_labels
    return Postprocessor(
        Task.DETECTION,
        read,
        classes=decoding.classes,
        uses=("top_k", "threshold", "iou"),
        stated=stated_settings(labels, scores.metadata.threshold),
        defaults=Settings(top_k=100, iou=0.3),
    )


def _decoding(content: bytes) -> _Decoding | None:
    """MediaPipe's ObjectDetectorOptions, or None if they are absent or damaged."""
    try:
        root = Buffer(content).table(0)
        holder, options = root.table(1), root.table(2)
        if not options or not holder or not (fixed := holder.table(0)):
            return None
        anchors = [[anchor.number(slot, FLOAT) for slot in range(4)] for anchor in fixed.tables(0)]
        classes, _, coordinates, first, keypoints, step = (options.number(slot, INT) for slot in range(6))
        scales = np.array([options.number(slot, FLOAT) for slot in range(6, 10)], np.float32)
        has_log_sizes, has_logits = (bool(options.number(slot, BYTE)) for slot in (10, 11))
    except InvalidModel:
        return None
    if not anchors or classes < 1 or coordinates < 4:
        return None
    places = range(max(first, 0), min(first + keypoints * step, coordinates - 1), max(step, 2))
    return _Decoding(
        anchors=np.array(anchors, np.float32),
        classes=classes,
        coordinates=coordinates,
        keypoints=places,
        scales=scales,
        has_log_sizes=has_log_sizes,
        has_logits=has_logits,
    )
