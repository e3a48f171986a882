"""Fuzz targets, which take any bytes and may raise nothing but litesplit's own errors."""

from contextlib import suppress

from litesplit.api.codec.parsing import parse_json
from litesplit.api.codec.tensors import decode_input, from_bytes
from litesplit.config import MIB, Limits
from litesplit.engine.litert.description import describe
from litesplit.engine.media.formats import File
from litesplit.engine.options import TargetOptions
from litesplit.engine.partition.advice import advise
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.partition.report import report
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.tasks.preprocess.files import as_all_inputs, decode_inputs
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.archives import bundled_models
from litesplit.engine.tflite.dtypes import OPAQUE, DType
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError

LIMITS = Limits(max_model_memory_bytes=64 * MIB, max_bundle_bytes=16 * MIB, max_image_pixels=10**6)
TYPES = [dtype for dtype in DType if dtype is DType.STRING or dtype not in (*OPAQUE, DType.UNKNOWN)]


TAKERS = []


def model(content):
    with suppress(LitesplitError):
        read = read_model(content, LIMITS)
        describe(read, prepare=False)
        read_metadata(read)
        for target in "litert-gpu", "gpu-classic":
            plan = plan_for(read, TargetOptions(target))
            assert len(report(read, plan, DelegateCheck()).subgraphs) == len(read.graphs)
            advise(read, plan, DelegateCheck())


def bundle(content):
    with suppress(LitesplitError):
        assert sum(map(len, bundled_models(content, LIMITS).values())) <= LIMITS.max_bundle_bytes


def file(content):
    for detection in TAKERS:
        with suppress(LitesplitError):
            inputs = as_all_inputs(File("f", content), ["x"], Settings())
            decode_inputs(detection, inputs, LIMITS)


def tensor(content):
    for dtype in TYPES:
        with suppress(LitesplitError):
            assert decode_input("x", parse_json(content, LIMITS), dtype, LIMITS).dtype == dtype.numpy
        with suppress(LitesplitError):
            assert from_bytes("x", memoryview(content), dtype, [2]).shape == (2,)
