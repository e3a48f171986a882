"""Telling what a model takes and does, from its metadata or else its structure."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from litesplit.engine.results.predictions import InputKind, ModelMetadata, Settings, Task, TaskInfo
from litesplit.engine.tasks.pixels import image_layout
from litesplit.engine.tasks.ports import Port, ports_of
from litesplit.engine.tasks.postprocess import (
    anchors,
    classification,
    embedding,
    image,
    keypoints,
    post_process,
    segmentation,
    ultralytics,
)
from litesplit.engine.tasks.postprocess.reader import Reader
from litesplit.engine.tasks.text import Encoder, text_encoder
from litesplit.engine.tasks.waveforms import waveform_frames
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.engine.tflite.metadata import Metadata
from litesplit.errors import InputMismatch, UnknownTask

# Where several are sure of a model, the first wins.
_MODULES = post_process, anchors, ultralytics, keypoints, segmentation, image, classification, embedding
# Without metadata, a shorter vector is more likely features than sound, and a smaller grid than a picture.
_MIN_WAVEFORM_FRAMES, _MIN_PICTURE_SIDE = 2000, 4


class Recognition:
    """What one signature takes, and the ways in which its outputs can be read."""

    def __init__(self, model: TfliteModel, signature: Signature, metadata: Metadata) -> None:
        self.ports = ports = ports_of(model, signature, metadata)
        pictures = [port for port in ports.inputs if _holds_picture(port)]
        self.picture = max(pictures, key=lambda port: (port.metadata.is_image, port.tensor.size), default=None)
        waveforms = [port for port in ports.inputs if _holds_waveform(port)]
        self.waveform = max(waveforms, key=lambda port: (port.metadata.sample_rate, port.tensor.size), default=None)
        found = (module.recognize(ports, self.picture) for module in _MODULES if ports.inputs and ports.outputs)
        self.readers = [reader for reader in found if reader]

    @property
    def takes(self) -> InputKind:
        inputs, waveform = self.ports.inputs, self.waveform
        if self.ports.metadata.tokenizer or any(p.metadata.tokenizer or p.tensor.dtype is DType.STRING for p in inputs):
            return "text"
        if waveform and waveform.metadata.sample_rate:
            return "audio"
        if self.picture:
            return "image"
        is_long = waveform and (waveform.vector_length or _MIN_WAVEFORM_FRAMES) >= _MIN_WAVEFORM_FRAMES
        return "audio" if is_long else "array"

    @property
    def tasks(self) -> list[Task]:
        return list(dict.fromkeys(reader.task for reader in self.readers))

    @cached_property
    def encoder(self) -> Encoder:
        return text_encoder(self.ports)

    def told(self, labels: Sequence[str] | None = None) -> Reader | None:
        """The reader that the file points to or, failing that, the only one that has a use for the labels."""
        labelled = [reader for reader in self.readers if labels and reader.classes is not None]
        sure = next((reader for reader in self.readers if reader.is_sure), None)
        return sure or (labelled[0] if len(labelled) == 1 else None)

    def reader(self, settings: Settings) -> Reader:
        task = settings.task
        if found := next((r for r in self.readers if r.task is task), None) if task else self.told(settings.labels):
            return found
        outputs = ", ".join(f"{port.tensor.dtype}{list(port.shape)}" for port in self.ports.outputs[:8])
        if not self.readers:
            raise UnknownTask(
                f"The model's outputs ({outputs}) fit none of the tasks {', '.join(Task)}: run it for its raw tensors."
            )
        cause = f"do not fit the task {task}" if task else "do not tell its task"
        raise UnknownTask(f"The model's outputs ({outputs}) {cause}: set task to {' or '.join(self.tasks)}.")


def _holds_picture(port: Port) -> bool:
    with suppress(InputMismatch):
        layout = image_layout(port.name, port.tensor)
        least = 2 if layout.rank == 4 else _MIN_PICTURE_SIDE
        is_grid = all(side == -1 or side >= least for side in (layout.width, layout.height))
        # Such as [-1, 16000, 1], whose first axis is a batch and not a height.
        is_batch = layout.rank < 4 and layout.height == -1 != layout.width
        is_stated = port.metadata.is_image and 0 not in port.shape
        return port.tensor.dtype.numpy.kind in "iuf" and (is_stated or (is_grid and not is_batch))
    return False


def _holds_waveform(port: Port) -> bool:
    with suppress(InputMismatch):
        waveform_frames(port.name, port.tensor, port.metadata.channels or 1)
        return True
    return False


def task_info(model: TfliteModel, metadata: Metadata) -> TaskInfo:
    """A model with several signatures has no one task."""
    signatures = model.entry_points
    found = Recognition(model, signatures[0], metadata)
    reader, inputs = found.told(), [port.metadata for port in found.ports.inputs]
    labels = reader.stated.labels if reader else next((r.stated.labels for r in found.readers), None)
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
        return TaskInfo(None, (), None, described)
    return TaskInfo(reader.task if reader else None, found.tasks, found.takes, described)
