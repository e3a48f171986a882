"""Cancelling a request whose client has disconnected, so that it never reaches a worker's batch."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

from litesplit.workers.background_tasks import start_task

# Most requests end sooner, and are spared the cost of a watcher.
_WATCH_AFTER_SECONDS = 0.05


class CancelOnDisconnect:
    """Cancels the block and raises `ClientDisconnect` if the client leaves.

    Use it after the body has been read, since it consumes the request's messages.
    """

    __slots__ = ("_is_disconnected", "_request", "_task", "_watcher")

    def __init__(self, request: Request) -> None:
        self._request, self._task, self._is_disconnected = request, asyncio.current_task(), False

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
