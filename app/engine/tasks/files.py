"""Decoding files into inputs. A file's format is detected from its bytes, never from its name."""

import io
import struct
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy
from PIL import UnidentifiedImageError

from litesplit.config import Limits
from litesplit.engine.dtypes import Array
from litesplit.engine.graph import Signature, Tensor
from litesplit.engine.requests import File, Files
from litesplit.engine.samples import converted
from litesplit.engine.tasks.audio import audio_samples, is_audio
from litesplit.engine.tasks.images import FORMATS, image_sample, open_image
from litesplit.engine.tflite.archives import ZIP_ERRORS, read_member
from litesplit.engine.tflite.metadata import TensorMetadata
from litesplit.errors import InputMismatch, TooLarge, UnreadableFile

if TYPE_CHECKING:
    from litesplit.engine.runner import ModelRunner

# Pillow's plugins and NumPy's header parser raise any of these for a damaged file.
_DECODE_ERRORS = (*ZIP_ERRORS, SyntaxError, TypeError, LookupError, struct.error, TokenError)


def decode_inputs(runner: "ModelRunner", signature: Signature, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, with each that is files decoded to an array."""

    def decoded(name: str, files: Files) -> Array:
        metadata = runner.metadata.of(signature.subgraph, signature.inputs[name])
        return decode_files(name, files, runner.inputs[signature.key][name], metadata, runner.limits)

    return {name: decoded(name, given) if isinstance(given, Files) else given for name, given in inputs.items()}


def decode_files(name: str, given: Files, tensor: Tensor, metadata: TensorMetadata, limits: Limits) -> Array:
    """Decode the files into one array. Several samples are stacked along a leading axis."""
    decoded, size = [], 0
    for file in given.files:
        with readable(file.name):
            decoded.append(_decode(name, file, given, tensor, metadata, limits))
        if (size := size + decoded[-1].nbytes) > 4 * limits.max_request_bytes:
            raise TooLarge(f"The files unfold past four times {limits.named('max_request_bytes')}: send fewer.")
    if len(decoded) == 1:
        return decoded[0]
    rank = len(tensor.shape)
    samples = [array.reshape((1,) * (rank + 1 - array.ndim) + array.shape) for array in decoded]
    if len(shapes := sorted({array.shape[1:] for array in samples})) > 1:
        raise InputMismatch(
            f"The files for input {name!r} have the shapes {list(shapes[0])} and {list(shapes[1])}, which make no "
            "batch: send them in separate requests."
        )
    return np.concatenate(samples)


def files_by_input(file: File, inputs: Collection[str], limits: Limits) -> dict[str, File]:
    """An .npz has an array for each input, by name. Any other file is the model's only input."""
    members = {"": file}
    if file.content.startswith(b"PK"):
        with readable(file.name), zipfile.ZipFile(io.BytesIO(file.content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.max_bundle_bytes:
                raise TooLarge(f"The file expands to more bytes than {limits.named('max_bundle_bytes')}: split it.")
            members = {
                member.filename.removesuffix(".npy"): File(file.name, read_member(archive, member))
                for member in archive.infolist()
            }
    if len(inputs) == len(members) == 1:
        return dict(zip(inputs, members.values(), strict=True))
    if not members.keys() >= set(inputs):
        raise InputMismatch(
            f"The model takes the inputs {list(inputs)}, but the file holds {[*filter(None, members)] or 'just one'}: "
            "use an .npz with an array for each, by name."
        )
    return {name: members[name] for name in inputs}


@contextmanager
def readable(file_name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise UnreadableFile(
            f"The file {file_name[-120:]!r} is none of .npy, WAV, {', '.join(FORMATS)}: convert it."
        ) from error
    except _DECODE_ERRORS as error:
        raise UnreadableFile(
            f"The file {file_name[-120:]!r} cannot be read: {str(error)[:200].rstrip('.')}."
        ) from error


def _decode(name: str, file: File, given: Files, tensor: Tensor, metadata: TensorMetadata, limits: Limits) -> Array:
    if file.content.startswith(npy.MAGIC_PREFIX):
        return converted(name, read_npy(file.content), tensor)
    if is_audio(file.content):
        rate = given.sample_rate or metadata.sample_rate
        windows = audio_samples(name, file.content, tensor, rate, metadata.channels, limits)
        return windows[0] if len(windows) == 1 else windows
    if any(0 < abs(value) < 1 for value in given.std):
        raise InputMismatch(
            f"std is {list(given.std[:8])}, but pixels run from 0 to 255: multiply mean and std by 255."
        )
    image = open_image(file.content, limits)
    return image_sample(name, image, tensor, given.mean or metadata.mean, given.std or metadata.std)


def read_npy(content: bytes) -> Array:
    """The array, as a view of the bytes. NumPy's own reader would first allocate whatever the header claims."""
    stream = io.BytesIO(content)
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded, so save an array of numbers or strings")
    values = np.frombuffer(content, dtype, prod(shape), stream.tell()).reshape(shape, order="F" if is_fortran else "C")
    return np.asarray(values, order="C")
