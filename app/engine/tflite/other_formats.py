"""Naming the files that are sent in a TFLite model's place, by their first bytes or by a zip's members."""

import re
from collections.abc import Iterable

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


def other_format(content: bytes) -> str | None:
    """What the file is and what to do with it, to follow "The file is". None if its first bytes do not tell."""
    head = bytes(content[:_HEAD_BYTES])
    return next((text for start, text in _BY_START.items() if re.match(start, head, re.DOTALL)), None)


def other_zip_format(members: Iterable[str]) -> str | None:
    """What a zip is and what to do with it, or None if the paths of its members do not tell."""
    names = {member.rpartition("/")[2] for member in members}
    return next((text for name, text in _BY_MEMBER.items() if name in names), None)
