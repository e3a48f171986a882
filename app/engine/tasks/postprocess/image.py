"""Image to image, such as style transfer and super-resolution."""

import numpy as np

from litesplit.engine.media.image import encode_png
from litesplit.engine.tasks.ports import Port, Ports, pixel_map
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, numbers
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, Task
from litesplit.engine.tensors.quantization import dequantized, is_quantized
from litesplit.engine.tflite.dtypes import Array, DType

_RANGES = {"LOGISTIC": (0, 1), "TANH": (-1, 1)}


def match(ports: Ports, picture: Port | None) -> Postprocessor | None:
    maps = [found for port in ports.outputs if picture and (found := pixel_map(port, picture))]
    if len(maps) != 1 or maps[0].channels not in (1, 3, 4):
        return None
    found, port = maps[0], maps[0].port

    def read(outputs: Outputs, placement: Placement, settings: Settings) -> Fields:
        values = numbers(found.values(outputs[port.name]), "pixels")
        stated = _stated_range(port, found.channels)
        black, white = _range_of_input(port, found.channels, settings) if stated is None else stated
        levels = (values - black) / (white - black) * 255
        if stated is None and not _may_be_pixels(levels):
            raise ValueError(f"its values run from {values.min():.3g} to {values.max():.3g}, unlike the input's pixels")
        pixels = levels.round().clip(0, 255).astype(np.uint8)
        return {"image": encode_png(pixels[..., 0] if found.channels == 1 else pixels), "extent": placement.extent}

    # A bare convolution with three channels may as well give the logits of three classes.
    has_colours = found.channels == 3 and found.magnification == 1 and not port.ends_in_convolution
    is_picture = (found.magnification > 1 or has_colours) and found.is_shown and len(ports.outputs) == 1
    return Postprocessor(Task.IMAGE, read, is_sure=port.metadata.is_rgb or is_picture)


def _stated_range(port: Port, channels: int) -> Array | None:
    """The output's values for black and white, where its metadata, its last operator or its type tells them."""
    described = port.metadata
    if (scaled := _scaled_range(described.mean, described.std, channels)) is not None:
        return scaled
    if stated := described.value_range or _RANGES.get(port.op):
        return np.array(stated, float)
    return np.array([0.0, 255]) if port.tensor.dtype is DType.UINT8 and not is_quantized(port.tensor) else None


def _range_of_input(port: Port, channels: int, settings: Settings) -> Array:
    """Black and white in an output that holds pixels as the input does: scaled, or in all of its codes."""
    if (scaled := _scaled_range(settings.mean, settings.std, channels)) is not None:
        return scaled
    codes = np.array([-128.0, 127] if port.tensor.dtype is DType.INT8 else [0.0, 255])
    return dequantized(codes, port.tensor)


def _scaled_range(mean: object, std: object, channels: int) -> Array | None:
    means, stds = np.array(mean or (), float), np.array(std or (), float)
    if not {len(means), len(stds)} <= {1, channels} or not stds.all():
        return None
    levels = np.array([[0], [255]])
    # Some files describe the step from the output to a pixel, and not the reverse, with a std such as 1/255.
    return np.asarray(levels * stds + means if (abs(stds) < 1).all() else (levels - means) / stds)


def _may_be_pixels(levels: Array) -> bool:
    """False for values from 0 to 255 that were taken for ones from 0 to 1."""
    return bool(np.median(np.abs(levels[::4, ::4])) <= 4 * 255)
