"""Keypoints in MoveNet's layout: y, x and a score for each, as fractions of the input."""

from litesplit.engine.options import Resize
from litesplit.engine.results.predictions import Settings, Task
from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.boxes import keypoints_of
from litesplit.engine.tasks.postprocess.reader import Fields, Outputs, Reader, labels_of, stated_settings
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tensors.quantization import is_quantized

_PAIRS = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
COCO_KEYPOINTS = ("nose", *(f"{side}_{part}" for part in _PAIRS for side in ("left", "right")))


def recognize(ports: Ports, picture: Port | None) -> Reader | None:
    port = ports.outputs[0]
    *leading, count, values = (0, 0, *port.shape)[-max(len(port.shape), 3) :]
    if not picture or len(ports.outputs) > 1 or {*leading} - {1, -1} or count < 1 or values != 3:
        return None

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        points = keypoints_of(outputs[port.name].reshape(count, 3)[:, [1, 0, 2]], placement, settings.labels)
        least = settings.threshold
        return {"keypoints": [point for point in points if least is None or (point.score or 0) >= least]}

    # MoveNet takes pixels from 0 to 255, in whatever type.
    mean, std = (None, None) if is_quantized(picture.tensor) else ((0,), (1,))
    is_coco = count == len(COCO_KEYPOINTS)
    return Reader(
        Task.KEYPOINTS,
        read,
        is_sure=is_coco or (len(leading) == 2 and count > 1),
        classes=count,
        uses=("threshold",),
        stated=stated_settings(labels_of(ports, port, count)),
        defaults=Settings(labels=COCO_KEYPOINTS if is_coco else None, mean=mean, std=std, resize=Resize.LETTERBOX),
    )
