import pickle
import pickletools

import numpy as np
import pytest

from litesplit.engine.media.formats import File
from litesplit.engine.options import Precision, TargetName, TargetOptions
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.engine.tflite.dtypes import DType
from litesplit.errors import QueueFull
from litesplit.workers.ipc.channel import pickled
from litesplit.workers.ipc.flat_messages import flattened, restored
from litesplit.workers.ipc.messages import Call, Cancel, Infer, Inferred, Reply, SequenceStep, Tune

TYPES = ["bool", "uint8", "int64", "uint64", "float16", "float32", "complex64", "bfloat16", "float8_e5m2", "string"]


def crossed(message):
    body, large = pickled(flattened(message), 1024)
    return restored(pickle.loads(body, buffers=[bytearray(buffer) for buffer in large]))


def call(inputs, **fields):
    return Call(
        7, Infer("id", "default", inputs, TargetOptions(TargetName.AUTO, 3), Precision.FAST, **fields), 1.5, 2.5, "tag"
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("part", [np.s_[...], np.s_[:2], np.s_[:0], np.s_[:, ::2], np.s_[1, 2, ...]])
def test_an_array_keeps_its_type_shape_and_values(dtype, part):
    x = (np.arange(1200).reshape(40, 30) % 3).astype(DType(dtype).numpy)[part]
    for got in crossed(call({"x": x})).job.inputs, crossed(Reply(7, Inferred({"x": x}, {}, 1))).result.outputs:
        assert (got["x"].dtype, got["x"].shape, got["x"].tolist()) == (x.dtype, x.shape, x.tolist())


def test_a_call_keeps_every_field():
    sent = call(
        {"x": Files([File("a", b"b")], Settings(mean=1, std=2))},
        step=SequenceStep("s", True, False),
        top_k=2,
        unbatched=True,
    )
    got = crossed(sent)
    assert got == sent and got.job.precision is Precision.FAST
    assert [type(x) for x in (got, got.job, got.job.target_options, got.job.inputs["x"])] == [
        Call,
        Infer,
        TargetOptions,
        Files,
    ]


@pytest.mark.parametrize(
    "sent",
    [
        Reply(7, Inferred({}, {"a": 1}, 2, {"y": []})),
        Reply(7, b""),
        Cancel(7),
        Call(7, Tune("id", TargetOptions()), 1, 2),
    ],
)
def test_other_messages_stay_as_they_are(sent):
    assert repr(crossed(sent)) == repr(sent)


def test_an_error_crosses():
    assert repr(crossed(Reply(7, error=QueueFull("full"))).error) == repr(QueueFull("full"))


def test_a_plain_request_makes_pickle_import_nothing():
    arrays = {name: np.zeros(3, name) for name in ("float32", "int64", "uint8")}
    body, _ = pickled([flattened(call(arrays)), flattened(Reply(7, Inferred(arrays, {}, 1)))], 1024)
    assert not [code.name for code, _, _ in pickletools.genops(body) if "GLOBAL" in code.name]
