"""Decoding NumPy's .npy and .npz files."""

import io
import zipfile
from collections.abc import Collection
from math import prod

import numpy as np
from numpy.lib import format as npy

from litesplit.config import Limits
from litesplit.engine.media.formats import File, readable
from litesplit.engine.tflite.archives import read_member
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, TooLarge


def is_npz(file: File) -> bool:
    return file.read(2) == b"PK"


def read_npy(file: File) -> Array:
    """The array, as a view of the bytes. NumPy's own reader would first allocate whatever the header claims."""
    content = file.read()
    with readable(file.name):
        if not content.startswith(npy.MAGIC_PREFIX):
            raise ValueError("it holds no NumPy array, so save it with numpy.save or numpy.savez")
        stream = io.BytesIO(content)
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which are never loaded, so save an array of numbers or strings")
        values = np.frombuffer(content, dtype, prod(shape), stream.tell())
        return np.asarray(values.reshape(shape, order="F" if is_fortran else "C"), order="C")


def read_arrays(file: File, names: Collection[str], limits: Limits, optional: Collection[str] = ()) -> dict[str, Array]:
    """An array for each name, and for each optional one that an .npz has. A file's only array needs no name."""
    if not is_npz(file):
        if len(names) > 1:
            raise missing_arrays(names)
        return dict.fromkeys(names, read_npy(file))
    with readable(file.name), zipfile.ZipFile(io.BytesIO(file.read())) as archive:
        for limit, factor, times in ("max_bundle_bytes", 1, ""), ("max_request_bytes", 4, "four times "):
            if sum(member.file_size for member in archive.infolist()) > factor * getattr(limits, limit):
                raise TooLarge(f"The file expands to more bytes than {times}{limits.named(limit)}: split it.")
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        names = [*names, *(name for name in optional if name in members)]
        if len(names) == len(members) == 1:
            members = dict(zip(names, members.values(), strict=True))
        elif not members.keys() >= set(names):
            raise missing_arrays(names, members)
        return {name: read_npy(File(file.name, read_member(archive, members[name]))) for name in names}


def missing_arrays(inputs: Collection[str], held: Collection[str] = ()) -> InputMismatch:
    return InputMismatch(
        f"The model takes the inputs {list(inputs)}, but the file holds "
        f"{[name[:80] for name in held][:20] or 'just one'}: use an .npz with an array for each, by name."
    )
