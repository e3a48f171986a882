"""What the lifespan and `RequestMiddleware` keep in a request's scope."""

from fastapi import Request

from litesplit.api.service import Service


def service_of(request: Request) -> Service:
    service: Service = request.scope["state"]["service"]
    return service


def header(request: Request, name: bytes) -> bytes:
    """The value of the header with this lower-case name, or empty bytes."""
    value: bytes = request.scope["state"]["headers"].get(name, b"")
    return value
