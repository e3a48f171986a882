"""A signature's inputs and outputs: what the metadata and the graph say of each, and how it holds pixels or sound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.structure import Grid, Structure
from litesplit.engine.tflite.custom_operators import DETECTION
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.graph import Node, Signature, Tensor, TfliteModel
from litesplit.engine.tflite.metadata import Metadata, TensorMetadata
from litesplit.errors import InputMismatch
from litesplit.system.memory import PROCESS_MEMORY


@dataclass(frozen=True, slots=True, eq=False)
class Port:
    name: str
    tensor: Tensor
    metadata: TensorMetadata
    # The node that computes an output's values, and which of its results they are.
    producer: Node | None = None
    slot: int = 0
    # The rest is what `Structure` shows. Of an output: whether all its values are probabilities or, for one of three
    # axes, all those at each position of each axis.
    is_probability: bool = False
    probable: Sequence[Array] = ()
    # In the same way as `probable`, which values are angles.
    angular: Sequence[Array] = ()
    ends_in_convolution: bool = False
    unflattened: Shape = ()
    grids: Sequence[Grid] = ()
    # Of an input.
    table_rows: int = 0
    takes_features: bool = False

    @property
    def shape(self) -> Shape:
        return self.tensor.declared_shape

    def __str__(self) -> str:
        return f"{self.tensor.dtype}{list(self.shape)}"

    @property
    def op(self) -> str:
        return self.producer.op if self.producer else ""

    def has_shape(self, shape: Shape) -> bool:
        """Whether what the file says of the output holds of this shape. A detector's operator needs to say nothing."""
        stated = self.shape
        return shape == stated or self.op == DETECTION or (len(shape) == len(stated) and all(map(_fits, stated, shape)))

    def with_shape(self, shape: Shape) -> "Port":
        """The output as a run has shown it to be. A first axis of other than 1 is one of frames, of any number."""
        marks = (-1, *shape[1:]) if len(shape) > 1 and shape[0] != 1 else shape
        return replace(self, tensor=replace(self.tensor, shape=shape, shape_signature=marks), probable=(), angular=())

    @property
    def channels(self) -> int:
        """The channels of the sound that it takes."""
        return self.metadata.channels or 1

    @property
    def is_numeric(self) -> bool:
        return self.tensor.dtype.numpy.kind in "biuf"

    @property
    def long_axes(self) -> list[int]:
        """The lengths of its axes, apart from a batch axis and those of length 1."""
        return [size for axis, size in enumerate(self.shape) if size != 1 and (axis or size != -1)]

    @property
    def vector_length(self) -> int:
        """The length of its only long axis. It is 0 for any other shape."""
        sizes = self.long_axes or [1]
        return max(sizes[0], 0) if len(sizes) == 1 and self.shape and self.is_numeric else 0


def _fits(stated: int, size: int) -> bool:
    return stated in (size, -1)


@dataclass(frozen=True, slots=True)
class Ports:
    # Both are in the graph's order, which is the metadata's.
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    metadata: Metadata


def ports_of(model: TfliteModel, signature: Signature, metadata: Metadata) -> Ports:
    graph = model.graphs[signature.subgraph]
    structure = Structure(graph)
    order = {index: position for position, index in enumerate((*graph.inputs, *graph.outputs))}

    def port(name: str, index: int, **shown: Any) -> Port:
        return Port(name, graph.tensors[index], metadata.of(signature.subgraph, index), **shown)

    def given(name: str, index: int) -> Port:
        return port(name, index, table_rows=structure.table_rows(index), takes_features=structure.takes_features(index))

    def computed(name: str, index: int) -> Port:
        producer, slot = structure.source(index)
        mask = structure.probabilities(index)
        return port(
            name,
            index,
            producer=producer,
            slot=slot,
            is_probability=bool(mask.all()),
            probable=_by_position(mask),
            angular=_by_position(structure.angles(index)),
            ends_in_convolution=structure.ends_in_convolution(index),
            unflattened=structure.unflattened(index),
            grids=structure.grids(index),
        )

    inputs, outputs = (
        [make(name, index) for name, index in sorted(side.items(), key=lambda item: order.get(item[1], 0))]
        for make, side in ((given, signature.inputs), (computed, signature.outputs))
    )
    return Ports(inputs, outputs, metadata if signature.subgraph == 0 else Metadata())


def _by_position(mask: Array) -> Sequence[Array]:
    """For a mask of three axes, whether all its values are set at each position of each axis."""
    return [np.asarray(mask.all(others)) for others in ((1, 2), (0, 2), (0, 1))] if mask.ndim == 3 else ()


MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# For each value of an input that is made from a picture: its pixel, and the copies that scaling it takes.
_SCALING_BYTES = 16


