"""Starting a server: its socket, its store, its workers and its HTTP process."""

import ipaddress
import logging
import resource
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

import uvicorn

from app.api.application import create_app
from app.config import Config
from app.errors import BadConfiguration
from app.logs import configure_logging
from app.store.models import ModelStore
from app.workers.seat import Seat
from app.workers.supervisor import Supervisor, worker_devices

log = logging.getLogger(__name__)
_BACKLOG = 2048
_OPEN_FILES = 1 << 16


def run_server(config: Config) -> None:
    configure_logging()
    _raise_open_file_limit()
    devices = worker_devices(config)
    with _listen(config) as listener:
        ModelStore(config.store).check_format()
        if config.device == "auto" and devices[0] == "cpu":
            log.warning("torch sees no NVIDIA GPU, so delegated partitions run on its CPU device")
        host, port = listener.getsockname()[:2]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info(
            "Serving %s (try %s/docs) with workers on %s, and the store %s",
            address,
            address,
            ", ".join(devices),
            config.store,
        )
        with Supervisor(config, devices) as supervisor:
            _serve_http(config, supervisor.seats, listener)


def _raise_open_file_limit() -> None:
    """Each connection, and each large request on its way to a worker, holds a descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, _OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES)), hard)
        )


def _listen(config: Config) -> socket.socket:
    try:
        found = socket.getaddrinfo(config.host or "0.0.0.0", config.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda candidate: candidate[0] != socket.AF_INET)
        if not ipaddress.ip_address(address[0]).is_loopback and not config.allow_open_access:
            raise BadConfiguration(
                f"--host {config.host} lets other machines upload and run models: "
                "add --allow-open-access if you mean that."
            )
        return socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except OSError as error:
        raise BadConfiguration(f"Cannot listen on {config.host} port {config.port}: {error.strerror}.") from error


def _serve_http(config: Config, seats: Sequence[Seat], listener: socket.socket) -> None:
    settings = uvicorn.Config(
        create_app(config, seats),
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        backlog=_BACKLOG,
        timeout_graceful_shutdown=int(config.timeout) + 5,
    )
    # Once it has finished what it accepted, uvicorn raises the signal again, which would skip our own clean-up.
    for stop in signal.SIGTERM, signal.SIGINT:
        signal.signal(stop, lambda *_: None)
    uvicorn.Server(settings).run([listener])
