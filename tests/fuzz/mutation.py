"""Valid files, and ways to damage them."""

import struct
from functools import cache

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as bindings

from examples.model import demo_model
from tests import graphs
from tests.engine.cases import CASES
from tests.files import npy, picture, recording, zipped

EDGES = [-1, 0, 1, 2, 3, 4, 5, 7, 9, 17, 127, 255, 65536, -2, -(2**31), 2**31 - 1]
FLOAT_EDGES = [0, -1, 1e-40, 1e38, float("nan"), float("inf")]


@cache
def whole_models():
    built = graphs.counting_loop(3), graphs.accumulator(), graphs.interrupted(), graphs.nonzero(), graphs.echo("string")
    return [demo_model(), *built]


def some_model(rng):
    """A random valid model. Operators are drawn evenly, however many cases each has."""
    op = rng.choice(sorted({case.op for case in CASES}))
    return rng.choice(whole_models()) if rng.random() < 0.25 else rng.choice([c for c in CASES if c.op == op]).content


@cache
def bundles():
    inner = zipped({"a.tflite": graphs.scaler(), "labels.txt": "a\nb"})
    return [inner, b"\0\0" + zipped({"inner.task": inner, "b.tflite": graphs.lookup()})]


@cache
def input_files():
    pixels = np.arange(48).reshape(4, 4, 3)
    images = [picture(pixels, kind) for kind in ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM")]
    return [*images, npy(pixels), npy(np.array(["a"])), recording(range(64)), zipped({"x.npy": npy(pixels)})]


def damaged_bytes(content, rng):
    damaged = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.randrange(len(damaged) - 4)
        if rng.random() < 0.5:
            struct.pack_into("<i", damaged, at - at % 4, rng.choice(EDGES))
        else:
            damaged[at] = rng.choice([rng.randrange(256), damaged[at] ^ 1 << rng.randrange(8)])
    return bytes(damaged[: rng.randrange(len(damaged))] if rng.random() < 0.03 else damaged)


def _fields(table):
    for name, value in vars(table).items():
        nested = [item for item in (value if isinstance(value, list) else [value]) if hasattr(item, "Pack")]
        for item in nested:
            yield from _fields(item)
        if isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.size):
            yield table, name, value


def damaged_fields(content, rng):
    """The model with a few fields changed. Most pass the reader, and so reach the partitioner and the kernels."""
    model = bindings.ModelT.InitFromPackedBuf(content)
    fields = list(_fields(model))
    for table, name, value in rng.sample(fields, rng.choice([1, 1, 2, 3])):
        edge = rng.choice(FLOAT_EDGES if np.asarray(value).dtype.kind == "f" else [*EDGES, rng.randrange(200)])
        if not isinstance(value, np.ndarray):
            setattr(table, name, type(value)(edge))
            continue
        changed = np.resize(value, max(len(value) + rng.choice([0, 0, 0, 1, -1]), 1))
        changed[rng.randrange(len(changed))] = np.array(edge).astype(value.dtype)
        setattr(table, name, changed)
    builder = flatbuffers.Builder()
    try:
        builder.Finish(model.Pack(builder), b"TFL3")
    except (TypeError, struct.error):
        # The value does not fit its field.
        return damaged_fields(content, rng)
    return bytes(builder.Output())


def mutated_model(rng):
    return (damaged_fields if rng.random() < 0.7 else damaged_bytes)(some_model(rng), rng)
