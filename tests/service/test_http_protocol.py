import asyncio
from unittest.mock import Mock

import numpy as np
import pytest
import uvicorn
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from benchmarks.load import binary_outputs, binary_post
from litesplit.api.http.buffers import Buffers
from litesplit.api.http.protocol import HttpProtocol
from litesplit.config import Limits
from tests.graphs import scaler


def test_uvicorn_still_has_the_internals_that_are_overridden_or_used():
    """If one is gone, adapt `HttpProtocol` or `processes.py` before the bound on uvicorn's version is raised."""
    used = {
        "protocol": "connection_made connection_lost data_received on_headers_complete on_body on_message_complete "
        "on_response_complete resume_writing send_400_response app_state cycle flow loop pipeline scope "
        "timeout_keep_alive transport",
        "cycle": "body keep_alive message_event response_complete scope waiting_for_100_continue",
        "flow": "pause_reading read_paused resume_reading",
        "server": "startup shutdown server_state should_exit started",
    }

    async def missing():
        config = uvicorn.Config(Response(), log_config=None, ws="none", interface="asgi3")
        protocol = HttpToolsProtocol(config, ServerState(), {})
        protocol.connection_made(Mock(get_extra_info=lambda *_: None))
        protocol.data_received(b"GET / HTTP/1.1\r\n\r\n")
        await asyncio.gather(*protocol.tasks)
        owners = {
            "protocol": protocol,
            "cycle": protocol.cycle,
            "flow": protocol.flow,
            "server": uvicorn.Server(config),
        }
        return [
            f"{key}.{name}" for key, names in used.items() for name in names.split() if not hasattr(owners[key], name)
        ]

    assert asyncio.run(missing()) == []


@pytest.mark.parametrize("sizes", [[100_000], [10, 100_000], [100_000, 1, 1, 100_000], [100_000, 100_000], [5, 5]])
def test_parts_that_arrive_in_one_read_reach_the_application_in_order(sizes):
    parts = [bytes([number]) * size for number, size in enumerate(sizes)]
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])
    received = []

    async def app(scope, receive, send):
        received.append(await receive())
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def serve():
        state = ServerState()
        protocol = HttpProtocol(
            uvicorn.Config(app, log_config=None, ws="none"), state, {"buffers": Buffers(Limits()), "timeout": 60}
        )
        protocol.connection_made(Mock(get_extra_info=lambda *_: None))
        protocol.data_received(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks)
        await asyncio.gather(*state.tasks)

    asyncio.run(serve())
    (message,) = received
    assert (type(message["body"]), message["body"], message["more_body"]) == (bytes, b"".join(parts), False)


@pytest.mark.parametrize("count", [50_000, 2_000_000], ids=["a few parts", "more parts than are joined"])
def test_a_large_body_arrives_whole(api, count):
    x = np.arange(count, dtype=np.float32)[None]
    post = binary_post(api.http.base_url, api.upload(scaler(shape=x.shape)), {"x": x})
    assert binary_outputs(post.send()) == (2 * x).tobytes()
