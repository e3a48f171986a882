"""gRPC's own services: health, and reflection, through which a tool such as grpcurl learns the methods."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from grpc.aio import EOF
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from litesplit.api.codec.replies import Buffer
from litesplit.api.grpc import wire
from litesplit.api.grpc.calls import GrpcCall, Method, only_message
from litesplit.api.grpc.methods import INFERENCE
from litesplit.errors import MalformedRequest, NoWorker, UnknownRoute

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_Response = health_pb2.HealthCheckResponse
# The empty name stands for the whole server.
_SERVICES = "", INFERENCE.full_name, _HEALTH.full_name
# These calls need no key, so little time is given to a message that might be huge.
_MESSAGE_SECONDS, _MAX_MESSAGE_BYTES = 2, 1024
_WATCH_SECONDS = 0.25
_SERVICER = reflection.aio.ReflectionServicer([INFERENCE.full_name, _HEALTH.full_name, reflection.SERVICE_NAME])


async def _asked_service(call: GrpcCall) -> str:
    message = await only_message(call.context, _MESSAGE_SECONDS)
    if len(message) > _MAX_MESSAGE_BYTES:
        raise MalformedRequest(f"The message has over {_MAX_MESSAGE_BYTES} bytes: send only a service's name.")
    return str(wire.parsed(health_pb2.HealthCheckRequest, message).service)


def _status(call: GrpcCall, service: str) -> Any:
    if service not in _SERVICES:
        return _Response.SERVICE_UNKNOWN
    return _Response.SERVING if call.service.is_ready and not call.shared.stopping.is_set() else _Response.NOT_SERVING


async def _check(call: GrpcCall, _: bytes) -> list[Buffer]:
    if (service := await _asked_service(call)) not in _SERVICES:
        raise UnknownRoute(f"There is no service {service[:80]!r}: ask for {INFERENCE.full_name}, or for none.")
    return [_Response(status=_status(call, service)).SerializeToString()]


async def _watch(call: GrpcCall) -> None:
    """Send the service's status, and then each change of it, until the server stops."""
    service = await _asked_service(call)
    stopping = call.shared.stopping
    sent = None
    while True:
        is_last = stopping.is_set()
        if (status := _status(call, service)) != sent:
            await call.write(_Response(status=status).SerializeToString())
            sent = status
        if is_last:
            raise NoWorker("The server is stopping: watch another.")
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _WATCH_SECONDS)


async def _requests(call: GrpcCall) -> AsyncIterator[Any]:
    while (message := await call.read_until_stopping()) is not EOF:
        if message is None:
            raise NoWorker("The server is stopping: ask another.")
        yield wire.parsed(reflection_pb2.ServerReflectionRequest, message)


async def _reflect(call: GrpcCall) -> None:
    async for response in _SERVICER.ServerReflectionInfo(_requests(call), call.context):
        await call.write(response.SerializeToString())


UNARY = {Method(f"/{_HEALTH.full_name}/Check", is_health=True): _check}
STREAMS = {
    Method(f"/{_HEALTH.full_name}/Watch", is_health=True): _watch,
    # The two versions have the same messages.
    Method("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"): _reflect,
    Method("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"): _reflect,
}
