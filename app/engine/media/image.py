"""Decoding an image file into an upright picture with 8 bits a channel, and encoding a result."""

import io
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from math import prod
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageFile, ImageStat, UnidentifiedImageError

from litesplit.config import Limits
from litesplit.engine.media.colour_profiles import ToSrgb, srgb_transform
from litesplit.engine.media.deep_pictures import eight_bits
from litesplit.engine.media.formats import FORMATS, START_BYTES, File, Kind, format_of, readable, unknown_format
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import TooLarge, UnreadableFile
from litesplit.system.memory import PROCESS_MEMORY

# Width and height.
Size = tuple[int, int]
# Some of Pillow's other formats start outside programs.
_PILLOW_FORMATS = [x.name.upper() for x in FORMATS if x.kind is Kind.IMAGE and not x.remedy and x.name != "HEIC"]
# A drawing whose mean grey is above this would vanish on white.
_NEARLY_WHITE = 235
# For each pixel: the picture, and copies that are turned and converted. A progressive JPEG also has its coefficients.
_DECODING_BYTES, _COEFFICIENT_BYTES = 12, 6
# A larger JPEG is decoded at a half, a quarter or an eighth of its sides, and any other by one thread at a time.
_LARGE_PIXELS = 25_000_000
_large_picture = threading.RLock()
_MAX_PROFILE_BYTES = 64 << 20
_END_OF_JPEG = b"\xff\xd9"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = 5, 6, 7, 8


class Picture(NamedTuple):
    """An upright picture in the mode L, RGB or RGBA."""

    image: Image.Image
    # As it was sent. A very large JPEG's image is smaller.
    size: Size
    # Where its colours are not yet sRGB. Converting takes longer than decoding, so it is left until after resizing.
    to_srgb: ToSrgb | None = None

    def opaque(self) -> "Picture":
        """The picture on white, as viewers show it, or on black if what is drawn is itself nearly white."""
        if self.image.mode != "RGBA":
            return self
        alpha = self.image.getchannel("A")
        is_white = bool(alpha.getbbox()) and ImageStat.Stat(self.image.convert("L"), alpha).mean[0] > _NEARLY_WHITE
        flat = Image.new("RGB", self.image.size, "black" if is_white else "white")
        flat.paste(self.image, mask=alpha)
        return self._replace(image=flat)

    def shown(self) -> Image.Image:
        """What a viewer shows, in the mode RGB."""
        image = self.opaque().image
        return self.to_srgb(image) if self.to_srgb else image.convert("RGB")


@contextmanager
def opened_picture(
    file: File, limits: Limits, white: float | None = None, least: Size | None = None
) -> Iterator[Picture]:
    """The file's first picture, whose memory is freed afterwards. With `least`, it may come reduced to that size."""
    with ExitStack() as stack:

        def admit(size: Size, needed: int) -> None:
            check_pixels(size, limits)
            # Threads that each found room at the same time would together have none.
            if needed > _DECODING_BYTES * _LARGE_PIXELS:
                stack.enter_context(_large_picture)
            PROCESS_MEMORY.require(needed, f"Decoding an image of {size[0]} by {size[1]} pixels")

        with readable(file.name):
            picture = _Decoder(file.name, admit, white=white, least=least).picture(file.read())
        stack.callback(picture.image.close)
        yield picture


def check_pixels(size: Size, limits: Limits) -> None:
    if size[0] * size[1] > limits.max_image_pixels:
        raise TooLarge(
            f"The image has {size[0]} by {size[1]} pixels, past {limits.named('max_image_pixels')}: shrink it."
        )


def as_picture(image: Image.Image, white: float | None = None, size: Size | None = None) -> Picture:
    """The image, turned as its EXIF says. `size` is that of the file, if the image was decoded smaller."""
    orientation = _orientation(image)
    profile = image.info.get("icc_profile")
    width, height = size or image.size
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(eight_bits(np.asarray(image), white, has_profile=bool(profile)))
    if image.has_transparency_data:
        mode = "LA" if image.mode in ("L", "LA") else "RGBA"
    else:
        mode = image.mode if image.mode in ("L", "CMYK") else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    to_srgb = srgb_transform(profile, mode) if profile else None
    if to_srgb and mode not in ("RGB", "RGBA"):
        image = to_srgb(image)
        to_srgb = None
    elif mode in ("LA", "CMYK"):
        image = image.convert("RGBA" if mode == "LA" else "RGB")
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    return Picture(image, (height, width) if orientation in _SIDEWAYS else (width, height), to_srgb)


def _orientation(image: Image.Image) -> int:
    # Viewers show a picture whose EXIF cannot be read as it is stored.
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


