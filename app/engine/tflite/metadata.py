"""What a model's TFLITE_METADATA says of its inputs and outputs. Metadata that cannot be read counts as none."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from litesplit.engine.graph import Model
from litesplit.engine.tflite.archives import ZIP_ERRORS, read_member
from litesplit.engine.tflite.flatbuffer import BYTE, UINT, Buffer, Table
from litesplit.errors import InvalidModel

_AUDIO, _NORMALIZATION, _AXIS_LABELS, _VALUE_LABELS = 4, 1, 2, 3
_MAX_LABEL_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class TensorMetadata:
    name: str = ""
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    sample_rate: int = 0
    channels: int = 0
    # One label for each position along the last axis, or one for each value that the tensor holds.
    axis_labels: Sequence[str] = ()
    value_labels: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Metadata:
    # By their index in the main subgraph.
    tensors: Mapping[int, TensorMetadata] = field(default_factory=dict)
    # The file's only list of labels, where nothing says which tensor it belongs to.
    loose_labels: Sequence[str] = ()

    def of(self, subgraph: int, tensor: int) -> TensorMetadata:
        return self.tensors.get(tensor, TensorMetadata()) if subgraph == 0 else TensorMetadata()


def read_metadata(model: Model) -> Metadata:
    files, main = _appended_texts(model.appended_zip or b""), model.graphs[0]
    tensors: dict[int, TensorMetadata] = {}
    with suppress(InvalidModel, StopIteration):
        subgraph = next(Buffer(bytes(model.metadata.get("TFLITE_METADATA", b""))).table(0).tables(3))
        for indices, slot in (main.inputs, 2), (main.outputs, 3):
            tensors |= {i: _tensor(table, files) for i, table in zip(indices, subgraph.tables(slot), strict=False)}
    is_loose = len(files) == 1 and not any(t.axis_labels or t.value_labels for t in tensors.values())
    return Metadata(tensors, next(iter(files.values())) if is_loose else ())


def _appended_texts(content: bytes) -> dict[str, list[str]]:
    """The lines of each file in the zip, for as many files as fit the limit on bytes."""
    texts, bytes_left = {}, _MAX_LABEL_BYTES
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            if member.file_size <= bytes_left:
                bytes_left -= member.file_size
                lines = read_member(archive, member).splitlines()
                texts[member.filename] = [line.decode("utf-8-sig", "replace").strip() for line in lines]
    return texts


def _tensor(table: Table, files: Mapping[str, Sequence[str]]) -> TensorMetadata:
    content = table.table(3)
    audio = content.table(1) if content and content.number(0, BYTE) == _AUDIO else None
    scaling = next((unit.table(1) for unit in table.tables(4) if unit.number(0, BYTE) == _NORMALIZATION), None)

    def labels(kind: int) -> Sequence[str]:
        """The labels in the tensor's first file of this kind. Later ones are translations."""
        return next((files.get(file.text(0), ()) for file in table.tables(6) if file.number(2, BYTE) == kind), ())

    return TensorMetadata(
        name=table.text(0),
        mean=scaling.array(0, "<f4").tolist() if scaling else (),
        std=scaling.array(1, "<f4").tolist() if scaling else (),
        sample_rate=audio.number(0, UINT) if audio else 0,
        channels=audio.number(1, UINT) if audio else 0,
        axis_labels=labels(_AXIS_LABELS),
        value_labels=labels(_VALUE_LABELS),
    )
