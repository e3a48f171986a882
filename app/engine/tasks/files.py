"""Decoding files into inputs. A file's format is detected from its bytes, never from its name."""

import io
import zipfile
from collections.abc import Collection, Generator, Iterator, Mapping
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from litesplit.config import Limits
from litesplit.engine.media.audio import Span
from litesplit.engine.media.formats import Kind, kind_of, readable
from litesplit.engine.media.image import plain_picture, read_picture
from litesplit.engine.options import File, FileOnDisk, Files, Resize
from litesplit.engine.pausing import run_to_end
from litesplit.engine.tasks.audio import audio_samples
from litesplit.engine.tasks.pixels import image_layout, image_sample
from litesplit.engine.tensors.samples import converted
from litesplit.engine.tflite.archives import read_member
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature, Tensor
from litesplit.engine.tflite.metadata import TensorMetadata
from litesplit.errors import InputMismatch, TooLarge

if TYPE_CHECKING:
    from litesplit.engine.runtime.runner import ModelRunner

# Why a setting has no effect on other files than those of its kind, and what to do.
IGNORED_BECAUSE = {
    Kind.IMAGE: "resize, antialias, mean and std apply only to images: leave them out, and scale an array beforehand",
    Kind.RECORDING: "sample_rate and hop apply only to recordings: leave them out, and resample an array beforehand",
}


def kinds_with_settings(given: Files) -> list[Kind]:
    """The kinds of file that the given settings are for."""
    for_images = given.mean or given.resize != Resize.STRETCH or not given.antialias
    settings = {Kind.IMAGE: for_images, Kind.RECORDING: given.sample_rate or given.hop}
    return [kind for kind, value in settings.items() if value]


def check_settings_apply(inputs: Collection[Files]) -> None:
    """Refuse a setting that applies to none of the inputs, or to only some files of one."""
    for kind in dict.fromkeys(kind for given in inputs for kind in kinds_with_settings(given)):
        taking = [given for given in inputs if any(kind_of(file.content) is kind for file in given.files)]
        for file in (file for given in taking or inputs for file in given.files):
            if (found := kind_of(file.content)) is not kind:
                raise InputMismatch(f"The file {file.name[-120:]!r} is {found}, but {IGNORED_BECAUSE[kind]}.")
        if not taking:
            raise InputMismatch(f"No file is given, but {IGNORED_BECAUSE[kind]}.")


def decode_inputs(
    runner: "ModelRunner", signature: Signature, inputs: Mapping[str, Any], check_settings: bool = True
) -> dict[str, Any]:
    """The inputs, with each that is files decoded to an array."""
    return run_to_end(decoding_inputs(runner, signature, inputs, check_settings))


def decoding_inputs(
    runner: "ModelRunner", signature: Signature, inputs: Mapping[str, Any], check_settings: bool = True
) -> Generator[int, None, dict[str, Any]]:
    """`decode_inputs`, one file at a time. It yields the bytes that each file has become."""
    files, arrays = {name: given for name, given in inputs.items() if isinstance(given, Files)}, {}
    for name, given in files.items():
        tensor, metadata = (
            runner.inputs[signature.key][name],
            runner.metadata.of(signature.subgraph, signature.inputs[name]),
        )
        sharing = [other for other in files if files[other].files == given.files]
        arrays[name] = yield from _decoding_files(name, given, tensor, metadata, runner.limits, sharing)
    # After decoding, which refuses what only seemed to be an image.
    if files and check_settings:
        check_settings_apply(files.values())
    return {**inputs, **arrays}


def decode_files(name: str, given: Files, tensor: Tensor, metadata: TensorMetadata, limits: Limits) -> Array:
    """Decode the files into one array. Several samples are stacked along a leading axis."""
    return run_to_end(_decoding_files(name, given, tensor, metadata, limits, [name]))


