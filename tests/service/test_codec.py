import pickle

import numpy as np
import pytest
from msgspec.msgpack import Ext, encode

from litesplit import errors
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.ops.families.suppression import QueueDecides
from litesplit.engine.tasks.predictions import Origin
from litesplit.engine.tasks.resizing import place
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tensors.outputs import BatchOutputs
from litesplit.engine.tflite.dtypes import OPAQUE, DType
from litesplit.workers.ipc import messages
from litesplit.workers.ipc.codec import (
    Codec,
    MalformedMessage,
    packed_settings,
    raw_bytes,
    result_of,
    unpacked_settings,
)
from litesplit.workers.ipc.messages import Call, Infer, Inferred, Reply, SequenceStep

PLAN = TargetOptions("auto", 3), Precision.FP16
PARTS = [
    BatchOutputs(2, {"y": np.float32([1, 2])}, (PartitionRun("torch", "cpu", "eager", True, 3, note="Why."),)),
    BatchOutputs(1, {}, error=errors.ExecutionFault("An index is out of range.")),
]


def new_codec():
    """Arrays from 16 bytes on lie outside their message."""
    outside = []

    def put(array):
        if array.nbytes < 16:
            return None
        outside.append(raw_bytes(array))
        return len(outside) - 1, 0

    return Codec(put, lambda location: outside[location[0]])


def crossed(message):
    return (codec := new_codec()).decode(codec.encode(message))


@pytest.mark.parametrize("dtype", sorted({*DType} - OPAQUE))
def test_an_array_keeps_its_type_shape_and_values(dtype):
    whole = (np.arange(24) % 5).astype(dtype.numpy).reshape(4, 6)
    for sent in whole, whole.T, whole[:, ::2], whole[:0], whole[1, 1, ...]:
        got = crossed(Reply(0, sent)).result
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())


@pytest.mark.parametrize(
    "job",
    [
        Infer("m", "k", {"s": np.array([[b"a\0"], [b""]], object)}, 2, *PLAN, SequenceStep("s", True, False)),
        messages.Warm("m", ["k"], [PLAN], 60.0),
        messages.Preprocess("m", "k", b"settings", ["a", ("é", np.uint8([1]))], {"z": np.int8([2])}),
        messages.Postprocess("m", "k", b"", [Origin("a", place((4, 3), (2, 2)), 0.5, 1.0)], PARTS),
        messages.CheckSettings("m", Settings(task="detection", labels=["a"], mean=1, resize="crop")),
        messages.FindSequence("", "name", messages.SequenceId("caller", "1")),
        messages.Unpack(),
    ],
    ids=lambda job: type(job).__name__,
)
def test_a_job_arrives_as_it_was_sent(job):
    assert repr(crossed(sent := Call(2**63, job, 1.5, float("inf"), "tag"))) == repr(sent)


def test_a_result_has_the_type_that_its_job_gives():
    sent = Inferred(PARTS, "m", "torch", "exact", 3, 0.5, 1.5, 256, None)
    assert repr(result_of(Infer("m", "k", {}, 3, *PLAN), crossed(Reply(0, sent)))) == repr(sent)


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        *((error, error) for error in (errors.OutOfMemory("why"), messages.WorkerEnded(True), messages.NeedsModel())),
        (QueueDecides("a tie"), errors.ExecutionFault("a tie")),
        (errors.UnreadableFile("\udcff"), errors.UnreadableFile("\\udcff")),
    ],
)
def test_an_error_crosses_as_a_public_one(sent, wanted):
    assert repr(crossed(Reply(0, error=sent)).error) == repr(wanted)


def test_settings_come_back_from_their_bytes():
    both = Settings(top_k=2, std=[1, 2, 3], antialias=False), Settings(task="detection", labels=["é"])
    assert unpacked_settings(packed_settings(*both)) == both


def holding(code, *fields):
    return encode(["Reply", 0, Ext(code, encode(fields))])


@pytest.mark.parametrize(
    "body",
    [
        pickle.dumps(Reply(0)),
        encode(["Path", "x"]),
        holding(2, "SystemExit", []),
        holding(0, "object", [1], bytes(8)),
        holding(0, "float32", [3], bytes(8)),
        holding(0, "float32", [3], [0, 0]),
        b"",
    ],
    ids=["a pickle", "another class", "another error", "pointers", "a short array", "a missing buffer", "nothing"],
)
def test_anything_but_listed_data_is_refused(body):
    assert new_codec().decode(holding(0, "float32", [2], bytes(8))).result.tolist() == [0, 0]
    with pytest.raises(MalformedMessage):
        new_codec().decode(body)
