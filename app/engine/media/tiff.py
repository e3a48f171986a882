"""The TIFFs that Pillow gets wrong: those of more than 8 bits, and those whose first picture is a thumbnail."""

import io
from collections.abc import Callable
from itertools import islice
from math import prod

import numpy as np
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from litesplit.engine.media.deep_pictures import checked_white, full_scale, levels
from litesplit.engine.media.formats import RAW_PHOTO

_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_SENSOR_DATA = PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW
_MAX_PAGES, _MAX_SAMPLES = 64, 8


def read_tiff(content: bytes, white: float | None, admit: Callable[[tuple[int, int], int], None]) -> Image.Image | None:
    """The file's main picture in 8 bits, or None if Pillow reads it as it is.

    `admit` raises unless a picture of a size, with so many bytes for each pixel, may be decoded.
    """
    with TiffFile(io.BytesIO(content)) as file:
        first = file.pages.first
        page = _main_page(file)
        if page is first and np.max(page.bitspersample) <= 8 and not _is_of_bands(page):
            return None
        if not page.dtype or page.samplesperpixel > _MAX_SAMPLES or sorted(page.axes) not in ([*"XY"], [*"SXY"]):
            raise ValueError(f"it has the shape {list(page.shape)}, which is no picture, so save it as .npy")
        # tifffile would take what is missing for black.
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if len(page.dataoffsets) < prod(page.chunked) or max(ends) > len(content):
            raise ValueError("it lacks some of its pixels, so get it again")
        # A tile is decoded whole, however little of it lies on the picture.
        tiles = prod(page.chunks) // max(page.imagewidth * page.imagelength, 1)
        admit((page.imagewidth, page.imagelength), page.dtype.itemsize * (page.samplesperpixel + tiles))
        image = _decoded(page, white)
        image.info["icc_profile"] = page.iccprofile
        orientation = page.tags.valueof("Orientation") or first.tags.valueof("Orientation", 1)
        image.getexif()[ExifTags.Base.Orientation] = int(orientation)
        return image


def _main_page(file: TiffFile) -> TiffPage:
    """The first page or, if that is a preview of a larger one, that."""
    first = file.pages.first
    others = [*islice(first.pages or (), _MAX_PAGES), *islice(file.pages, _MAX_PAGES if first.is_reduced else 0)]
    pages = [first, *(page.aspage() for page in others)]
    if first.is_dng or any(page.photometric in _SENSOR_DATA for page in pages):
        raise ValueError(f"it is in {RAW_PHOTO}, of which only a preview is a picture, so export it as JPEG or TIFF")
    return max(pages, key=lambda page: page.imagewidth * page.imagelength)


def _is_of_bands(page: TiffPage) -> bool:
    """Whether it has several samples, which it calls neither colours nor alpha."""
    is_grey = _MODES.get(page.photometric) == "L"
    return is_grey and page.samplesperpixel > 1 + (_alpha(page) is not None)


def _alpha(page: TiffPage) -> int | None:
    """The kind of alpha in the sample after the colours, or None."""
    return next((kind for kind in page.extrasamples[:1] if kind != EXTRASAMPLE.UNSPECIFIED), None)


def _decoded(page: TiffPage, white: float | None) -> Image.Image:
    # The decoder of JPEG gives RGB.
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    mode = "RGB" if is_jpeg else _MODES.get(page.photometric)
    if not mode or _is_of_bands(page):
        raise ValueError(
            f"its {page.samplesperpixel} sample(s) for each pixel are not marked as grey, RGB or CMYK, so save it as "
            "one of those, or as .npy"
        )
    values = page.asarray(maxworkers=1)
    values = np.atleast_3d(np.moveaxis(values, 0, -1) if page.axes == "SYX" else values)
    colours = values[..., : len(mode)]
    stated = _stated_white(page, full_scale(values))
    is_deep = page.bitspersample > 8
    pixels = levels(colours, checked_white(colours, (is_deep and white) or stated, bool(page.iccprofile)))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = 255 - pixels
    if (alpha := _alpha(page)) is not None and mode != "CMYK":
        pixels = np.dstack([pixels, levels(values[..., len(mode)], full_scale(values))])
        # In Pillow's modes, a small letter marks alpha that the colours have been multiplied by.
        mode += "a" if alpha == EXTRASAMPLE.ASSOCALPHA else "A"
    image = Image.frombytes(mode, (page.imagewidth, page.imagelength), pixels.tobytes())
    return image.convert(mode.upper()) if mode.endswith("a") else image


def _stated_white(page: TiffPage, full: float) -> float | None:
    """The end of the range, where the tags give it."""
    for name in "MaxSampleValue", "SMaxSampleValue":
        stated = float(np.max(page.tags.valueof(name, 0)))
        # Some programs put the picture's own greatest value here. A range ends one below a power of two.
        if stated >= 1 and np.log2(stated + 1).is_integer() and (stated >= 255 or full == 1):
            return stated
    is_unsigned = page.dtype is not None and page.dtype.kind in "ub"
    is_ink = page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED)
    # Where 0 is white, low values are a bright picture, and no sign of fewer bits.
    return 2.0**page.bitspersample - 1 if is_unsigned and (is_ink or page.bitspersample not in (16, 32, 64)) else None