def _decoding_files(
    name: str, given: Files, tensor: Tensor, metadata: TensorMetadata, limits: Limits, sharing: Collection[str]
) -> Generator[int, None, Array]:
    """`sharing` names all the inputs that were given these very files."""
    decoded, size = [], 0
    for file in given.files:
        with readable(file.name):
            part = _part_for(name, file, sharing, limits) if file.content.startswith(b"PK") else file
            decoded.append(_decode(name, part, given, tensor, metadata, limits))
        if (size := size + decoded[-1].nbytes) > 4 * limits.max_request_bytes:
            raise TooLarge(f"The files unfold past four times {limits.named('max_request_bytes')}: send fewer.")
        yield decoded[-1].nbytes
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
    return {name: _part_for(name, file, inputs, limits) for name in inputs}


def _part_for(name: str, file: File, inputs: Collection[str], limits: Limits) -> File:
    """What the file, which is for all these inputs, has for the one of this name."""
    if not file.content.startswith(b"PK"):
        _member_name(name, [""], inputs)
        return file
    with readable(file.name), zipfile.ZipFile(io.BytesIO(file.content)) as archive:
        for limit, factor, times in ("max_bundle_bytes", 1, ""), ("max_request_bytes", 4, "four times "):
            if sum(member.file_size for member in archive.infolist()) > factor * getattr(limits, limit):
                raise TooLarge(f"The file expands to more bytes than {times}{limits.named(limit)}: split it.")
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        return File(file.name, read_member(archive, members[_member_name(name, members, inputs)]))


def _member_name(name: str, members: Collection[str], inputs: Collection[str]) -> str:
    if len(inputs) == len(members) == 1:
        return next(iter(members))
    if not set(members) >= set(inputs):
        raise InputMismatch(
            f"The model takes the inputs {list(inputs)}, but the file holds "
            f"{[member[:80] for member in members if member][:20] or 'just one'}: use an .npz with an array for each, "
            "by name."
        )
    return name


def _decode(name: str, file: File, given: Files, tensor: Tensor, metadata: TensorMetadata, limits: Limits) -> Array:
    if (kind := kind_of(file.content)) is Kind.ARRAY:
        return converted(name, read_npy(file.content), tensor)
    if kind is Kind.RECORDING:
        windows = _stacked(recording_samples(name, file, given, tensor, metadata, limits), limits)
        return windows[0] if len(windows) == 1 else windows
    if any(0 < abs(value) < 1 for value in given.std):
        raise InputMismatch(
            f"std is {list(given.std[:8])}, but pixels run from 0 to 255: multiply mean and std by 255."
        )
    image = read_picture(file.name, file.content, limits, keep_alpha=True)
    image = plain_picture(image, keep_alpha=image_layout(name, tensor).channels == 4)
    return image_sample(name, image, tensor, metadata, given)


def recording_samples(
    name: str, file: File | FileOnDisk, given: Files, tensor: Tensor, metadata: TensorMetadata, limits: Limits
) -> Iterator[Span]:
    """The recording's windows, at the given rate, or else the metadata's, or else its own."""
    rate = given.sample_rate or metadata.sample_rate
    return audio_samples(name, file, tensor, rate, metadata.channels, given.hop, limits)


def _stacked(windows: Iterator[Span], limits: Limits) -> Array:
    """The windows along a new axis, in one buffer that grows in place."""
    first = next(windows).samples
    content = bytearray(first.tobytes())
    for count, (_, _, samples) in enumerate(windows, 2):
        if count > limits.max_samples:
            raise TooLarge(f"The recording has more windows than {limits.named('max_samples')}: cut it up.")
        if count * first.size > limits.max_request_bytes:
            raise TooLarge(f"The recording unfolds past four times {limits.named('max_request_bytes')}: cut it up.")
        content += samples.tobytes()
    return np.frombuffer(content, first.dtype).reshape(-1, *first.shape)


def read_npy(content: bytes) -> Array:
    """The array, as a view of the bytes. NumPy's own reader would first allocate whatever the header claims."""
    stream = io.BytesIO(content)
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded, so save an array of numbers or strings")
    values = np.frombuffer(content, dtype, prod(shape), stream.tell()).reshape(shape, order="F" if is_fortran else "C")
    return np.asarray(values, order="C")
