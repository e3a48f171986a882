"""gRPC's reflection service, through which a tool such as grpcurl learns the methods and their messages."""

from collections.abc import AsyncIterator
from typing import Any

from grpc.aio import EOF
from grpc_reflection.v1alpha import reflection, reflection_pb2

from litesplit.api.grpc import wire
from litesplit.api.grpc.calls import GrpcCall, Method
from litesplit.api.grpc.health import HEALTH
from litesplit.api.grpc.methods import INFERENCE
from litesplit.errors import NoWorker

# The two versions have the same messages.
METHODS = [Method(f"/grpc.reflection.{each}.ServerReflection/ServerReflectionInfo") for each in ("v1", "v1alpha")]
_SERVICER = reflection.aio.ReflectionServicer([INFERENCE.full_name, HEALTH.full_name, reflection.SERVICE_NAME])


async def _requests(call: GrpcCall) -> AsyncIterator[Any]:
    while (message := await call.read_until_stopping()) is not EOF:
        if message is None:
            raise NoWorker("The server is stopping: ask another.")
        yield wire.parsed(reflection_pb2.ServerReflectionRequest, message)


async def reflect(call: GrpcCall) -> None:
    async for response in _SERVICER.ServerReflectionInfo(_requests(call), call.context):
        await call.write(response.SerializeToString())
