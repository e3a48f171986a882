"""Keypoints in MoveNet's layout: y, x and a score for each, as fractions of the input."""

from collections.abc import Sequence

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.postprocessor import (
    Fields,
    Outputs,
    Postprocessor,
    label_at,
    labels_of,
    numbers,
    stated_settings,
)
from litesplit.engine.tasks.postprocess.scores import as_probabilities, check_no_softmax
from litesplit.engine.tasks.predictions import Keypoint
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Resize, Settings, Task
from litesplit.engine.tensors.quantization import is_quantized
from litesplit.engine.tflite.dtypes import Array

_PAIRS = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
COCO_KEYPOINTS = ("nose", *(f"{side}_{part}" for part in _PAIRS for side in ("left", "right")))
# A point may lie outside the picture, but one that is further out than this is in pixels.
MAX_FRACTION = 4


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    port = ports.outputs[0]
    *leading, count, values = (0, 0, *port.shape)[-max(len(port.shape), 3) :]
    if not picture or len(ports.outputs) > 1 or {*leading} - {1, -1} or count < 1 or values != 3:
        return None

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        rows = outputs[port.name].reshape(count, 3)[:, [1, 0, 2]]
        if abs(rows[:, :2]).max() > MAX_FRACTION:
            raise ValueError("its coordinates are no fractions of the input")
        rows[:, 2] = as_probabilities(rows[:, 2], settings.scores)
        points = keypoints_of(rows, placement, settings.labels)
        least = settings.threshold
        return {"keypoints": [point for point in points if least is None or (point.score or 0) >= least]}

    # MoveNet takes pixels from 0 to 255, in whatever type.
    mean, std = (None, None) if is_quantized(picture.tensor) else ((0,), (1,))
    is_coco = count == len(COCO_KEYPOINTS)
    labels = labels_of(ports, port, count)
    # MoveNet joins each point's coordinates to a score. Three values from one layer are more likely x, y and z.
    is_from_one_layer = port.ends_in_convolution or port.op in ("FULLY_CONNECTED", "LOGISTIC", "TANH")
    is_movenet = (is_coco or (len(leading) == 2 and count > 1)) and not is_from_one_layer
    return Postprocessor(
        Task.KEYPOINTS,
        read,
        is_sure=is_movenet or bool(labels),
        classes=count,
        uses=("threshold", "scores"),
        stated=stated_settings(labels),
        defaults=Settings(labels=COCO_KEYPOINTS if is_coco else None, mean=mean, std=std, resize=Resize.LETTERBOX),
        check=check_no_softmax,
    )


def keypoints_of(points: Array, placement: Placement, names: Sequence[str] | None) -> list[Keypoint]:
    """From rows of x and y in fractions of the input, and perhaps a score."""
    numbers(points, "keypoints")
    scores = points[:, 2].tolist() if points.shape[1] > 2 else [None] * len(points)
    places = placement.to_picture(points[:, :2]).round(2).tolist()
    return [
        Keypoint(label_at(names, i), x, y, score) for i, ((x, y), score) in enumerate(zip(places, scores, strict=True))
    ]
