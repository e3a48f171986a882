"""What every request passes through: its id, the access check, metrics and the access log."""

import re
import time
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from litesplit.api.http.access import HEALTH_PATHS, AccessControl
from litesplit.api.http.buffers import BodyAllowance
from litesplit.api.http.errors import response_for
from litesplit.api.http.replying import DirectRoute
from litesplit.api.http.requests.state import route_path
from litesplit.api.service.service import Service
from litesplit.config import Config
from litesplit.logs import begin_request, log_request, printable

_ORIGIN = re.compile(rb"^https?://[^/]*")
# Inference on /v2 is counted under one route, with or without a version in its path.
_ROUTE_LABELS = {"/v2/models/{name}/versions/{version}/infer": "/v2/models/{name}/infer"}
# Successes on these are too frequent to log unless --access-log asks for them.
_QUIET_ROUTES = frozenset({"/infer", "/models/{id}/predict", "/v2/models/{name}/infer", "/metrics", "/workers"})
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")


def _without_origin(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """A redirect's headers, with a path alone as its location, since a proxy changes the scheme and the host."""
    return [(name, _ORIGIN.sub(b"", value) if name == b"location" else value) for name, value in headers]


class RequestMiddleware:
    def __init__(self, app: ASGIApp, config: Config, direct_routes: Sequence[DirectRoute]) -> None:
        """A request for one of the `direct_routes` goes straight to it, past the application's own layers."""
        self.app = app
        self.direct_routes = direct_routes
        self.access = AccessControl(config)
        self.logs_all = config.access_log

    def _app_for(self, scope: Scope, method: str, path: str) -> ASGIApp:
        for route in self.direct_routes if method == "POST" else ():
            if found := route.path_regex.match(path):
                scope["route"], scope["path_params"] = route, found.groupdict()
                return route.app
        return self.app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start = time.perf_counter()
        status = 0
        state = scope["state"]
        service: Service = state["service"]
        headers = state["headers"] = dict(scope["headers"])
        allowance = state["allowance"] = BodyAllowance(state["buffers"], state["connection"].drop_body)
        identifier = begin_request(headers.get(b"x-request-id", b"").decode("latin-1")).encode()
        method, path = scope["method"], route_path(scope)
        if method == "HEAD":
            # uvicorn, whose own scope still says HEAD, leaves the body out.
            scope = {**scope, "method": "GET"}

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", identifier)]
                if status == 307:
                    message["headers"] = _without_origin(message["headers"])
            await send(message)

        try:
            state["caller"] = self.access.check(method, path, headers)
            await self._app_for(scope, method, path)(scope, receive, send_with_id)
        except Exception as error:
            reply = response_for(scope, error)
            if not status:
                await reply(scope, receive, send_with_id)
        finally:
            allowance.release()
            del state["allowance"]
        route = getattr(scope.get("route"), "path", "other")
        route = _ROUTE_LABELS.get(route, route)
        method = method if method in _METHODS else "other"
        seconds = time.perf_counter() - start
        service.usage.count_request(method, route, status, seconds)
        is_routine = path in HEALTH_PATHS or (status < 400 and route in _QUIET_ROUTES)
        if self.logs_all or not is_routine:
            log_request(method, printable(path[:200]), status, seconds, state.get("error_code"))
