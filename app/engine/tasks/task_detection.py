"""Telling what a model takes and does, from its metadata or else its structure."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace

from litesplit.engine.tasks.ports import Port, Ports, image_layout, ports_of, waveform_frames
from litesplit.engine.tasks.postprocess import classification, embedding, image, keypoints, segmentation, shapeless
from litesplit.engine.tasks.postprocess.detection import anchors, blazeface, picked_boxes, ultralytics
from litesplit.engine.tasks.postprocess.postprocessor import Postprocessor
from litesplit.engine.tasks.postprocess.ranking import Ranker
from litesplit.engine.tasks.predictions import InputKind, ModelMetadata, TaskInfo
from litesplit.engine.tasks.settings import NO_SETTINGS, Settings, Task
from litesplit.engine.tasks.structure import MIN_WAVEFORM_FRAMES
from litesplit.engine.tensors.samples import SignatureInputs
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.engine.tflite.metadata import Metadata
from litesplit.errors import InputMismatch, UnknownTask

# Where several are sure of a model, the first wins.
_POSTPROCESSORS = (
    picked_boxes,
    anchors,
    blazeface,
    ultralytics,
    keypoints,
    segmentation,
    image,
    classification,
    embedding,
)
# An Ultralytics export of any other task, such as depth, has none that is sure here.
_EXPORTED_TASKS = {
    "classify": Task.CLASSIFICATION,
    "detect": Task.DETECTION,
    "obb": Task.DETECTION,
    "pose": Task.DETECTION,
    "segment": Task.DETECTION,
    "semantic": Task.SEGMENTATION,
}
# Without metadata, a smaller grid is more likely features than a picture.
_MIN_PICTURE_SIDE = 4


class TaskDetection:
    """What one signature takes, and the ways in which its outputs can be read."""

    def __init__(self, model: TfliteModel, signature: Signature, metadata: Metadata) -> None:
        self.ports = ports = ports_of(model, signature, metadata)
        self.inputs = SignatureInputs(model, signature)
        self.ranker = Ranker(model, signature, metadata)
        pictures = [port for port in ports.inputs if _holds_picture(port)]
        self.picture = max(pictures, key=lambda port: (port.metadata.is_image, port.tensor.size), default=None)
        waveforms = [port for port in ports.inputs if _holds_waveform(port)]
        self.waveform = max(waveforms, key=lambda port: (port.metadata.sample_rate, port.tensor.size), default=None)
        self.postprocessors = _matching(ports, self.picture)
        if ports.inputs:
            self.postprocessors += shapeless.candidates(ports, self.picture, self.tasks)

    def with_shapes(self, shapes: Mapping[str, Shape]) -> "TaskDetection":
        """The same with the outputs' shapes that a run has shown, by name."""
        shown = copy(self)
        shown.ports = replace(self.ports, outputs=[port.with_shape(shapes[port.name]) for port in self.ports.outputs])
        shown.postprocessors = _matching(shown.ports, self.picture)
        return shown

    @property
    def has_tokenizer(self) -> bool:
        """Whether the file says all that it takes to give it a text."""
        takes_text = (port.metadata.tokenizer or port.tensor.dtype is DType.STRING for port in self.ports.inputs)
        return bool(self.ports.metadata.tokenizer or any(takes_text))

    @property
    def takes(self) -> InputKind:
        waveform = self.waveform
        if self.has_tokenizer:
            return "text"
        if waveform and waveform.metadata.sample_rate:
            return "audio"
        if self.picture:
            return "image"
        if any(port.table_rows and len(port.shape) <= 2 and port.vector_length != 1 for port in self.ports.inputs):
            return "text"
        is_long = waveform and (waveform.vector_length or MIN_WAVEFORM_FRAMES) >= MIN_WAVEFORM_FRAMES
        return "audio" if is_long else "array"

    def takes_with(self, vocabulary: Sequence[str] | None) -> InputKind:
        """A vocabulary shows that a model whose graph does not tell it takes text."""
        return "text" if vocabulary and self.takes == "array" else self.takes

    @property
    def tasks(self) -> list[Task]:
        return list(dict.fromkeys(each.task for each in self.postprocessors))

    def postprocessor(self, settings: Settings = NO_SETTINGS, saved: Settings = NO_SETTINGS) -> Postprocessor | None:
        """That of the task that is set, or else that the file points to, or else that the anchors or labels do."""
        if task := settings.task or saved.task:
            return next((each for each in self.postprocessors if each.task is task), None)
        if sure := next((each for each in self.postprocessors if each.is_sure), None):
            return sure
        if settings.anchors or saved.anchors:
            return next((each for each in self.postprocessors if "anchors" in each.uses), None)
        has_labels = bool(settings.labels or saved.labels)
        labelled = [each for each in self.postprocessors if has_labels and each.classes is not None]
        # Labels tell the task, but settle no doubt about the layout.
        is_told = len(labelled) == 1 and (labelled[0].awaits_shapes or not labelled[0].caveat)
        return labelled[0] if is_told else None

    def unknown_task(self, task: Task | None) -> UnknownTask:
        """The error for a task that does not fit the outputs or, with None, for outputs that tell none."""
        outputs = ", ".join(map(str, self.ports.outputs[:8]))
        if not self.postprocessors:
            return UnknownTask(
                f"The model's outputs ({outputs}) fit none of the tasks {', '.join(Task)}: run it for its raw tensors."
            )
        cause = f"do not fit the task {task}" if task else "do not tell its task"
        caveats = "".join(dict.fromkeys(f" {each.caveat}" for each in self.postprocessors if each.caveat))
        return UnknownTask(
            f"The model's outputs ({outputs}) {cause}: set task to {' or '.join(self.tasks)}, or run it for its raw "
            f"tensors.{caveats}"
        )


