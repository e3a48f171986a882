"""What a model's TFLITE_METADATA says of its inputs and outputs. Metadata that cannot be read counts as none."""

import io
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from math import inf
from typing import NamedTuple

from litesplit.engine.tflite.archives import ZIP_ERRORS, read_member
from litesplit.engine.tflite.class_names import About, ClassNames, read_class_names
from litesplit.engine.tflite.flatbuffer import BYTE, FLOAT, UINT, Buffer, Table
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.errors import InvalidModel

# The schema's kinds of content, of process unit and of associated file.
_IMAGE, _BOX, _AUDIO = 2, 3, 4
_NORMALIZATION, _CALIBRATION, _THRESHOLD, _BERT, _REGEX = 1, 2, 3, 4, 6
_AXIS_LABELS, _VALUE_LABELS, _CALIBRATION_FILE = 2, 3, 4
_RGB = 1
_MAX_LABEL_BYTES = 16 << 20
_MAX_CUSTOM = 8


class BoxFormat(NamedTuple):
    # Where each of a box's four values lies. It is empty for the order of its kind.
    order: Sequence[int] = ()
    # 1 is left, top, right and bottom. 2 is the upper left corner, and 3 the centre, before the width and height.
    kind: int = 1
    is_in_pixels: bool = False


class Calibration(NamedTuple):
    transformation: int
    default_score: float
    # A line of comma-separated numbers for each class.
    parameters: bytes


class TokenizerMetadata(NamedTuple):
    vocabulary: bytes
    # The regular expression between words, or None for BERT's word pieces.
    delimiter: str | None = None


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
    is_image: bool = False
    is_rgb: bool = False
    # The least and the greatest value.
    value_range: tuple[float, float] | None = None
    box: BoxFormat | None = None
    calibration: Calibration | None = None
    threshold: float | None = None
    tokenizer: TokenizerMetadata | None = None


@dataclass(frozen=True, slots=True)
class Metadata:
    # By their index in the main subgraph.
    tensors: Mapping[int, TensorMetadata] = field(default_factory=dict)
    # The file's only list of labels, where nothing says which tensor it belongs to.
    loose_labels: Sequence[str] = ()
    # The classes of an Ultralytics detector, whose output has a row for each, after the four rows of the box.
    detector_labels: Sequence[str] = ()
    about: About = field(default_factory=About)
    # One that fills several inputs.
    tokenizer: TokenizerMetadata | None = None
    # Further flatbuffers by name, such as MediaPipe's anchors.
    custom: Mapping[str, bytes] = field(default_factory=dict)
    exported: ClassNames = field(default_factory=ClassNames)

    def of(self, subgraph: int, tensor: int) -> TensorMetadata:
        return self.tensors.get(tensor, TensorMetadata()) if subgraph == 0 else TensorMetadata()


def read_metadata(model: TfliteModel) -> Metadata:
    files = {}
    exported = ClassNames()
    main = model.graphs[0]
    for name, content in _appended_files(model.appended_zip or b"").items():
        # Ultralytics declares its dictionary as a file of labels, which it is not.
        if found := read_class_names(content):
            exported = exported if exported.names else found
        else:
            files[name] = content
    tensors: dict[int, TensorMetadata] = {}
    about = exported.about
    tokenizer = None
    custom = {}
    labels = cache(lambda name: _lines(files.get(name, b"")))
    with suppress(InvalidModel, StopIteration):
        root = Buffer(bytes(model.metadata.get("TFLITE_METADATA", b""))).table(0)
        about = About(
            name=root.text(0), description=root.text(1), version=root.text(2), author=root.text(4), license=root.text(5)
        )
        subgraph = next(root.tables(3))
        for indices, slot in (main.inputs, 2), (main.outputs, 3):
            described = zip(indices, subgraph.tables(slot), strict=False)
            tensors |= {index: _tensor(table, files, labels) for index, table in described}
        tokenizer = _tokenizer(_units(subgraph, 5), files)
        custom = {name: bytes(t.raw(1) or b"") for t in islice(subgraph.tables(9), _MAX_CUSTOM) if (name := t.text(0))}
    metadata = Metadata(tensors, about=about, tokenizer=tokenizer, custom=custom, exported=exported)
    if any(tensor.axis_labels or tensor.value_labels for tensor in tensors.values()):
        return metadata
    if exported.names and exported.task not in ("", "classify"):
        return replace(metadata, detector_labels=exported.names)
    return replace(metadata, loose_labels=exported.names or (labels(next(iter(files))) if len(files) == 1 else ()))


