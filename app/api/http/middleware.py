"""What every request passes through. Inference goes from here straight to its route, past the framework's layers."""

import logging
import re
import time
from collections.abc import Awaitable, Callable
from random import getrandbits

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from litesplit.api.http.access import HEALTH, Access
from litesplit.api.http.errors import response_for
from litesplit.api.routes import infer, v2_infer
from litesplit.api.service import Service
from litesplit.config import Config
from litesplit.logs import printable, request_id

log = logging.getLogger(__name__)
_CALLERS_ID = re.compile(rb"[\w.:-]{1,64}")
_V2_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_METHODS = ("GET", "HEAD", "POST", "DELETE")
Route = Callable[[Request], Awaitable[Response]]


def _lean_route(scope: Scope) -> tuple[Route, str] | None:
    if scope["method"] != "POST":
        return None
    if scope["path"] == "/infer":
        return infer.infer, "/infer"
    if found := _V2_INFER.fullmatch(scope["path"]):
        scope["path_params"] = {"name": found[1], "version": found[2]}
        return v2_infer.infer, "/v2/models/{name}/infer"
    return None


class RequestMiddleware:
    def __init__(self, app: ASGIApp, config: Config) -> None:
        self.app, self.access, self.logs_all = app, Access(config), config.access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start, status, state = time.perf_counter(), 0, scope["state"]
        service: Service = state["service"]
        headers = state["headers"] = dict(scope["headers"])
        state["buffered_bytes"] = 0
        tag = headers.get(b"x-request-id", b"")
        tag = tag if _CALLERS_ID.fullmatch(tag) else b"%016x" % getrandbits(64)
        request_id.set(tag.decode())

        async def tagged(message: Message) -> None:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", tag)]
            await send(message)

        lean = _lean_route(scope)
        try:
            self.access.check(scope["method"], scope["path"], headers)
            await (await lean[0](Request(scope, receive)) if lean else self.app)(scope, receive, tagged)
        except Exception as error:
            reply = response_for(scope, error)
            if not status:
                await reply(scope, receive, tagged)
        finally:
            service.buffered_bytes -= state["buffered_bytes"]
        route = lean[1] if lean else getattr(scope.get("route"), "path", "other")
        method, seconds = scope["method"] if scope["method"] in _METHODS else "other", time.perf_counter() - start
        service.usage.request(method, route, status, seconds)
        is_routine = scope["path"] in HEALTH or (status < 400 and (lean or route in ("/metrics", "/workers")))
        if self.logs_all or not is_routine:
            path = printable(scope["path"][:200])
            fields = {"method": method, "path": path, "status": status, "ms": round(1000 * seconds, 2)}
            log.info("%s %s %d", method, path, status, extra={"fields": fields | {"code": state.get("error_code")}})
