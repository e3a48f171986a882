"""Replies, whole or streamed, to clients that may leave or read slowly."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from litesplit.api.codec.offload import in_thread
from litesplit.api.codec.replies import Buffer, next_part
from litesplit.workers.ipc.messages import StepOutcome
from litesplit.workers.pool.link import Delivery


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    body = content if isinstance(content, bytes) else orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


class DirectRoute(APIRoute):
    """Calls its endpoint with the request alone, sends the `Response` that it returns, and settles a step.

    It is for inference, where FastAPI's dependency solving would be much of a small request's cost.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        self.app = self._call_endpoint

    async def _call_endpoint(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        outcome = StepOutcome.NOT_SENT
        delivery = state["delivery"] = Delivery(state["caller"])
        try:
            response = await self.endpoint(Request(scope, receive))
            if delivery.tell_worker and state["connection"].has_client_left():
                raise ClientDisconnect
            # From here the client may see a 200, whatever becomes of the rest.
            outcome = StepOutcome.IN_DOUBT
            if type(response) is Response:
                state["connection"].join_head_and_body(scope)
            await response(scope, receive, send)
            if "is_cut_off" not in state:
                outcome = StepOutcome.SENT
        finally:
            delivery.settle(outcome)
            del state["delivery"]


class CancelOnDisconnect:
    """Cancels the block and raises `ClientDisconnect` if the client leaves, so that it costs no worker's time."""

    __slots__ = ("_connection", "_is_disconnected", "_task")

    def __init__(self, request: Request) -> None:
        self._connection = request.scope["state"]["connection"]
        self._task = asyncio.current_task()
        self._is_disconnected = False

    def __enter__(self) -> None:
        if not self._connection.watch(self._cancel):
            raise ClientDisconnect

    def _cancel(self) -> None:
        assert self._task
        self._is_disconnected = self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._connection.on_lost = None
        if self._is_disconnected and kind is asyncio.CancelledError and self._task and not self._task.uncancel():
            raise ClientDisconnect


class StreamedResponse(Response):
    """Sends `pieces`, made in a thread as fast as the client reads. They keep `held` bytes in memory until the end."""

    # FastAPI reads this on every response that a route returns.
    background = None

    def __init__(self, pieces: Iterator[Buffer], held: int, headers: Mapping[str, str]) -> None:
        self.pieces = pieces
        self.held = held
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        state["allowance"].release()
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        connection = state["connection"]
        connection.reply_bytes = self.held
        try:
            while part := await in_thread(partial(next_part, self.pieces)):
                if not connection.transport.is_closing():
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                if connection.transport.is_closing():
                    state["is_cut_off"] = True
                    # uvicorn takes a return for a fault of ours until it has seen the connection end.
                    await asyncio.sleep(0)
                    break
            else:
                await send({"type": "http.response.body"})
        finally:
            connection.reply_bytes = 0
