"""The gRPC server of one HTTP process. It runs on that process's event loop, over the same `Service`."""

from functools import partial

import grpc

from litesplit.api.grpc import standard_services
from litesplit.api.grpc.calls import Method, Shared, answer_counted_stream, answer_unary
from litesplit.api.grpc.methods import INFERENCE, METHODS
from litesplit.api.grpc.streaming import answer_stream
from litesplit.api.http.access import AccessControl
from litesplit.api.http.buffers import Buffers
from litesplit.api.service.service import Service

_LARGEST_MESSAGE = 2**31 - 1
_STREAM = Method(f"/{INFERENCE.full_name}/ModelStreamInfer", is_frequent=True)


class GrpcServer(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, service: Service, buffers: Buffers, address: str) -> None:
        self._shared = shared = Shared(service, buffers, AccessControl(service.config))
        options = {
            "grpc.so_reuseport": 1,
            "grpc.max_receive_message_length": min(service.config.limits.max_request_bytes, _LARGEST_MESSAGE),
            # Pings find the clients that are gone, whose calls would hold their messages for good.
            "grpc.keepalive_time_ms": 60_000,
            "grpc.keepalive_timeout_ms": 20_000,
            # Clients and proxies may ping as often as they like, where gRPC would close their connections.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.max_ping_strikes": 0,
        }
        self._server = grpc.aio.server(options=list(options.items()))
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        self._handlers = {_STREAM.path: stream(partial(answer_stream, shared, _STREAM))}
        for method, answer in (METHODS | standard_services.UNARY).items():
            self._handlers[method.path] = unary(partial(answer_unary, shared, method, answer))
        for method, streamed in standard_services.STREAMS.items():
            self._handlers[method.path] = stream(partial(answer_counted_stream, shared, method, streamed))
        self._server.add_generic_rpc_handlers([self])
        self._server.add_insecure_port(address)

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        """The handler of a call's method, which gRPC asks for."""
        return self._handlers.get(details.method)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, seconds: float) -> None:
        """Take no more calls, and give those that were accepted this long to end."""
        self._shared.stopping.set()
        await self._server.stop(seconds)
