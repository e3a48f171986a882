import asyncio
from unittest.mock import Mock

import numpy as np
import pytest
import uvicorn
from uvicorn.server import ServerState

from benchmarks.load import binary_outputs, binary_post
from litesplit.api.http.buffers import Buffers
from litesplit.api.http.protocol import HttpProtocol
from litesplit.config import Limits
from tests.graphs import scaler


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
