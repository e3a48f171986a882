import asyncio
import pickle
from contextlib import closing

import msgpack
import numpy as np
import pytest
import uvloop

from litesplit import errors
from litesplit.engine.media.formats import File
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.engine.tflite.dtypes import OPAQUE, DType
from litesplit.workers.cluster import tcp_channel, wire
from litesplit.workers.ipc.messages import Infer, Predict, SequenceStep, Warm
from litesplit.workers.pool.link import WorkerEnded

each_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


async def echoed(messages, secret=None):
    """What comes back before the connection ends, and whether the caller was let in."""
    admitted = []

    async def echo(channel):
        admitted.append(channel)
        async for message in channel:
            channel.send(message)

    server, endpoint = await tcp_channel.listen("127.0.0.1", echo)
    endpoint = endpoint if secret is None else endpoint._replace(secret=secret)
    with closing(server), closing(await tcp_channel.open_channel(endpoint)) as channel:
        for message in messages:
            channel.send(message)
        replies = aiter(channel)
        received = [await anext(replies) for _ in messages] if secret is None else [r async for r in replies]
        return received, bool(admitted)


@each_loop
def test_messages_of_any_size_arrive_whole_and_in_order(run):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 100, 65_535, 65_536, 65_537, 700_001, 9_000_000]
    sent = [[rng.integers(256, size=size, dtype=np.uint8) for size in rng.choice(sizes, n % 4)] for n in range(40)]
    received, _ = run(echoed(sent))
    assert [[x.tobytes() for x in arrays] for arrays in received] == [[x.tobytes() for x in arrays] for arrays in sent]


def crossed(message):
    return wire.decode(*wire.encode(message, 16))


@pytest.mark.parametrize("dtype", sorted({*DType} - OPAQUE))
def test_an_array_keeps_its_type_shape_and_values(dtype):
    whole = (np.arange(24) % 5).astype(dtype.numpy).reshape(4, 6)
    for sent in whole, whole.T, whole[:, ::2], whole[:0], whole[1, 1, ...]:
        got = crossed(sent)
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())


def test_jobs_and_errors_arrive_as_they_were_sent():
    inputs = {"f": Files([File("\udcff é", b"1")], Settings(mean=0.5)), "s": np.array([[b"a\0"], [b""]], object)}
    saved = Settings(task="detection", labels=["a"], mean=1, resize="crop")
    for sent in [
        wire.RemoteCall(
            1,
            Infer("m", "k", inputs, TargetOptions(), Precision.FP16, SequenceStep("s", True, False), top_k=2**70),
            1,
            None,
        ),
        wire.RemoteCall(2, Warm("m", ["k"], [(TargetOptions("auto"), Precision.FAST)], 60), float("inf"), "r"),
        Predict("m", "k", ["a", ("b", np.uint8([1]))], {}, TargetOptions(), Precision.EXACT, Settings(), saved),
        *(wire.RemoteReply(3, error, 4) for error in (errors.TooLarge("why"), WorkerEnded(True), wire.NeedsModel())),
    ]:
        assert repr(crossed(sent)) == repr(sent).replace("<TargetName.TORCH: 'torch'>", "'torch'")


@pytest.mark.parametrize(
    "body",
    [
        pickle.dumps(SequenceStep("s", True, False)),
        msgpack.packb([msgpack.ExtType(0, b"Path"), "x"]),
        msgpack.packb([msgpack.ExtType(0, b"array"), "object", [1], bytes(8)]),
        msgpack.packb([msgpack.ExtType(0, b"array"), "float32", [3], bytes(8)]),
        msgpack.packb([msgpack.ExtType(0, b"array"), "float32", [3], 0]),
        b"",
    ],
    ids=["a pickle", "an unlisted class", "an array of pointers", "a short array", "a missing buffer", "nothing"],
)
def test_anything_but_listed_data_ends_the_connection(body, monkeypatch, caplog):
    async def sent():
        server, endpoint = await tcp_channel.listen("127.0.0.1", lambda channel: anext(aiter(channel), None))
        with closing(server), closing(await tcp_channel.open_channel(endpoint)) as channel:
            channel.send(None)
            return [reply async for reply in channel]

    monkeypatch.setattr(tcp_channel, "encode", lambda *_: (body, []))
    assert asyncio.run(sent()) == [] and "over a bad message" in caplog.text


@each_loop
def test_a_caller_without_the_secret_is_not_heard(run, caplog):
    assert run(echoed(["hello", bytes(200_000)], secret=bytes(32))) == ([], False)
    assert "Refusing a connection" in caplog.text


@each_loop
def test_a_silent_caller_is_turned_away(run, monkeypatch):
    async def silent():
        server, endpoint = await tcp_channel.listen("127.0.0.1", pytest.fail)
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        with closing(server), closing(writer):
            return await reader.read()

    monkeypatch.setattr(tcp_channel, "_HANDSHAKE_SECONDS", 0.01)
    assert run(silent()) == b""
