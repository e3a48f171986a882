"""Starting a server: its socket, its store, its workers and its HTTP processes."""

import asyncio
import ipaddress
import logging
import resource
import signal
import socket
from contextlib import ExitStack
from dataclasses import replace

from litesplit.api.http.processes import BACKLOG, grpc_server_class, host_and_port, serve_http
from litesplit.api.service.counters import Counters, new_counters
from litesplit.api.service.preload.loader import preload
from litesplit.config import Config
from litesplit.errors import BadConfiguration, StoreUnavailable
from litesplit.logs import configure_logging
from litesplit.store.models import ModelStore
from litesplit.system.threads import default_processes
from litesplit.workers.pool.supervisor import Supervisor, worker_devices

log = logging.getLogger(__name__)
_OPEN_FILES = 1 << 16
# For each HTTP process, of which there are at least as many as workers. Where those compute on the same cores,
# far fewer requests get through.
_CORES_FOR_HTTP_BESIDE_GPUS, _CORES_FOR_HTTP_BESIDE_CPU_WORKERS = 2, 4


def run_server(config: Config) -> None:
    configure_logging()
    _raise_open_file_limit()
    devices = worker_devices(config)
    with _listen(config) as listener, ExitStack() as held:
        if config.grpc_port is not None:
            grpc_server_class()
            reserved = held.enter_context(reserve_port(listener, config.grpc_port))
            config = replace(config, grpc_port=reserved.getsockname()[1])
        try:
            ModelStore(config.store).prepare()
        except StoreUnavailable as error:
            raise BadConfiguration(f"--store {config.store} cannot be used. {error}") from error
        if config.ray_address:
            from litesplit.workers.cluster.connection import connect

            connect(config.ray_address)
            # Ray's handler raises SystemExit, which would wait for native code, and is lost in a finalizer.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        elif config.device == "auto" and devices[0] == "cpu":
            log.warning("torch sees no NVIDIA GPU, so models run on the CPU")
        has_cores_to_itself = bool(config.ray_address) or devices[0] != "cpu"
        cores_each = _CORES_FOR_HTTP_BESIDE_GPUS if has_cores_to_itself else _CORES_FOR_HTTP_BESIDE_CPU_WORKERS
        processes = config.http_workers or max(default_processes(cores_each), len(devices))
        with Supervisor(config, devices) as supervisor:
            counters = new_counters(processes)
            if config.load:
                loaded = asyncio.run(preload(config, supervisor.specs, Counters(counters, 0)))
                config = replace(config, warm=(*loaded, *config.warm))
            host, port = listener.getsockname()[:2]
            address = f"http://{host_and_port(host, port)}"
            if config.grpc_port:
                address += f" and gRPC on {host_and_port(host, config.grpc_port)}"
            where = ", ".join(devices) or "the Ray cluster"
            log.info("Serving %s with workers on %s, and the store %s", address, where, config.store)
            serve_http(config, supervisor.specs, listener, counters, processes)


def _raise_open_file_limit() -> None:
    """Allow more descriptors: each connection holds one, as does each large request on its way to a worker."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES))
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except ValueError as error:
        log.warning("Cannot raise the limit on open files from %d to %d: %s", soft, wanted, error)


def _listen(config: Config) -> socket.socket:
    try:
        found = socket.getaddrinfo(config.host or "0.0.0.0", config.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda candidate: candidate[0] != socket.AF_INET)
        if not ipaddress.ip_address(address[0]).is_loopback and not (config.allow_open_access or config.api_keys):
            raise BadConfiguration(
                f"--host {config.host} lets other machines upload and run models: "
                "set LITESPLIT_API_KEYS, or add --allow-open-access if you mean that."
            )
        return socket.create_server(address[:2], family=family, backlog=BACKLOG)
    except OSError as error:
        raise BadConfiguration(f"Cannot listen on {config.host} port {config.port}: {error.strerror}.") from error


def reserve_port(beside: socket.socket, port: int) -> socket.socket:
    """A socket on the host of `beside` that accepts nothing, and keeps other servers off the port while it is open.

    gRPC takes no open socket, so each HTTP process listens on the port by itself, with SO_REUSEPORT.
    """
    host = beside.getsockname()[0]
    try:
        # Without SO_REUSEPORT, since two servers would otherwise share the port and split its connections.
        with socket.create_server((host, port), family=beside.family) as trial:
            address = trial.getsockname()
        holder = socket.socket(beside.family)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        # SO_REUSEADDR passes over an earlier run's closed connections, but if left on would let the trial above pass.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        raise BadConfiguration(f"Cannot listen for gRPC on {host} port {port}: {error.strerror}.") from error
    return holder
