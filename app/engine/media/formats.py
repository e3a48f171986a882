"""Input files and their formats. What a file holds is told from its first bytes, never from its name."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

from litesplit.engine.tflite.archives import ZIP_ERRORS
from litesplit.errors import UnreadableFile

# How many of a file's first bytes tell its format.
START_BYTES = 512
# Pillow's plugins and NumPy's header parser raise any of these for a damaged file.
_DECODE_ERRORS = (*ZIP_ERRORS, SyntaxError, TypeError, LookupError, ArithmeticError, struct.error, TokenError)


class Kind(StrEnum):
    ARRAY = "an array"
    RECORDING = "a recording"
    IMAGE = "an image"


class Format(NamedTuple):
    name: str
    kind: Kind
    # A regular expression for the start of the file.
    magic: bytes
    # In a folder, a file with such a name is an input whatever it holds, so that a damaged one fails.
    suffixes: str = ""
    # What to do with a file of a format that has no decoder here.
    remedy: str = ""


_TO_IMAGE, _TO_RECORDING = "convert it to JPEG or PNG", "convert it to WAV or FLAC"
# A picture's format has the name that Pillow gives it, in any case.
FORMATS = (
    Format("JPEG", Kind.IMAGE, rb"\xff\xd8\xff", suffixes=".jpg .jpeg .jfif"),
    Format("PNG", Kind.IMAGE, rb"\x89PNG", suffixes=".png"),
    Format("BMP", Kind.IMAGE, rb"BM.{13}\0\0\0", suffixes=".bmp"),
    Format("GIF", Kind.IMAGE, rb"GIF8[79]a", suffixes=".gif"),
    Format("WebP", Kind.IMAGE, rb"RIFF....WEBP", suffixes=".webp"),
    Format("TIFF", Kind.IMAGE, rb"II[*+]\0|MM\0[*+]", suffixes=".tif .tiff"),
    Format("PPM", Kind.IMAGE, rb"P[1-6f]\s+(#|\d+\s+\d)", suffixes=".ppm .pgm"),
    Format("AVIF", Kind.IMAGE, rb"....ftyp(....){0,8}avi[fs]", suffixes=".avif"),
    Format("HEIC", Kind.IMAGE, rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", suffixes=".heic .heif"),
    Format("WAV", Kind.RECORDING, rb"(RIFF|RIFX|RF64)....WAVE|riff\.\x91\xcf\x11", suffixes=".wav"),
    Format("FLAC", Kind.RECORDING, rb"fLaC", suffixes=".flac"),
    # A frame of layer II or III. One of layer I starts like text in UTF-16.
    Format("MP3", Kind.RECORDING, rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]", suffixes=".mp3"),
    Format("Ogg", Kind.RECORDING, rb"OggS", suffixes=".ogg .opus"),
    Format("AIFF", Kind.RECORDING, rb"FORM....AIF[FC]", suffixes=".aif .aiff"),
    Format("CAF", Kind.RECORDING, rb"caff\0"),
    Format("AU", Kind.RECORDING, rb"\.snd\0"),
    Format(".npy", Kind.ARRAY, rb"\x93NUMPY", suffixes=".npy"),
    Format(".npz", Kind.ARRAY, rb"PK\x03\x04.{26}[^\0]*\.npy", suffixes=".npz"),
    Format("JPEG XL", Kind.IMAGE, rb"\xff\x0a|\0\0\0\x0cJXL ", remedy=_TO_IMAGE),
    Format("JPEG 2000", Kind.IMAGE, rb"\0\0\0\x0cjP  ", remedy=_TO_IMAGE),
    Format("a camera's raw format", Kind.IMAGE, rb"....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|IIU\0", remedy=_TO_IMAGE),
    Format("PDF", Kind.IMAGE, rb"%PDF-", remedy=_TO_IMAGE),
    Format("AAC or M4A", Kind.RECORDING, rb"....ftypM4[ABP] |\xff[\xf1\xf9]", remedy=_TO_RECORDING),
    Format("AMR", Kind.RECORDING, rb"#!AMR", remedy=_TO_RECORDING),
    Format(
        "a video format",
        Kind.IMAGE,
        rb"....ftyp|RIFF....AVI |\x1a\x45\xdf\xa3",
        remedy="save its frames as JPEG or its sound as WAV",
    ),
)


def format_of(start: bytes) -> Format | None:
    start = start[:START_BYTES]
    return next((each for each in FORMATS if re.match(each.magic, start, re.DOTALL)), None)


def kind_of(start: bytes) -> Kind:
    """A file's kind. All that is not recognised is left to the image decoder."""
    if start.startswith(b"PK"):
        return Kind.ARRAY
    found = format_of(start)
    return found.kind if found and not found.remedy else Kind.IMAGE


def unknown_format(file_name: str, start: bytes) -> UnreadableFile:
    """The error for a file that no decoder takes, which says what it is where that can be told."""
    found = format_of(start)
    if found and found.remedy:
        problem = f"is in {found.name}, which has no decoder here: {found.remedy}"
    elif found and found.kind is Kind.IMAGE:
        problem = f"starts like {found.name}, but is damaged or of a rare sort: save it again"
    elif found:
        problem = f"is {found.kind}, not an image: send one"
    else:
        names = ", ".join(each.name for each in FORMATS if not each.remedy)
        problem = f"is {'' if start else 'empty, and so '}none of {names}: send one of those"
    return UnreadableFile(f"The file {file_name[-120:]!r} {problem}.")


@contextmanager
def readable(file_name: str) -> Iterator[None]:
    """Turn what a decoder raises for a damaged file into an `UnreadableFile` that names it."""
    try:
        yield
    except _DECODE_ERRORS as error:
        # libsndfile's and the system's full messages quote Python objects and whole paths.
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
        raise UnreadableFile(f"The file {file_name[-120:]!r} cannot be read: {cause[:200].rstrip('.')}.") from error


class File(NamedTuple):
    name: str
    # A path is read only as it is decoded, since a recording may be larger than memory.
    content: bytes | memoryview | Path

    def read(self, size: int | None = None) -> bytes:
        """The file's bytes, or its first `size`."""
        if not isinstance(self.content, Path):
            return bytes(self.content[:size])
        with readable(self.name), self.content.open("rb") as file:
            return file.read(size)

    @property
    def kind(self) -> Kind:
        return kind_of(self.read(START_BYTES))
