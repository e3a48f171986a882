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
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.ipc.messages import StepOutcome
from litesplit.workers.pool.link import Delivery

# Most requests end sooner, and are spared the cost of a watcher.
_WATCH_AFTER_SECONDS = 0.05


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
            await response(scope, receive, send)
            if "is_cut_off" not in state:
                outcome = StepOutcome.SENT
        finally:
            delivery.settle(outcome)
            del state["delivery"]


class CancelOnDisconnect:
    """Cancels the block and raises `ClientDisconnect` if the client leaves, so that it costs no worker's time.

    Use it after the body has been read, since it consumes the request's messages.
    """

    __slots__ = ("_is_disconnected", "_request", "_task", "_watcher")

    def __init__(self, request: Request) -> None:
        self._request = request
        self._task = asyncio.current_task()
        self._is_disconnected = False

    def __enter__(self) -> None:
        self._watcher: asyncio.TimerHandle | asyncio.Task[None]
        self._watcher = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._start)

    def _start(self) -> None:
        self._watcher = start_task(self._watch(), "Watching for a disconnect")

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        assert self._task
        self._is_disconnected = self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watcher.cancel()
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
