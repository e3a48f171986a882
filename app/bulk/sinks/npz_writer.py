"""Writing outputs as an .npz, also when they come a slice at a time and may be larger than memory."""

import io
import zipfile
from collections.abc import Mapping
from tempfile import SpooledTemporaryFile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from litesplit.config import MIB
from litesplit.engine.tensors.samples import check_stackable
from litesplit.engine.tflite.dtypes import Array

_BYTES_IN_MEMORY = 4 * MIB


def _plain(array: Array) -> Array:
    return array.astype({"O": bytes, "V": np.float32}.get(array.dtype.kind, array.dtype), copy=False)


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    # A name from a model must not become a path outside the folder that someone unzips this in.
    return archive.open(f"{name.replace('..', '__').lstrip('/')}.npy", "w", force_zip64=True)


def npz(arrays: Mapping[str, Array], comment: bytes) -> IO[bytes]:
    """The arrays as an .npz. `numpy.savez` would take their names as keywords, among which some are its own."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with _member(archive, name) as member:
                npy.write_array(member, _plain(array), allow_pickle=False)
    return packed


class _Column:
    """The slices of one output, in a temporary file once they are many."""

    def __init__(self, first: Array) -> None:
        self.file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self.shape = first.shape[1:]
        self.dtype = first.dtype
        self.lengths: list[int] = []


class GrowingNpz:
    """Arrays that grow along their first axis."""

    def __init__(self) -> None:
        self._columns: dict[str, _Column] = {}

    def extend(self, arrays: Mapping[str, Array]) -> None:
        for name, array in ((name, _plain(array)) for name, array in arrays.items()):
            column = self._columns[name] = self._columns.get(name) or _Column(array)
            check_stackable(name, [column.shape, array.shape[1:]])
            # A slice of strings is as wide as its longest.
            column.dtype = np.promote_types(column.dtype, array.dtype)
            column.lengths.append(len(array))
            npy.write_array(column.file, array, allow_pickle=False)

    def finish(self, comment: bytes) -> IO[bytes]:
        """The .npz, as a temporary file."""
        packed = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        with zipfile.ZipFile(packed, "w") as archive:
            archive.comment = comment
            for name, column in self._columns.items():
                with column.file, _member(archive, name) as member:
                    shape = (sum(column.lengths), *column.shape)
                    header = {"descr": npy.dtype_to_descr(column.dtype), "fortran_order": False, "shape": shape}
                    npy.write_array_header_1_0(member, header)
                    column.file.seek(0)
                    for _ in column.lengths:
                        member.write(npy.read_array(column.file).astype(column.dtype, copy=False).tobytes())
        return packed
