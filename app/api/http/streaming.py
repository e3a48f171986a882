"""A reply that is encoded only as fast as its client reads it."""

import asyncio
from collections.abc import Iterator, Mapping
from functools import partial

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from litesplit.api.codec.offload import in_thread
from litesplit.api.codec.replies import Buffer, next_part


class StreamedResponse(Response):
    """Sends `pieces`, which are made in a thread. They keep `held` bytes in memory until the last is sent."""

    # FastAPI reads this on every response that a route returns.
    background = None

    def __init__(self, request: Request, pieces: Iterator[Buffer], held: int, headers: Mapping[str, str]) -> None:
        self.pieces, self.held, self.state = pieces, held, request.scope["state"]
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.state["share"].release()
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        connection = self.state["connection"]
        connection.reply_bytes = self.held
        try:
            while part := await in_thread(partial(next_part, self.pieces)):
                if not connection.transport.is_closing():
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                if connection.transport.is_closing():
                    self.state["is_cut_off"] = True
                    # uvicorn takes a return for a fault of ours until it has seen the connection end.
                    await asyncio.sleep(0)
                    break
            else:
                await send({"type": "http.response.body"})
        finally:
            connection.reply_bytes = 0
