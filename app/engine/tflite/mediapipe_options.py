"""The options that MediaPipe's detectors and segmenters keep in a model's custom metadata."""

from typing import NamedTuple

import numpy as np

from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.flatbuffer import BYTE, FLOAT, INT, Buffer
from litesplit.engine.tflite.metadata import Metadata
from litesplit.errors import InvalidModel

_SIGMOID = 1


class DetectorOptions(NamedTuple):
    # A row for each: the centre's x and y, the width and the height.
    anchors: Array
    classes: int
    coordinates: int
    # Where each keypoint's y lies among a box's values. Its x follows.
    keypoints: range
    scales: Array
    has_log_sizes: bool
    has_logits: bool


class SegmenterOptions(NamedTuple):
    # Whether a sigmoid must still be applied to the output.
    has_logits: bool


def detector_options(metadata: Metadata) -> DetectorOptions | None:
    """MediaPipe's ObjectDetectorOptions, or None if they are absent or damaged."""
    try:
        root = Buffer(metadata.custom.get("DETECTOR_METADATA", b"")).table(0)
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
    return DetectorOptions(
        anchors=np.array(anchors, np.float32),
        classes=classes,
        coordinates=coordinates,
        keypoints=range(max(first, 0), min(first + keypoints * step, coordinates - 1), max(step, 2)),
        scales=scales,
        has_log_sizes=has_log_sizes,
        has_logits=has_logits,
    )


def segmenter_options(metadata: Metadata) -> SegmenterOptions | None:
    """MediaPipe's ImageSegmenterOptions, or None if they are absent. Damaged ones still mark a segmenter."""
    if (content := metadata.custom.get("SEGMENTER_METADATA")) is None:
        return None
    try:
        return SegmenterOptions(has_logits=Buffer(content).table(0).number(0, BYTE) == _SIGMOID)
    except InvalidModel:
        return SegmenterOptions(has_logits=False)
