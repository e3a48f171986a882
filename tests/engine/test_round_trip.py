"""Reading a file and writing it again, compared through LiteRT's own object API."""

import io
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as bindings
from ai_edge_litert.interpreter import Interpreter

from litesplit.config import DEFAULT_LIMITS
from litesplit.engine.litert.delegate_check import check_delegate
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from litesplit.errors import InvalidModel
from tests.engine.test_reader import edited, setter, sparse_model
from tests.files import bundled_models
from tests.graphs import scaler
from tests.shared_models import content_of, each_model


def plain(value):
    """An unpacked table as dicts and lists, without the fields that are absent or empty."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if hasattr(value, "__dict__"):
        fields = {name: plain(field) for name, field in vars(value).items()}
        return {name: field for name, field in fields.items() if field not in (None, b"", [], {})}
    return value


def unpacked(content):
    """All that the file says, with each buffer and operator code in the place of its index."""
    model = bindings.ModelT.InitFromPackedBuf(content)
    buffers = [content[b.offset : b.offset + b.size] if b.offset > 1 else plain(b.data) or b"" for b in model.buffers]
    for graph in model.subgraphs:
        for tensor in graph.tensors or ():
            tensor.buffer = buffers[tensor.buffer] if tensor.buffer else b""
            if plain(tensor.quantization) == plain(bindings.QuantizationParametersT()):
                tensor.quantization = None
        for node in graph.operators or ():
            code = model.operatorCodes[node.opcodeIndex]
            node.opcodeIndex = max(code.builtinCode, code.deprecatedBuiltinCode), code.customCode or b"", code.version
    for entry in model.metadata or ():
        entry.buffer = buffers[entry.buffer]
    if model.metadataBuffer is not None:
        model.metadataBuffer = [buffers[index] for index in model.metadataBuffer]
    model.buffers = model.operatorCodes = None
    return plain(model)


def members(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return None
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return [(m.filename, m.compress_type, m.date_time, archive.read(m)) for m in archive.infolist()]


def assert_offsets_are_absolute(content):
    """`zipfile` corrects offsets that count from the zip's own start, and TFLite's reader of metadata does not."""
    count, _, position = struct.unpack_from("<HII", content, content.rindex(b"PK\5\6") + 10)
    for _ in range(count):
        assert content[position : position + 4] == b"PK\1\2"
        assert content.startswith(b"PK\3\4", struct.unpack_from("<I", content, position + 42)[0])
        position += 46 + sum(struct.unpack_from("<3H", content, position + 28))


def assert_survives(content):
    model = read_model(content)
    written = write_model(replace(model))
    assert unpacked(written) == unpacked(content)
    assert members(written) == members(content)
    if members(content):
        assert_offsets_are_absolute(written)
    assert read_metadata(read_model(written)) == read_metadata(replace(model)) == read_metadata(model)
    assert write_model(read_model(written)) == written


@each_model(lambda case: True)
def test_a_real_model_survives(case):
    content = content_of(case)
    for model in bundled_models(content, DEFAULT_LIMITS).values() or [content]:
        assert_survives(model)


TENSOR, NODE = "subgraphs.0.tensors.0", "subgraphs.0.operators.0"
Parameters = bindings.QuantizationParametersT
FIELDS = {
    "description": {"description": "made by hand"},
    "version": {"version": 2},
    "range": {f"{TENSOR}.quantization": Parameters([-1], [2.5], [0.5], [3])},
    "range without a scale": {f"{TENSOR}.quantization": Parameters([-1, -2], [1, 2], quantizedDimension=1)},
    "zero point without a scale": {f"{TENSOR}.quantization": Parameters(zeroPoint=[3])},
    "custom quantisation": {
        f"{TENSOR}.quantization": Parameters(detailsType=1, details=bindings.CustomQuantizationT([1, 2]))
    },
    "multi-axis quantisation": {
        f"{TENSOR}.quantization": Parameters(detailsType=3, details=bindings.MultiAxisQuantizationT(1, -1, 2, [0, 1]))
    },
    "no rank": {f"{TENSOR}.hasRank": False},
    "variant types": {f"{TENSOR}.variantTensors": [bindings.VariantSubTypeT([2, 3], 2, True)]},
    "metadata": {"metadata": [bindings.MetadataT("b", 1), bindings.MetadataT("a", 0)], "metadataBuffer": [1, 0]},
    "signatures": {
        "signatureDefs": [bindings.SignatureDefT([bindings.TensorMapT("a", 0)], [bindings.TensorMapT("b", 2)], "key")]
    },
    "custom options": {f"{NODE}.customOptions": [1, 2, 3], f"{NODE}.customOptionsFormat": 1},
    "mutating inputs": {f"{NODE}.mutatingVariableInputs": [True, False]},
    "debug indices": {f"{NODE}.debugMetadataIndex": 0, "subgraphs.0.debugMetadataIndex": 4},
    "another operator's options": {
        f"{NODE}.builtinOptionsType": bindings.BuiltinOptions.LeakyReluOptions,
        f"{NODE}.builtinOptions": bindings.LeakyReluOptionsT(0.25),
    },
    "options in both unions": {
        f"{NODE}.builtinOptions2Type": bindings.BuiltinOptions2.StablehloTransposeOptions,
        f"{NODE}.builtinOptions2": bindings.StablehloTransposeOptionsT([1, 0]),
    },
    "unknown operator": {"operatorCodes.0.builtinCode": 9999},
    "external buffers": {
        f"{TENSOR}.externalBuffer": 7,
        "externalBufferGroups": [bindings.ExternalBufferGroupT("weights.bin")],
        "externalBuffers": [bindings.ExternalBufferT(7, 0, 2**33, 8, "raw")],
    },
    "subgraph name": {"subgraphs.0.name": "main", f"{NODE}.intermediates": [1]},
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_field_survives(name):
    content = edited(scaler(), lambda model: [setter(*item)(model) for item in FIELDS[name].items()])
    assert unpacked(content) != unpacked(scaler())
    assert_survives(content)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_a_sparse_index_keeps_its_width(dtype):
    content = sparse_model(indices=np.array([1, 0, 1], dtype))
    assert read_model(content).graphs[0].tensors[0].sparsity.levels[1].indices.dtype == dtype
    assert_survives(content)


def test_a_type_newer_than_the_schema_is_not_written():
    with pytest.raises(InvalidModel, match="upgrade ai-edge-litert"):
        write_model(read_model(edited(scaler(), setter(f"{TENSOR}.type", 99))))


def test_unnamed_metadata_out_of_range_is_read_as_empty():
    assert read_model(edited(scaler(), setter("metadataBuffer", [9, -1]))).unnamed_metadata == (b"", b"")


def with_labels(content, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a", method) as archive:
        archive.writestr("étiquettes.txt", "cat\ndog")
    return file.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("is_concatenated", [False, True])
def test_labels_follow_a_model_that_grows(method, is_concatenated):
    content = scaler() + with_labels(b"", method) if is_concatenated else with_labels(scaler(), method)
    assert_survives(content)
    written = write_model(replace(read_model(content), description="longer" * 100))
    assert_offsets_are_absolute(written)
    assert read_metadata(read_model(written)).loose_labels == ["cat", "dog"]
    Interpreter(model_content=written).allocate_tensors()


def test_a_zip_can_be_added_and_removed():
    labelled = replace(read_model(scaler()), appended_zip=with_labels(b""))
    assert read_metadata(read_model(write_model(labelled))).loose_labels == ["cat", "dog"]
    assert write_model(replace(labelled, appended_zip=None)) == scaler()


def test_reading_and_writing_unpack_nothing(monkeypatch):
    content = with_labels(scaler())
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_, **__: pytest.fail("a member was opened"))
    assert write_model(read_model(content)) == content


def test_a_damaged_zip_is_left_out_with_a_warning(caplog):
    model = replace(read_model(with_labels(scaler()).replace(b"PK\1\2", b"PK\0\0")))
    assert write_model(model) == scaler()
    assert "without its appended zip" in caplog.text
    assert not check_delegate(model).blockers


def test_no_damage_to_the_zip_stops_the_model_from_being_written():
    model, content = scaler(), with_labels(scaler())
    for position in range(len(model), len(content)):
        for byte in b"\0", b"\x7f", b"\xff":
            assert write_model(read_model(content[:position] + byte + content[position + 1 :])).startswith(model)


def test_any_replace_drops_the_source():
    content = scaler()
    model = read_model(content)
    assert model.source is content
    assert replace(model).source is None
