"""Serving HTTP on a socket that is already open, in this process or in several children."""

import logging
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence

import uvicorn

from app.api.application import create_app
from app.api.counters import Counters
from app.api.http_protocol import HttpProtocol
from app.config import Config
from app.heap import keep_freed_memory
from app.logs import configure_logging
from app.workers.processes import ending, spawn
from app.workers.seat import Seat

log = logging.getLogger(__name__)
BACKLOG = 2048
_STOPS = signal.SIGTERM, signal.SIGINT
_POLL_SECONDS = 0.2


def serve_http(config: Config, seats: Sequence[Seat], listener: socket.socket, counters: int) -> None:
    if config.http_workers == 1:
        _serve(config, seats, listener, Counters(counters, 0))
        return
    stopping = threading.Event()
    for stop in _STOPS:
        signal.signal(stop, lambda *_: stopping.set())
    descriptors = listener.fileno(), counters, *(descriptor for seat in seats for descriptor in seat.descriptors)

    def start(index: int) -> "subprocess.Popen[bytes]":
        return spawn(_child, config, seats, listener.fileno(), counters, index, descriptors=descriptors)

    children = [start(index) for index in range(config.http_workers)]
    while not stopping.wait(_POLL_SECONDS):
        for index, child in enumerate(children):
            if child.poll() is not None:
                log.warning("Replacing the HTTP process %d, which ended with %s", child.pid, ending(child.returncode))
                child.communicate()
                children[index] = start(index)
    # While any process has it open, the kernel would go on accepting connections that nobody answers.
    listener.close()
    for child in children:
        child.terminate()
    for child in children:
        child.communicate()


def _child(config: Config, seats: Sequence[Seat], listener: int, counters: int, index: int) -> None:
    configure_logging()
    _serve(config, seats, socket.socket(fileno=listener), Counters(counters, index))


def _serve(config: Config, seats: Sequence[Seat], listener: socket.socket, counters: Counters) -> None:
    if config.ray_address:
        from app.workers.cluster.connection import connect

        connect(config.ray_address)
    keep_freed_memory()
    settings = uvicorn.Config(
        create_app(config, seats, counters),
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        http=HttpProtocol,
        ws="none",
        backlog=BACKLOG,
        timeout_graceful_shutdown=int(config.timeout) + 5,
    )
    server = uvicorn.Server(settings)
    # Once it has finished what it accepted, uvicorn raises the signal again, which would skip our own clean-up.
    for stop in _STOPS:
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])
