"""Zip files: MediaPipe's bundles, and the labels that follow a model. A member's name is never used as a path."""

import io
import logging
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath

from litesplit.config import Limits
from litesplit.engine.tflite.schema import FILE_IDENTIFIER
from litesplit.errors import InvalidModel, TooLarge

log = logging.getLogger(__name__)

ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    OverflowError,
)


def is_model(start: bytes) -> bool:
    return start[4:8] == FILE_IDENTIFIER


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """The member's bytes, up to the size that it declares.

    Only stored and deflated members are read, because `zipfile` cannot bound what other methods unpack.
    """
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{member.filename[:80]!r} is neither stored nor deflated")
    with archive.open(member) as file:
        return file.read(member.file_size)


def bundled_models(content: bytes, limits: Limits) -> dict[str, bytes]:
    """Each model in a bundle, by its path through any nested bundles. Empty if the content is a model or not a zip."""
    files = size = 0

    def walk(packed: bytes, prefix: str) -> Iterator[tuple[str, bytes]]:
        nonlocal files, size
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith("/")]
            files, size = files + len(members), size + sum(member.file_size for member in members)
            for limit, amount, unit in ("max_bundle_files", files, "files"), ("max_bundle_bytes", size, "bytes"):
                if amount > getattr(limits, limit):
                    raise TooLarge(f"The bundle expands to more {unit} than {limits.named(limit)}: send its models.")
            for member in members:
                inner = read_member(archive, member)
                if is_model(inner):
                    yield prefix + member.filename, inner
                elif PurePosixPath(member.filename).suffix.lower() in (".task", ".zip") and is_zip(inner):
                    yield from walk(inner, f"{prefix}{member.filename}/")

    if is_model(content) or not is_zip(content):
        return {}
    try:
        models = dict(walk(content, ""))
    except ZIP_ERRORS as error:
        raise InvalidModel(f"The file is a zip that cannot be read ({str(error)[:200]}): download it again.") from error
    if not models:
        raise InvalidModel("The file is a zip that holds no TFLite model: send a .tflite, or a MediaPipe .task.")
    return models


def append_zip(content: bytes, zipped: bytes) -> bytes:
    """`content` followed by the zip that `zipped` ends in, with offsets that count from the start of `content`.

    The members are copied as they are stored, and never unpacked. A zip whose directory is damaged is left out with a
    warning, since the model runs without it.
    """
    file = io.BytesIO()
    try:
        with zipfile.ZipFile(io.BytesIO(zipped)) as old:
            start = min((member.header_offset for member in old.infolist()), default=old.start_dir)
            if not 0 <= start <= old.start_dir:
                raise zipfile.BadZipFile("a member lies outside the file")
            file.writelines((content, memoryview(zipped)[start : old.start_dir]))
            with zipfile.ZipFile(file, "w") as new:
                new.comment = old.comment
                for member in old.infolist():
                    member.header_offset += len(content) - start
                    new.filelist.append(member)
    except (*ZIP_ERRORS, struct.error) as error:
        log.warning("The model is written without its appended zip, which cannot be read: %.200s", error)
        return content
    return file.getvalue()


def is_zip(content: bytes) -> bool:
    """Whether the bytes end in a zip, sound or damaged. Only the zip's end record is read."""
    try:
        return zipfile.is_zipfile(io.BytesIO(content))
    except ZIP_ERRORS:
        return True
