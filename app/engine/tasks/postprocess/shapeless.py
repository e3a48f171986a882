"""The tasks that a model may have whose file does not store its outputs' shapes."""

from collections.abc import Collection

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, Task
from litesplit.engine.tflite.custom_operators import DETECTION

_CAVEAT = "The file does not store their shapes."
_USES = {
    Task.CLASSIFICATION: ("top_k", "threshold", "scores"),
    Task.EMBEDDING: (),
    Task.DETECTION: ("top_k", "threshold", "iou", "scores", "anchors"),
    Task.SEGMENTATION: ("threshold", "scores"),
    Task.KEYPOINTS: ("threshold", "scores"),
    Task.IMAGE: (),
}
_WITHOUT_PICTURE = Task.CLASSIFICATION, Task.EMBEDDING
_WITHOUT_LABELS = Task.EMBEDDING, Task.IMAGE


def candidates(ports: Ports, picture: Port | None, matched: Collection[Task]) -> list[Postprocessor]:
    """A placeholder for each task that is not `matched`, and that the computed outputs may yet fit."""
    outputs = [port for port in ports.outputs if port.is_numeric and port.op != DETECTION]
    has_no_rank = any(not port.shape and not port.tensor.has_rank for port in outputs)
    # Converters store 1 or -1 for a length that they could not work out.
    has_open_length = any(-1 in port.shape[1:] or port.shape == (-1,) for port in outputs)
    if not has_no_rank and (matched or not (has_open_length or any(not port.shape for port in outputs))):
        return []
    return [
        Postprocessor(
            task,
            _unread,
            is_sure=False,
            classes=None if task in _WITHOUT_LABELS else 0,
            uses=uses,
            caveat=_CAVEAT,
            awaits_shapes=True,
        )
        for task, uses in _USES.items()
        if task not in matched and (picture or task in _WITHOUT_PICTURE)
    ]


def _unread(*_: Outputs | Placement | Settings) -> Fields:
    raise ValueError("they fit no layout of it")