def _matching(ports: Ports, picture: Port | None) -> list[Postprocessor]:
    found = [
        each for module in _POSTPROCESSORS if ports.inputs and ports.outputs and (each := module.match(ports, picture))
    ]
    if not (stated := ports.metadata.exported.task):
        return found
    return [each if each.task is _EXPORTED_TASKS.get(stated) else replace(each, is_sure=False) for each in found]


def _holds_picture(port: Port) -> bool:
    with suppress(InputMismatch):
        layout = image_layout(port)
        least = 2 if layout.rank == 4 else _MIN_PICTURE_SIDE
        is_grid = all(side == -1 or side >= least for side in (layout.width, layout.height))
        # Such as [-1, 16000, 1], whose first axis is a batch and not a height.
        is_batch = layout.rank < 4 and layout.height == -1 != layout.width
        is_stated = port.metadata.is_image and 0 not in port.shape
        return port.tensor.dtype.numpy.kind in "iuf" and (
            is_stated or (is_grid and not is_batch and not port.table_rows)
        )
    return False


def _holds_waveform(port: Port) -> bool:
    with suppress(InputMismatch):
        waveform_frames(port)
        return True
    return False


def task_info(model: TfliteModel, metadata: Metadata) -> TaskInfo:
    """A model with several signatures has no one task."""
    signatures = model.entry_points
    found = TaskDetection(model, signatures[0], metadata)
    detected = found.postprocessor()
    inputs = [port.metadata for port in found.ports.inputs]
    labels = detected.stated.labels if detected else next((each.stated.labels for each in found.postprocessors), None)
    scaling = next((each for each in inputs if each.mean), None)
    stated = ModelMetadata(
        **{name: text or None for name, text in metadata.about._asdict().items()},
        mean=scaling.mean if scaling else None,
        std=scaling.std if scaling else None,
        sample_rate=next((each.sample_rate for each in inputs if each.sample_rate), None),
        labels=labels,
    )
    described = stated if metadata.tensors or any(metadata.about) or labels else None
    if len(signatures) > 1:
        return TaskInfo(task=None, tasks=(), takes=None, metadata=described)
    return TaskInfo(task=detected.task if detected else None, tasks=found.tasks, takes=found.takes, metadata=described)
