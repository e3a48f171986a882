"""Each takes any bytes, and may raise nothing but litesplit's own errors."""

from contextlib import suppress

from app.api.bodies import parse_json
from app.api.tensors import decode_input, from_bytes
from app.config import MIB, Limits
from app.engine.dtypes import OPAQUE, DType
from app.engine.graph import Tensor
from app.engine.media.files import decode_files, files_by_input
from app.engine.partition.advice import advise
from app.engine.partition.report import report
from app.engine.partition.survey import Survey
from app.engine.requests import Choice, File, Files
from app.engine.runtime.probe import describe
from app.engine.runtime.targets import plan_for
from app.engine.tflite.archives import bundled_models
from app.engine.tflite.metadata import TensorMetadata, read_metadata
from app.engine.tflite.reader import read_model
from app.errors import LitesplitError

LIMITS = Limits(max_model_memory_bytes=64 * MIB, max_bundle_bytes=16 * MIB, max_image_pixels=10**6)
TYPES = [dtype for dtype in DType if dtype is DType.STRING or dtype not in (*OPAQUE, DType.UNKNOWN)]


def model(content):
    with suppress(LitesplitError):
        read = read_model(content, LIMITS)
        describe(read, prepare=False)
        read_metadata(read)
        for target in "litert-gpu", "gpu-classic":
            plan = plan_for(read, Choice(target))
            assert len(report(read, plan, Survey())["subgraphs"]) == len(read.graphs)
            advise(read, plan, Survey())


def bundle(content):
    with suppress(LitesplitError):
        assert sum(map(len, bundled_models(content, LIMITS).values())) <= LIMITS.max_bundle_bytes


def file(content):
    for shape in (1, 4, 4, 3), (1, 16):
        with suppress(LitesplitError):
            given = Files(list(files_by_input(File("f", content), ["x"], LIMITS).values()), [0], [255], 16000)
            assert (
                decode_files("x", given, Tensor("x", DType.FLOAT32, shape), TensorMetadata(), LIMITS).dtype == "float32"
            )


def tensor(content):
    for dtype in TYPES:
        with suppress(LitesplitError):
            assert decode_input("x", parse_json(content, LIMITS), dtype, LIMITS).dtype == dtype.numpy
        with suppress(LitesplitError):
            assert from_bytes("x", memoryview(content), dtype, [2]).shape == (2,)
