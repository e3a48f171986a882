"""Clients that stall, trickle or never read, beside honest ones."""

import json
import select
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from litesplit.api.http import buffers
from litesplit.api.http.buffers import BodyAllowance, Buffers
from litesplit.config import Limits
from litesplit.errors import QueueFull
from tests.graphs import GraphBuilder, packed, scaler
from tests.service.client import at_once, own_server
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("slow clients")
TIMEOUT, BUFFERED = 2, 4 << 20


@pytest.fixture(scope="module")
def server():
    with own_server(timeout=TIMEOUT, max_buffered_bytes=BUFFERED, target="cpu") as api:
        net = GraphBuilder()
        filled = net.op("FILL", net.input((1,), "int32", name="n"), net.constant(0.125), shape=(-1,), dtype="float32")
        api.upload(packed(net.graph(filled)), name="fill")
        api.upload(scaler(), name="twice")
        yield api


def head(length, route="/infer", extra=""):
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\n{extra}Content-Length: {length}\r\n\r\n".encode()


def connect(api, sent=b""):
    connection = socket.create_connection(("127.0.0.1", api.server.port), timeout=30)
    connection.sendall(sent)
    return connection


def until_closed(connection, trickle=b"", pause=0.0):
    received, give_up = bytearray(), time.monotonic() + 30
    with connection, suppress(ConnectionError):
        while time.monotonic() < give_up:
            if not select.select([connection], [], [], 0.1)[0]:
                connection.sendall(trickle)
            elif part := connection.recv(1 << 16):
                received += part
                time.sleep(pause)
            else:
                break
        else:
            pytest.fail("the server kept the connection")
    return bytes(received)


def test_what_stalls_or_trickles_is_ended(server):
    form, stopped = "Content-Type: multipart/form-data; boundary=b\r\n", b"The body stopped"
    cases = [
        (b"", b"", b""),
        (b"POST /infer HTTP/1.1\r\nHo", b"", b""),
        (b"POST /infer HTTP/1.1\r\nX: ", b"x", b""),
        (b"GET /healthz HTTP/1.1\r\n\r\nGET /hea", b"l", b"200 OK"),
        (head(9000), b"", stopped),
        (head(9000) + b"{", b" ", stopped),
        (head(9000, "/models"), b" ", stopped),
        (head(9000, extra=form) + b"--b\r\n", b"x", stopped),
        (b"POST /infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n", stopped),
        (head(9000, "/nowhere"), b" ", b"unknown_route"),
        (b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 70_000, b"", b"headers are longer"),
        (b"GET /healthz HTTP/1.1\r\n\r\n" * 2000, b"", b""),
    ]
    replies = at_once(lambda case: until_closed(connect(server, case[0]), case[1]), cases)
    assert [wanted for (*_, wanted), reply in zip(cases, replies, strict=True) if wanted not in reply] == []
    assert "Traceback" not in server.server.log


def test_a_slow_and_steady_body_may_take_longer_than_the_timeout(server):
    def slowly():
        yield json.dumps({"model_id": "twice", "inputs": {"x": [[1, 2]]}}).encode()
        for _ in range(8 * TIMEOUT):
            time.sleep(0.2)
            yield b" " * 400

    assert "[[2.0,4.0]]" in server.http.post("/infer", content=slowly()).text


def test_stalled_bodies_give_way_to_others(server):
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(server, head(1 << 20) + bytes(BUFFERED // 16))) for _ in range(16)]
        while not (ended := select.select(stalled, [], [], 0)[0]):
            assert server.answer("twice", {"x": [[1, 2]]}) == [[2, 4]]
        assert b"LITESPLIT_MAX_BUFFERED_BYTES" in until_closed(ended[0])


def filling(count):
    body = json.dumps({"model_id": "fill", "inputs": {"n": [count]}}).encode()
    return head(len(body), extra="Connection: close\r\n") + body


def test_a_reply_that_nobody_reads_is_dropped_and_one_that_is_read_slowly_is_not(server):
    reply = until_closed(connect(server, filling(1_000_000)), pause=TIMEOUT / 60)
    assert reply.endswith(b"0\r\n\r\n") and b'"execution"' in reply
    with connect(server, filling(4_000_000)) as connection:
        wait_for(lambda: "Closing a connection whose client does not read" in server.server.log, 30)
        assert b'"execution"' not in until_closed(connection)
    assert np.array_equal(server.answer("fill", {"n": [600_000]}), np.full(600_000, 0.125))
    assert "Traceback" not in server.server.log


@pytest.mark.parametrize(("pace", "is_dropped"), [(0, True), (1, True), (100, False)])
@pytest.mark.parametrize("is_reply", [False, True])
def test_only_a_slow_client_loses_its_share_to_a_body_that_is_still_arriving(monkeypatch, is_reply, pace, is_dropped):
    now, dropped, pool = 0.0, [], Buffers(Limits(max_buffered_bytes=10_000))
    monkeypatch.setattr(buffers, "monotonic", lambda: now)
    holder = BodyAllowance(pool, lambda: dropped.append(True), is_reply)
    holder.add(9000)
    for _ in range(20):
        holder.wait()
        now += 0.1
        holder.moved(pace)
    holder.wait()
    now += 0.1
    with suppress(QueueFull):
        BodyAllowance(pool, pytest.fail).add(2000)
        assert pool.held == 2000
    assert bool(dropped) == is_dropped
