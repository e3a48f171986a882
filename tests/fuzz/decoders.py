"""Fuzz targets, which take any bytes and return whether litesplit accepted them.

None may raise anything but litesplit's own errors. Where another library reads the same bytes, the values must agree.
"""

import io
import json
import warnings
import zipfile
import zlib
from contextlib import suppress
from functools import cache

import numpy as np
import soundfile
from PIL import Image

from litesplit.api.codec.parsing import parse_json
from litesplit.api.codec.tensors import decode_input, from_bytes
from litesplit.config import MIB, Limits
from litesplit.engine.litert.description import describe
from litesplit.engine.media.formats import File
from litesplit.engine.options import TargetOptions
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.report import report
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.tasks.preprocess.files import decode_inputs
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.engine.tasks.task_detection import TaskDetection, task_info
from litesplit.engine.tflite.dtypes import OPAQUE, DType
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError
from tests.files import bundled_models
from tests.graphs import echo

LIMITS = Limits(max_model_memory_bytes=64 * MIB, max_bundle_bytes=16 * MIB, max_image_pixels=10**6)
TYPES = [dtype for dtype in DType if dtype is DType.STRING or dtype not in (*OPAQUE, DType.UNKNOWN)]
PICTURE, WAVEFORM = (1, 4, 4, 3), (1, 16)
SETTINGS = Settings(mean=0, std=1, sample_rate=16000)


def unless_refused(decode, *arguments):
    with suppress(LitesplitError):
        return decode(*arguments)
    return None


def model(content):
    if not (read := unless_refused(read_model, content, LIMITS)):
        return False
    describe(read, prepare=False)
    task_info(read, read_metadata(read))
    for target in "litert-gpu", "gpu-classic":
        plan = plan_for(read, TargetOptions(target))
        subgraphs = report(read, plan, DelegateCheck()).subgraphs
        assert [len(each.nodes) for each in subgraphs] == [len(graph.nodes) for graph in read.graphs]
        advise(read, plan, DelegateCheck())
    return True


def bundle(content):
    models = unless_refused(bundled_models, content, LIMITS) or {}
    assert sum(map(len, models.values())) <= LIMITS.max_bundle_bytes
    for path, found in models.items():
        if "/" not in path:
            assert zlib.crc32(found) in {each.CRC for each in zipfile.ZipFile(io.BytesIO(content)).infolist()}
    return bool(models)


@cache
def _taking(shape):
    read = read_model(echo("float32", shape))
    return TaskDetection(read, read.entry_points[0], read_metadata(read))


def _plain_values(content):
    """The input's shape and values by Pillow, soundfile or NumPy, where they find what needs no fitting."""
    with warnings.catch_warnings(action="error"):
        with suppress(Exception), Image.open(io.BytesIO(content)) as image:
            is_plain = image.mode == "RGB" and not image.has_transparency_data and not image.getexif().get(0x112)
            if is_plain and image.size == (4, 4):
                return PICTURE, np.asarray(image)
        # Only a WAV whose samples reach its end, since one that states too few is read whole on purpose.
        with suppress(Exception), soundfile.SoundFile(io.BytesIO(content)) as sound:
            if (sound.samplerate, sound.channels, sound.subtype, sound.frames) == (16000, 1, "PCM_16", 64):
                return (WAVEFORM, sound.read(dtype="float32")) if content.startswith(b"RIFF") else None
        with suppress(Exception):
            if content.startswith(b"\x93NUMPY\x01\x00") and len(content) < 1000 and b"(4, 4, 3)" in content:
                array = np.load(io.BytesIO(content))
                return (PICTURE, array) if array.dtype.kind in "iu" else None
    return None


def file(content):
    inputs = {"x": Files([File("f", content)], saved=SETTINGS)}
    decoded = {shape: unless_refused(decode_inputs, _taking(shape), inputs, LIMITS) for shape in (PICTURE, WAVEFORM)}
    assert all(each["x"].dtype == "float32" for each in decoded.values() if each)
    if plain := _plain_values(content):
        shape, wanted = plain
        assert decoded[shape], "a file that its own library reads was refused"
        assert np.array_equal(decoded[shape]["x"].ravel(), wanted.astype(np.float32).ravel())
    return any(decoded.values())


def _plain_numbers(content):
    """What Python's parser makes of a number or of nested lists, if those are all small integers in a rectangle."""
    with suppress(ValueError, RecursionError):
        values = np.array(json.loads(content.decode()), object)
        if values.size and values.ndim < 8 and all(type(x) is int and 0 <= x < 100 for x in values.flat):
            return values.astype(int)
    return None


def tensor(content):
    wanted, is_accepted = _plain_numbers(content), False
    for dtype in TYPES:
        got = unless_refused(lambda dtype: decode_input("x", parse_json(content, LIMITS), dtype, LIMITS), dtype)
        assert got is None or got.dtype == dtype.numpy
        if wanted is not None and dtype in (DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT64):
            assert got is not None and np.array_equal(got, wanted)
        is_accepted |= got is not None
        raw = unless_refused(from_bytes, "x", memoryview(content), dtype, [2])
        if dtype in (DType.FLOAT32, DType.INT8, DType.INT16, DType.INT64):
            assert (raw is not None) == (len(content) == 2 * dtype.numpy.itemsize)
            assert raw is None or raw.tobytes() == content
        assert raw is None or raw.shape == (2,)
    return is_accepted
