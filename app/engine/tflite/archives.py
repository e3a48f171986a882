"""What a file is: a model, a bundle, or another format sent in their place. Also the zip of labels after a model.

A zip member's name is never used as a path.
"""

import io
import logging
import lzma
import posixpath
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from litesplit.config import Limits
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

_FROM_TENSORFLOW = "convert it with tf.lite.TFLiteConverter"
_FROM_TORCH = "convert the PyTorch model with litert-torch"
_FROM_SOURCE = "convert the model that it was made from to .tflite"
_UNPACK = "unpack it, and use the .tflite inside"
_KERAS = f"a Keras model: load it, and {_FROM_TENSORFLOW}"
_CHECKPOINT = f"a PyTorch checkpoint or another pickle: {_FROM_TORCH}"
_HEAD_BYTES = 4096

_BY_START = {
    rb"LITERTLM": (
        "a LiteRT-LM bundle (.litertlm), which packs a language model's parts with its tokenizer: run it with "
        "LiteRT-LM, or extract the .tflite models in it with that project's tools"
    ),
    rb"version https://git-lfs": "a Git LFS pointer, which stands in for the real file: fetch that with `git lfs pull`",
    rb"GGUF": f"a GGUF model, for llama.cpp: {_FROM_SOURCE}",
    rb"....ET\d\d": f"an ExecuTorch program (.pte): {_FROM_TORCH}",
    rb"....ORTM": f"an ONNX Runtime model (.ort): {_FROM_SOURCE}",
    rb"....CIR0": f"a Circle model, for Samsung's ONE: {_FROM_SOURCE}",
    rb'....\0\0\0\0\{\s*"': f"a safetensors file, which holds only weights: {_FROM_TORCH}",
    rb"\x89HDF\r\n": _KERAS,
    rb"\x80[\x02-\x05]": _CHECKPOINT,
    # Protocol buffers have no signature. Both of these start with a version, which is 1 only in a SavedModel.
    rb"\x08\x01\x12": f"probably a TensorFlow saved_model.pb: take its folder, and {_FROM_TENSORFLOW}",
    rb"\x08[\x03-\x14][\x12\x1a\x22\x28\x32\x3a]": "probably an ONNX model: convert it to .tflite, as onnx2tf does",
    rb"\x1f\x8b\x08": f"compressed with gzip: {_UNPACK}",
    rb"\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": f"a compressed archive: {_UNPACK}",
    rb".{257}ustar": f"a tar archive: {_UNPACK}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "a web page: download the raw file that the page shows",
    rb"(?i).*0x54,\s*0x46,\s*0x4c,\s*0x33": "C source that holds a model as an array: use the .tflite behind it",
}
_BY_MEMBER = {
    "data.pkl": _CHECKPOINT,
    "model.weights.h5": _KERAS,
    "saved_model.pb": f"a TensorFlow SavedModel: unpack it, and {_FROM_TENSORFLOW}",
}


def is_model(start: bytes) -> bool:
    return start[4:8] == FILE_IDENTIFIER


def is_bundle(content: bytes) -> bool:
    # Another kind of container seems to be a zip if its last model has labels appended.
    return not is_model(content) and is_zip(content) and (content.startswith(b"PK") or not _other_format(content))


def not_a_model(content: bytes) -> InvalidModel:
    """The error for a file that is no TFLite model, which says what it is where that can be told."""
    members = _member_names(content)
    kind = _other_format(content) or _other_zip_format(members)
    if not kind and any(name.lower().endswith((".tflite", ".task")) or "TF_LITE" in name for name in members):
        kind = (
            "a bundle, such as a MediaPipe .task: predict with it, or name one of its models as FILE.task/MODEL.tflite"
        )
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


def bundled_files(
    content: bytes, limits: Limits, complete: Callable[[bytes, FileSource], bytes] = lambda model, _: model
) -> dict[str, bytes]:
    """A bundle's models and protocol buffers, by their paths through nested ones. Empty for a model or no zip.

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
                elif member.filename.endswith(".binarypb"):
                    yield prefix + member.filename, inner

    if not is_bundle(content):
        return {}
    found: dict[str, bytes] = {}
    try:
        for path, inner in walk(content, ""):
            if found.setdefault(path, inner) != inner:
                raise InvalidModel(f"The zip holds two different models as {path[-120:]!r}: zip it anew with one.")
    except ZIP_ERRORS as error:
        raise InvalidModel(f"The file is a zip that cannot be read ({str(error)[:200]}): download it again.") from error
    if any(map(is_model, found.values())):
        return found
    if _other_zip_format(_member_names(content)):
        raise not_a_model(content)
    raise InvalidModel("The file is a zip that holds no TFLite model: send a .tflite, or a MediaPipe .task.")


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


def _other_format(content: bytes) -> str | None:
    """What the file is and what to do with it, to follow "The file is". None if its first bytes do not tell."""
    head = bytes(content[:_HEAD_BYTES])
    return next((text for start, text in _BY_START.items() if re.match(start, head, re.DOTALL)), None)


def _other_zip_format(members: Iterable[str]) -> str | None:
    """What a zip is and what to do with it, or None if the paths of its members do not tell."""
    names = {member.rpartition("/")[2] for member in members}
    return next((text for name, text in _BY_MEMBER.items() if name in names), None)
