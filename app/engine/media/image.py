"""Decoding an image file into an upright picture with 8 bits a channel, and encoding a result."""

import io
from importlib.util import find_spec
from math import prod

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from litesplit.config import Limits
from litesplit.engine.media.formats import FORMATS, File, Kind, format_of, readable, unknown_format
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import TooLarge, UnreadableFile
from litesplit.system.memory import PROCESS_MEMORY

# Some of Pillow's other formats start outside programs.
_PILLOW_FORMATS = [x.name.upper() for x in FORMATS if x.kind is Kind.IMAGE and not x.remedy and x.name != "HEIC"]
# A drawing whose mean grey is above this would vanish on white.
_NEARLY_WHITE = 235
# Cameras store 8, 10 or 12 bits in 16, and such a picture would be all but black on the full scale.
_WHITES = (255, 1023, 4095, 65535)
# The share of the range by which floats may pass black and white, as they do after filtering.
_OVERSHOOT = 0.25
# For each pixel: the picture, and copies that are turned and converted.
_DECODING_BYTES = 12


def read_picture(file: File, limits: Limits, keep_alpha: bool = False) -> Image.Image:
    """The file's first picture, as `plain_picture` gives it."""
    content = file.read()
    found = format_of(content)
    with readable(file.name):
        if found and found.name == "HEIC":
            return plain_picture(_read_heic(file.name, content, limits), keep_alpha)
        try:
            image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
        except Image.DecompressionBombError as error:
            raise TooLarge(f"The image is past PIL.Image.MAX_IMAGE_PIXELS: shrink it. {error}") from error
        except UnidentifiedImageError as error:
            if not found or found.name != "TIFF":
                raise unknown_format(file.name, content) from error
            return plain_picture(_read_deep_tiff(content, limits), keep_alpha)
        _check_size(*image.size, limits)
        is_deep_tiff = image.format == "TIFF" and image.getexif().get(ExifTags.Base.BitsPerSample) == (16, 16, 16)
        image.load()
        # Pillow keeps the upper 8 bits of 16-bit colour, which hold next to nothing of a 12-bit picture.
        is_lost = is_deep_tiff and np.asarray(image).max() <= _WHITES[-2] >> 8
        return plain_picture(_read_deep_tiff(content, limits) if is_lost else image, keep_alpha)


def plain_picture(image: Image.Image, keep_alpha: bool = False) -> Image.Image:
    """The image, turned as its EXIF says, in the mode RGB or L. With `keep_alpha`, a transparent one is RGBA."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        return image.convert("RGBA") if keep_alpha else _flattened(image.convert("RGBA"))
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _check_size(width: int, height: int, limits: Limits) -> None:
    if width * height > limits.max_image_pixels:
        raise TooLarge(f"The image has {width} by {height} pixels, past {limits.named('max_image_pixels')}: shrink it.")
    PROCESS_MEMORY.require(_DECODING_BYTES * width * height, f"Decoding an image of {width} by {height} pixels")


def _read_heic(file_name: str, content: bytes, limits: Limits) -> Image.Image:
    if not find_spec("pi_heif"):
        raise UnreadableFile(
            f"The file {file_name[-120:]!r} is in HEIC, which needs an extra: pip install 'litesplit[heic]', or "
            "convert it to JPEG."
        )
    import pi_heif

    file = pi_heif.open_heif(io.BytesIO(content))
    width, height = file.size
    _check_size(width, height, limits)
    image: Image.Image = file.to_pillow()
    return image


def _read_deep_tiff(content: bytes, limits: Limits) -> Image.Image:
    """A TIFF whose samples Pillow has no mode for, such as colour in floats."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        _check_size(page.imagewidth, page.imagelength, limits)
        if prod(page.shape) > 4 * page.imagewidth * page.imagelength or sorted(page.axes) not in ([*"XY"], [*"SXY"]):
            raise ValueError(f"it has the shape {list(page.shape)}, which is no picture, so save it as .npy")
        values = page.asarray(maxworkers=1)
        image = Image.fromarray(_eight_bits(np.moveaxis(values, 0, -1) if page.axes == "SYX" else values))
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return image


def _eight_bits(values: Array) -> Array:
    """The values from 0 to 255. No file states its white, so that is the least of the usual ones that holds them."""
    is_float = values.dtype.kind == "f"
    finite = values[np.isfinite(values)] if is_float else values
    low = float(finite.min(initial=0))
    high = float(finite.max(initial=0))
    slack = _OVERSHOOT * is_float
    white = next((each for each in ((1, *_WHITES) if is_float else _WHITES) if high <= each * (1 + slack)), None)
    if white is None or low < -slack * min(white, high):
        raise ValueError(
            f"its values run from {low:g} to {high:g}, which leaves black and white open, so scale them to 0 to 1, "
            "or save them as .npy"
        )
    if not is_float:
        return np.asarray(values >> (white.bit_length() - 8), np.uint8)
    return np.asarray((np.nan_to_num(values).clip(0, white) * np.float32(255 / white)).round(), np.uint8)


def _flattened(image: Image.Image) -> Image.Image:
    """The picture on white, as viewers show it, or on black if what is drawn is itself nearly white."""
    alpha = image.getchannel("A")
    is_white = bool(alpha.getbbox()) and ImageStat.Stat(image.convert("L"), alpha).mean[0] > _NEARLY_WHITE
    flat = Image.new("RGB", image.size, "black" if is_white else "white")
    flat.paste(image, mask=alpha)
    return flat


def encode_png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=3)
    return file.getvalue()
