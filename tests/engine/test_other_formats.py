"""Files that are sent in a model's place, or compiled for other hardware, are named for what they are."""

import gzip
import io
import pickle
import struct
import tarfile

import pytest

from litesplit.config import Limits
from litesplit.engine.litert.description import describe
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import InvalidModel
from tests.engine.test_advice import explained
from tests.files import bundled_models, zipped
from tests.graphs import GraphBuilder, packed, scaler

LABELLED = zipped({"labels.txt": "cat"}, scaler())


def tarred(content):
    with tarfile.open(fileobj=(saved := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("1.tflite")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return saved.getvalue()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"LITERTLM" + struct.pack("<III", 1, 5, 0) + scaler(), "LiteRT-LM bundle"),
        (b"LITERTLM" + struct.pack("<III", 1, 5, 0) + LABELLED, ".litertlm"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html>", "web page"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"\x1c\0\0\0ET12", "ExecuTorch"),
        (b"\x08\x08\x12\x07pytorch", "ONNX"),
        (b"\x08\x01\x12\x80\x01", "saved_model.pb"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (struct.pack("<Q", 640) + b'{"w":{"dtype":"F32"', "safetensors"),
        (pickle.dumps({}), "pickle"),
        (gzip.compress(scaler()), "gzip"),
        (tarred(LABELLED), "tar archive"),
        (b"unsigned char model[] = {\n  0x1c, 0x00, 0x00, 0x00, 0x54, 0x46, 0x4C,\n  0x33,", "C source"),
        (zipped({"best/data.pkl": ""}), "PyTorch"),
        (zipped({"config.json": "", "model.weights.h5": ""}), "Keras model"),
        (zipped({"hand.tflite": scaler()})[:-40], ".task, that is cut short"),
        (b"\0\0" + zipped({"hand.tflite": scaler()})[:60], "is cut short"),
        (b"anything else", "starts with b'anything'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_when_uploaded_and_when_read(content, named):
    for read in read_model, lambda sent: bundled_models(sent, Limits()) or read_model(sent):
        with pytest.raises(InvalidModel, match=named):
            read(content)


def test_a_bundle_is_named_where_one_model_is_wanted():
    with pytest.raises(InvalidModel, match="MediaPipe"):
        read_model(b"\0\0" + zipped({"hand.tflite": scaler()}))


@pytest.mark.parametrize(
    ("op", "hardware", "compiler"),
    [
        ("ethos-u", "Ethos-U", "Vela"),
        ("edgetpu-custom-op", "Edge TPU", "edgetpu_compiler"),
        ("NeutronGraph", "Neutron", "neutron-converter"),
        ("DISPATCH_OP", "NPU", "ahead-of-time"),
    ],
)
def test_a_compiled_model_is_named_and_all_advice_points_at_its_source(op, hardware, compiler):
    net = GraphBuilder()
    scratch = net.tensor((64,), "uint8")
    content = packed(net.graph(net.op(op, net.input((1, 2)), net.constant([1, 2], "uint8"), scratch)))
    problem, advice = describe(read_model(content)).problem, explained(content)["advice"]
    assert hardware in problem and compiler in problem and hardware in advice[0]["message"]
    assert "let in" not in advice[0]["message"]
    assert [(item["cause"], compiler in item["remedy"]) for item in advice] == [
        ("no_cpu_kernel", True),
        ("operator", True),
    ]