class ImageLayout(NamedTuple):
    # -1 where the input takes any.
    height: int
    width: int
    channels: int
    channels_first: bool
    rank: int

    @property
    def fixed_size(self) -> Size | None:
        """The input's width and height, or None unless it has both."""
        return (self.width, self.height) if min(self.width, self.height) > 0 else None

    def size_for(self, picture: Size) -> Size:
        """The input's width and height for a picture of that size. Raises if there is no memory for such an input."""
        width = picture[0] if self.width == -1 else self.width
        height = picture[1] if self.height == -1 else self.height
        PROCESS_MEMORY.require(
            _SCALING_BYTES * width * height * self.channels, f"An input of {width} by {height} pixels"
        )
        return width, height

    def size_of(self, shape: Shape) -> Size:
        """The width and height of an array in this layout."""
        height, width = shape[-2:] if self.channels_first or self.rank == 2 else shape[-3:-1]
        return width, height

    def arranged(self, values: Array) -> Array:
        """The input, from values as height by width by channels."""
        values = values.transpose(2, 0, 1) if self.channels_first else values
        return np.ascontiguousarray(values[None] if self.rank == 4 else values[..., 0] if self.rank == 2 else values)


def image_layout(port: Port) -> ImageLayout:
    """How the input holds a picture. Raises `InputMismatch` if it cannot."""
    shape = port.shape
    has_batch = shape[:1] in ((1,), (-1,))
    if len(shape) == 2 and not has_batch:
        return ImageLayout(height=shape[0], width=shape[1], channels=1, channels_first=False, rank=2)
    if len(shape) == 3 or (len(shape) == 4 and has_batch):
        first, second, last = shape[-3:]
        if last in MODES:
            return ImageLayout(height=first, width=second, channels=last, channels_first=False, rank=len(shape))
        if first in MODES or (len(shape) == 3 and has_batch):
            return ImageLayout(height=second, width=last, channels=abs(first), channels_first=True, rank=len(shape))
    raise InputMismatch(
        f"Input {port.name!r} has the shape {list(shape)}, which is not that of one image with 1, 3 or 4 channels: "
        "send it as .npy."
    )


def waveform_frames(port: Port) -> int | None:
    """How many frames of sound the input holds, or None for any number. Raises `InputMismatch` if it holds none."""
    shape = port.shape
    dtype = port.tensor.dtype
    channels = port.channels
    without_batch = shape[1:] if len(shape) > 1 and shape[0] == -1 and max(map(abs, shape[1:])) > 1 else shape
    long_axes = [size for size in without_batch if size != 1]
    long_axes = long_axes[-1:] if set(long_axes) == {-1} else long_axes
    if not long_axes or long_axes[1:] not in ([], [channels]) or dtype.numpy.kind not in "if" or 0 in shape:
        raise InputMismatch(
            f"Input {port.name!r} is {dtype}{list(shape)}, which is no waveform: send its features as .npy."
        )
    if port.table_rows or (port.takes_features and not port.metadata.sample_rate):
        held = "the numbers of tokens" if port.table_rows else "features such as a spectrogram"
        raise InputMismatch(
            f"The model reads input {port.name!r} as {held}, and not as a waveform: send those as .npy."
        )
    return None if long_axes[0] == -1 else max(prod(map(abs, shape)) // channels, 1)


class PixelMap(NamedTuple):
    port: Port
    channels: int
    channels_first: bool
    # Its width over the input's, or 1 where either is dynamic.
    magnification: float
    # The map's shape, where the output is flat or has no batch axis.
    shape: Shape = ()
    # False where only its size suggests that the output is a map.
    is_shown: bool = True

    def values(self, output: Array) -> Array:
        """As height by width by channels."""
        output = output.reshape(self.shape or output.shape)
        if output.ndim == 3:
            return output[0, ..., None]
        return np.asarray(np.moveaxis(output[0], 0 if self.channels_first else -1, -1))


def pixel_map(port: Port, picture: Port) -> PixelMap | None:
    """The output as a map of the picture, or None unless it has the input's proportions, or had before it was flat."""
    layout = image_layout(picture)
    if not port.is_numeric:
        return None
    if found := _map_of(port, port.shape, layout):
        return found
    if len(port.shape) not in (1, 2, 3):
        return None
    for shape in port.unflattened, (1, *port.shape) if len(port.shape) == 2 and -1 not in port.shape else ():
        if found := _map_of(port, shape, layout):
            return found._replace(shape=shape)
    # A value for each pixel, or a row of them.
    sizes = port.long_axes
    if not layout.fixed_size or sizes[:1] != [layout.height * layout.width] or -1 in sizes:
        return None
    shape = 1, layout.height, layout.width, prod(sizes[1:])
    return PixelMap(port=port, channels=shape[3], channels_first=False, magnification=1, shape=shape, is_shown=False)


def _map_of(port: Port, shape: Shape, layout: ImageLayout) -> PixelMap | None:
    if len(shape) not in (3, 4) or shape[0] not in (1, -1):
        return None
    readings = [(*shape[1:], 1, False)] if len(shape) == 3 else [(*shape[1:], False), (*shape[2:], shape[1], True)]
    for height, width, channels, channels_first in readings[:: -1 if layout.channels_first else 1]:
        if channels < 1 or 1 in (height, width) or 0 in (height, width):
            continue
        is_dynamic = -1 in (height, width, layout.height, layout.width)
        if is_dynamic or abs(height - width * layout.height / layout.width) <= 1:
            magnification = 1 if is_dynamic else width / layout.width
            return PixelMap(
                port=port,
                channels=channels,
                channels_first=bool(channels_first),
                magnification=magnification,
                # One open side of a fixed input's output is more likely time.
                is_shown=(height == -1) == (width == -1) or -1 in (layout.height, layout.width),
            )
    return None