class _Decoder:
    def __init__(
        self, file_name: str, admit: Callable[[Size, int], None], *, white: float | None, least: Size | None
    ) -> None:
        """`admit` raises unless a picture of a size may be decoded, and take so many bytes."""
        self._name = file_name
        self._admit = admit
        self._white = white
        self._least = least

    def picture(self, content: bytes) -> Picture:
        found = format_of(content)
        if not found or found.remedy or found.kind is not Kind.IMAGE:
            raise unknown_format(self._name, content[:START_BYTES])
        if found.name == "JPEG":
            return self._jpeg(content)
        special = {"PNG": self._png, "TIFF": self._tiff, "HEIC": self._heic, "PPM": self._ppm}
        return as_picture(special.get(found.name, self._loaded)(content), self._white)

    def _opened(self, content: bytes) -> ImageFile.ImageFile:
        try:
            return Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
        except Image.DecompressionBombError as error:
            raise TooLarge(f"The image is past PIL.Image.MAX_IMAGE_PIXELS: shrink it. {error}") from error
        except UnidentifiedImageError as error:
            raise unknown_format(self._name, content) from error

    def _admit_whole(self, size: Size, deep_bytes: int = 0) -> None:
        """`deep_bytes` are those of a pixel as it is stored."""
        self._admit(size, size[0] * size[1] * (_DECODING_BYTES + 2 * deep_bytes))

    def _loaded(self, content: bytes) -> Image.Image:
        image = self._opened(content)
        self._admit_whole(image.size)
        image.load()
        return image

    def _jpeg(self, content: bytes) -> Picture:
        image, size = self._drafted_jpeg(content)
        try:
            image.load()
        except OSError:
            # libjpeg fills up whatever is missing before the end marker. If other bytes in that place change no pixel,
            # then only the marker was missing.
            image, other = (self._drafted_jpeg(content + end + _END_OF_JPEG)[0] for end in (b"", b"\x5a\xa7" * 512))
            if ImageChops.difference(image, other).getbbox():
                raise
        return as_picture(image, size=size)

    def _drafted_jpeg(self, content: bytes) -> tuple[Image.Image, Size]:
        """The image, still to be loaded, and its full size."""
        image = self._opened(content)
        width, height = size = image.size
        scale = 1
        # Either side may be turned into the other.
        most = min(min(size) // max(self._least), 8) if self._least else 1
        while width * height > _LARGE_PIXELS * scale**2 and 2 * scale <= most:
            scale *= 2
        if scale > 1:
            image.draft(None, (width // scale, height // scale))
        held = _COEFFICIENT_BYTES * width * height if image.info.get("progressive") else 0
        self._admit(size, _DECODING_BYTES * image.width * image.height + held)
        return image, size

    def _png(self, content: bytes) -> Image.Image:
        try:
            image = self._loaded(content)
        except ValueError as error:
            # Pillow's limit on compressed notes is the whole process's, and not ours to change.
            if "MAX_TEXT" not in str(error):
                raise
            content, profile = _without_notes(content)
            image = self._loaded(content)
            image.info["icc_profile"] = profile
        # Pillow keeps only the upper 8 bits of 16-bit colour.
        if content[24] != 16 or image.mode.startswith("I"):
            return image
        import imagecodecs

        self._admit_whole(image.size, deep_bytes=8)
        values = imagecodecs.png_decode(content)
        has_profile = bool(image.info.get("icc_profile"))
        deep = Image.fromarray(eight_bits(values, self._white, has_profile=has_profile))
        deep.info = {name: value for name, value in image.info.items() if name != "transparency"}
        return deep

    def _ppm(self, content: bytes) -> Image.Image:
        image = self._opened(content)
        start = image.tile[0].offset
        is_binary = content.startswith((b"P5", b"P6"))
        if not is_binary or (stated := int(content[:start].split()[-1])) <= 255:
            plain = self._loaded(content)
            # Pillow has scaled a deep one in plain text to 16 bits.
            return Image.fromarray(eight_bits(np.asarray(plain), 65535)) if plain.mode == "I" else plain
        self._admit_whole(image.size)
        shape = image.height, image.width, *[3] * (image.mode == "RGB")
        values = np.frombuffer(content, ">u2", prod(shape), start).reshape(shape)
        return Image.fromarray(eight_bits(values, self._white or stated))

    def _tiff(self, content: bytes) -> Image.Image:
        from litesplit.engine.media.tiff import read_tiff

        return read_tiff(content, self._white, self._admit_whole) or self._loaded(content)

    def _heic(self, content: bytes) -> Image.Image:
        if not find_spec("pi_heif"):
            raise UnreadableFile(
                f"The file {self._name[-120:]!r} is in HEIC, which needs an extra: pip install 'litesplit[heic]', or "
                "convert it to JPEG."
            )
        import pi_heif

        file = pi_heif.open_heif(io.BytesIO(content))
        self._admit_whole(file.size)
        image: Image.Image = file.to_pillow()
        return image


def _without_notes(png: bytes) -> tuple[bytes, bytes | None]:
    """The file less its texts and its colour profile, and that profile."""
    kept = [png[:8]]
    profile = None
    position = 8
    while position + 8 <= len(png):
        size, name = struct.unpack_from(">I4s", png, position)
        chunk = png[position : (position := position + size + 12)]
        if name == b"iCCP" and not profile:
            profile = zlib.decompressobj().decompress(chunk[chunk.index(b"\0", 8) + 2 :], _MAX_PROFILE_BYTES)
        elif name not in (b"iCCP", b"zTXt", b"iTXt", b"tEXt"):
            kept.append(chunk)
    return b"".join(kept), profile


def encode_png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=3)
    return file.getvalue()
