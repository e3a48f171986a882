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
from litesplit.errors import OutOfMemory, UnreadableFile

# How many of a file's first bytes tell its format.
START_BYTES = 512
# Pillow's plugins and NumPy's header parser raise any of these for a damaged file.
DECODE_ERRORS = (*ZIP_ERRORS, SyntaxError, TypeError, LookupError, ArithmeticError, struct.error, TokenError)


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
    # FFmpeg's name for the reader of a recording or a video.
    demuxer: str = ""
    # Its first bytes do not tell a recording from a video.
    may_be_video: bool = False


def _recording(name: str, demuxer: str, magic: bytes, suffixes: str = "", may_be_video: bool = False) -> Format:
    return Format(name, Kind.RECORDING, magic, suffixes=suffixes, demuxer=demuxer, may_be_video=may_be_video)


VIDEO_SUFFIXES = ".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"
RAW_PHOTO = "a camera's raw format"
_TO_IMAGE = "convert it to JPEG or PNG"
# A picture's format has the name that Pillow gives it, in any case.
FORMATS = (
    Format(RAW_PHOTO, Kind.IMAGE, rb"....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|IIU\0|II\*\0....CR\x02", remedy=_TO_IMAGE),
    Format("JPEG", Kind.IMAGE, rb"\xff\xd8\xff", suffixes=".jpg .jpeg .jfif"),
    Format("PNG", Kind.IMAGE, rb"\x89PNG", suffixes=".png"),
    Format("BMP", Kind.IMAGE, rb"BM.{13}\0\0\0", suffixes=".bmp"),
    Format("GIF", Kind.IMAGE, rb"GIF8[79]a", suffixes=".gif", demuxer="gif"),
    Format("WebP", Kind.IMAGE, rb"RIFF....WEBP", suffixes=".webp"),
    Format("TIFF", Kind.IMAGE, rb"II[*+]\0|MM\0[*+]", suffixes=".tif .tiff"),
    Format("PPM", Kind.IMAGE, rb"P[1-6f]\s+(#|\d+\s+\d)", suffixes=".ppm .pgm"),
    Format("AVIF", Kind.IMAGE, rb"....ftyp(....){0,8}avi[fs]", suffixes=".avif"),
    Format("HEIC", Kind.IMAGE, rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", suffixes=".heic .heif"),
    _recording("WAV", "wav", rb"(RIFF|RIFX|RF64)....WAVE", ".wav"),
    _recording("Wave64", "w64", rb"riff\.\x91\xcf\x11"),
    _recording("FLAC", "flac", rb"fLaC", ".flac"),
    # A tag, which may also come before AAC, FLAC or WAV, or a frame of layer II or III. Layer I starts like UTF-16.
    _recording("MP3", "mp3,aac,flac,wav", rb"ID3[\2-\4]|\0*\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]", ".mp3"),
    _recording("M4A", "mov", rb"....ftypM4[AB] ", ".m4a"),
    _recording("AAC", "aac", rb"\xff[\xf0\xf1\xf8\xf9]", ".aac"),
    _recording("Ogg", "ogg", rb"OggS", ".ogg .opus"),
    _recording("AIFF", "aiff", rb"FORM....AIF[FC]", ".aif .aiff"),
    _recording("CAF", "caf", rb"caff\0"),
    _recording("AU", "au", rb"\.snd\0"),
    _recording("AMR", "amr", rb"#!AMR", ".amr"),
    _recording("MP4", "mov", rb"....(ftyp|moov|mdat|wide\0)", may_be_video=True),
    _recording("WebM", "matroska", rb"\x1a\x45\xdf\xa3", may_be_video=True),
    _recording("AVI", "avi", rb"RIFF....AVI ", may_be_video=True),
    _recording("WMA", "asf", rb"\x30\x26\xb2\x75\x8e\x66", ".wma", may_be_video=True),
    Format(".npy", Kind.ARRAY, rb"\x93NUMPY", suffixes=".npy"),
    Format(".npz", Kind.ARRAY, rb"PK\x03\x04.{26}[^\0]*\.npy", suffixes=".npz"),
    Format("JPEG XL", Kind.IMAGE, rb"\xff\x0a|\0\0\0\x0cJXL ", remedy=_TO_IMAGE),
    Format("JPEG 2000", Kind.IMAGE, rb"\0\0\0\x0cjP  ", remedy=_TO_IMAGE),
    Format("PDF", Kind.IMAGE, rb"%PDF-", remedy=_TO_IMAGE),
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
    elif found and found.may_be_video:
        problem = "is a video or a recording, not an image: give it to predict, or save its frames as JPEG"
    elif found:
        problem = f"is {found.kind}, not an image: send one"
    else:
        names = ", ".join(each.name for each in FORMATS if not each.remedy)
        problem = f"is {'' if start else 'empty, and so '}none of {names}: send one of those"
    return UnreadableFile(f"The file {file_name[-120:]!r} {problem}.")


@contextmanager
def readable(file_name: str, *further: type[Exception]) -> Iterator[None]:
    """Turn what a decoder raises for a damaged file, the `further` errors too, into one of ours that names it."""
    damaged: tuple[type[Exception], ...] = (*DECODE_ERRORS, *further)
    try:
        yield
    except MemoryError as error:
        raise OutOfMemory(
            f"Memory ran out while {file_name[-120:]!r} was decoded: send a smaller file, or provide more memory."
        ) from error
    except damaged as error:
        # FFmpeg's and the system's full messages quote Python objects and whole paths.
        cause = getattr(error, "strerror", None) or str(error)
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