def _lines(content: bytes) -> list[str]:
    return [line.decode("utf-8-sig", "replace").strip() for line in content.splitlines()]


def _appended_files(content: bytes) -> dict[str, bytes]:
    """As many of the zip's files as fit the limit on bytes."""
    files = {}
    bytes_left = _MAX_LABEL_BYTES
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            if member.file_size <= bytes_left:
                bytes_left -= member.file_size
                files[member.filename] = read_member(archive, member)
    return files


def _units(table: Table, slot: int) -> dict[int, Table]:
    """The options of the first process unit of each kind."""
    units = [(unit.number(0, BYTE), unit.table(1)) for unit in table.tables(slot)]
    return {kind: options for kind, options in reversed(units) if options}


def _tokenizer(units: Mapping[int, Table], files: Mapping[str, bytes]) -> TokenizerMetadata | None:
    def vocabulary(options: Table, slot: int) -> bytes:
        return next((files.get(file.text(0), b"") for file in options.tables(slot)), b"")

    if regex := units.get(_REGEX):
        return TokenizerMetadata(vocabulary(regex, 1), regex.text(0))
    return TokenizerMetadata(vocabulary(bert, 0)) if (bert := units.get(_BERT)) else None


def _box_format(box: Table) -> BoxFormat:
    order = box.array(0, "<u4")[:5].tolist()
    return BoxFormat(order if sorted(order) == [0, 1, 2, 3] else (), box.number(1, BYTE), box.number(2, BYTE) == 1)


def _value_range(stats: Table | None) -> tuple[float, float] | None:
    if not stats:
        return None
    high, low = (stats.array(slot, "<f4")[:1].tolist() for slot in (0, 1))
    return (low[0], high[0]) if low and high and -inf < low[0] < high[0] < inf else None


def _tensor(table: Table, files: Mapping[str, bytes], labels: Callable[[str], Sequence[str]]) -> TensorMetadata:
    content = table.table(3)
    units = _units(table, 4)
    properties = {content.number(0, BYTE): content.table(1)} if content else {}
    image, box, audio = map(properties.get, (_IMAGE, _BOX, _AUDIO))
    scaling, fit, cut = map(units.get, (_NORMALIZATION, _CALIBRATION, _THRESHOLD))

    def file(kind: int) -> str:
        """The name of the tensor's first file of this kind. Later ones are translations."""
        return next((file.text(0) for file in table.tables(6) if file.number(2, BYTE) == kind), "")

    parameters = files.get(file(_CALIBRATION_FILE), b"")
    return TensorMetadata(
        name=table.text(0),
        mean=scaling.array(0, "<f4").tolist() if scaling else (),
        std=scaling.array(1, "<f4").tolist() if scaling else (),
        sample_rate=audio.number(0, UINT) if audio else 0,
        channels=audio.number(1, UINT) if audio else 0,
        axis_labels=labels(file(_AXIS_LABELS)) or (),
        value_labels=labels(file(_VALUE_LABELS)) or (),
        is_image=bool(image),
        is_rgb=bool(image and image.number(0, BYTE) == _RGB),
        value_range=_value_range(table.table(5)),
        box=_box_format(box) if box else None,
        calibration=Calibration(fit.number(0, BYTE), fit.number(1, FLOAT), parameters) if fit else None,
        threshold=cut.number(0, FLOAT) if cut else None,
        tokenizer=_tokenizer(units, files),
    )
