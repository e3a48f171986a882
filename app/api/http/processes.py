"""Serving HTTP on a socket that is already open, and gRPC beside it, in this process or in several children."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import uvicorn

from litesplit.api.http.application import create_app
from litesplit.api.http.protocol import HttpProtocol
from litesplit.api.service.counters import Counters
from litesplit.config import Config
from litesplit.errors import BadConfiguration
from litesplit.logs import configure_logging
from litesplit.system.heap import keep_freed_memory
from litesplit.system.processes import ChildProcess, describe_exit
from litesplit.workers.ipc.supervision import WorkerSpec

if TYPE_CHECKING:
    from litesplit.api.grpc.server import GrpcServer

log = logging.getLogger(__name__)
BACKLOG = 2048
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_POLL_SECONDS = 0.2


def serve_http(
    config: Config, specs: Sequence[WorkerSpec], listener: socket.socket, counters: int, processes: int
) -> None:
    if processes == 1:
        _serve(config, specs, listener, Counters(counters, 0))
        return
    # An Event would deadlock if the handler ran while this thread held its lock.
    received: list[int] = []
    for stop in _STOP_SIGNALS:
        signal.signal(stop, lambda number, _: received.append(number))
    descriptors = listener.fileno(), counters, *(descriptor for spec in specs for descriptor in spec.descriptors)

    def start(index: int) -> ChildProcess:
        child = ChildProcess(f"http-{index}", descriptors=descriptors)
        child.serve(partial(_child, config, specs, listener.fileno(), counters, index))
        return child

    children = [start(index) for index in range(processes)]
    while not received:
        for index, child in enumerate(children):
            if (status := child.exit_status()) is not None:
                log.warning("Replacing the HTTP process %d, which ended with %s", child.pid, describe_exit(status))
                child.close()
                children[index] = start(index)
        time.sleep(_POLL_SECONDS)
    # While any process has it open, the kernel would go on accepting connections that nobody answers.
    listener.close()
    for child in children:
        child.terminate()
    for child in children:
        with child:
            child.exit_status(wait=True)


def _child(config: Config, specs: Sequence[WorkerSpec], listener: int, counters: int, index: int) -> None:
    configure_logging()
    _serve(config, specs, socket.socket(fileno=listener), Counters(counters, index))


def grpc_server_class() -> "type[GrpcServer]":
    # Our children run a new interpreter at once, and gRPC would otherwise stall and log at each of their forks.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        from litesplit.api.grpc.server import GrpcServer
    except ImportError as error:
        raise BadConfiguration(f"--grpc-port needs the extra grpc ({error}): pip install '.[grpc]'.") from error
    return GrpcServer


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _WithGrpc(uvicorn.Server):
    """Starts gRPC over the lifespan's service, and drains the two together before the lifespan ends."""

    def __init__(self, settings: uvicorn.Config, address: str) -> None:
        super().__init__(settings)
        self._new_grpc = partial(grpc_server_class(), address=address)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self._grpc = self._new_grpc(self.lifespan.state["service"], self.lifespan.state["buffers"])
            await self._grpc.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for its tasks.
        draining = asyncio.create_task(self._grpc.stop((self.config.timeout_graceful_shutdown or 1) - 1))
        self.server_state.tasks.add(draining)
        draining.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)
        await draining


def _serve(config: Config, specs: Sequence[WorkerSpec], listener: socket.socket, counters: Counters) -> None:
    if config.ray_address:
        from litesplit.workers.cluster.connection import connect

        connect(config.ray_address)
    keep_freed_memory()
    settings = uvicorn.Config(
        create_app(config, specs, counters),
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        http=HttpProtocol,
        ws="none",
        backlog=BACKLOG,
        root_path=config.root_path,
        timeout_keep_alive=config.keep_alive,
        timeout_graceful_shutdown=int(config.timeout) + 5,
    )
    if config.grpc_port is None:
        server = uvicorn.Server(settings)
    else:
        server = _WithGrpc(settings, host_and_port(listener.getsockname()[0], config.grpc_port))
    # Once it has finished what it accepted, uvicorn raises the signal again, which would skip our own clean-up.
    for stop in _STOP_SIGNALS:
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])
