"""Zip files: MediaPipe's bundles, and the labels that follow a model. A member's name is never used as a path."""

import io
import logging
import lzma
import posixpath
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from litesplit.config import Limits
from litesplit.engine.tflite.other_formats import other_format, other_zip_format
from litesplit.engine.tflite.schema import FILE_IDENTIFIER
from litesplit.errors import InvalidModel, TooLarge

log = logging.getLogger(__name__)

# Gives the bytes of the file that has this name, or None if there is none.
FileSource = Callable[[str], bytes | None]
# MediaPipe's own bundles have a few zeros before the first member, which align it.
_ZIP_START = re.compile(rb"\0{0,16}PK\x03\x04")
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


def not_a_model(content: bytes) -> InvalidModel:
    """The error for a file that is no TFLite model, which says what it is where that can be told."""
    members = _member_names(content)
    kind = other_format(content) or other_zip_format(members)
    if not kind and any(name.lower().endswith((".tflite", ".task")) or "TF_LITE" in name for name in members):
        kind = "a zip of models, such as a MediaPipe .task: unzip it and use one of them, or upload it to a server"
    if not kind and not members and _ZIP_START.match(content):
        kind = "a zip, such as a MediaPipe .task, that is cut short or damaged: download it again"
    if kind:
        return InvalidModel(f"The file is not a TFLite model. It is {kind}.")
    found = f"it starts with {content[:8]!r}" if content else "it is empty"
    return InvalidModel(f"The file is not a TFLite model, which has 'TFL3' at bytes 4 to 8: {found}.")


def _member_names(content: bytes) -> list[str]:
    """The paths in a zip, or none if the content is not a readable one."""
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(io.BytesIO(content)) as archive:
        return archive.namelist()
    return []


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """The member's bytes, up to the size that it declares.

    Only stored and deflated members are read, because `zipfile` cannot bound what other methods unpack.
    """
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{member.filename[:80]!r} is neither stored nor deflated")
    with archive.open(member) as file:
        return file.read(member.file_size)


def bundled_models(
    content: bytes, limits: Limits, complete: Callable[[bytes, FileSource], bytes] = lambda model, _: model
) -> dict[str, bytes]:
    """Each model in a bundle, by its path through any nested bundles. Empty if the content is a model or not a zip.

    `complete` gets each model and the files beside it, which may hold its weights.
    """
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
                    yield prefix + member.filename, complete(inner, partial(_beside, archive, member))
                elif PurePosixPath(member.filename).suffix.lower() in (".task", ".zip") and is_zip(inner):
                    yield from walk(inner, f"{prefix}{member.filename}/")

    # Another kind of container seems to be a zip if its last model has labels appended.
    if is_model(content) or not is_zip(content) or (not content.startswith(b"PK") and other_format(content)):
        return {}
    models: dict[str, bytes] = {}
    try:
        for path, model in walk(content, ""):
            if models.setdefault(path, model) != model:
                raise InvalidModel(f"The zip holds two different models as {path[-120:]!r}: zip it anew with one.")
    except ZIP_ERRORS as error:
        raise InvalidModel(f"The file is a zip that cannot be read ({str(error)[:200]}): download it again.") from error
    if not models and other_zip_format(_member_names(content)):
        raise not_a_model(content)
    if not models:
        raise InvalidModel("The file is a zip that holds no TFLite model: send a .tflite, or a MediaPipe .task.")
    return models


def _beside(archive: zipfile.ZipFile, model: zipfile.ZipInfo, name: str) -> bytes | None:
    """The member that a model names: at that path from the model, or else under that name in the model's folder."""
    folder = posixpath.dirname(model.filename)
    name = name.replace("\\", "/")
    paths = (posixpath.normpath(posixpath.join(folder, path)) for path in (name, posixpath.basename(name)))
    return next((read_member(archive, archive.getinfo(path)) for path in paths if path in archive.NameToInfo), None)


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
