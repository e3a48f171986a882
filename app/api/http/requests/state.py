"""What the lifespan, `RequestMiddleware` and `DirectRoute` keep in a request's scope."""

from fastapi import Request
from starlette.types import Scope

from litesplit.api.http.buffers import BodyAllowance
from litesplit.api.service.service import Service
from litesplit.workers.pool.link import Delivery


def service_of(request: Request) -> Service:
    service: Service = request.scope["state"]["service"]
    return service


def delivery_of(request: Request) -> Delivery:
    delivery: Delivery = request.scope["state"]["delivery"]
    return delivery


def allowance_of(request: Request) -> BodyAllowance:
    allowance: BodyAllowance = request.scope["state"]["allowance"]
    return allowance


def route_path(scope: Scope) -> str:
    """The path as it arrived. uvicorn puts `--root-path` before it."""
    path: str = scope["path"]
    return path.removeprefix(scope["root_path"])


def header(request: Request, name: bytes) -> bytes:
    """The value of the header with this lower-case name, or empty bytes."""
    value: bytes = request.scope["state"]["headers"].get(name, b"")
    return value
