import asyncio
import pickle
from contextlib import closing

import numpy as np
import pytest
import uvloop

from litesplit.workers.cluster import tcp_channel
from litesplit.workers.ipc.codec import Codec
from litesplit.workers.ipc.messages import Reply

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
            channel.send(Reply(0, message))
        replies = aiter(channel)
        received = [(await anext(replies)).result for _ in messages] if secret is None else [r async for r in replies]
        return received, bool(admitted)


@each_loop
def test_messages_of_any_size_arrive_whole_and_in_order(run):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 100, 65_535, 65_536, 65_537, 700_001, 9_000_000]
    sent = [[rng.integers(256, size=size, dtype=np.uint8) for size in rng.choice(sizes, n % 4)] for n in range(40)]
    received, _ = run(echoed(sent))
    assert [[x.tobytes() for x in arrays] for arrays in received] == [[x.tobytes() for x in arrays] for arrays in sent]


def test_anything_but_a_message_ends_the_connection(monkeypatch, caplog):
    async def sent():
        server, endpoint = await tcp_channel.listen("127.0.0.1", lambda channel: anext(aiter(channel), None))
        with closing(server), closing(await tcp_channel.open_channel(endpoint)) as channel:
            channel.send(None)
            return [reply async for reply in channel]

    monkeypatch.setattr(Codec, "encode", lambda *_: pickle.dumps(Reply))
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
