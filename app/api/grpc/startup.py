"""What a server needs before it starts gRPC: the library, and the port."""

import os
import socket
from typing import TYPE_CHECKING

from litesplit.errors import BadConfiguration

if TYPE_CHECKING:
    from litesplit.api.grpc.server import GrpcServer


def grpc_server_class() -> "type[GrpcServer]":
    # Our children run a new interpreter at once, and gRPC would otherwise stall and log at each of their forks.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        from litesplit.api.grpc.server import GrpcServer
    except ImportError as error:
        raise BadConfiguration(f"--grpc-port needs the extra grpc ({error}): pip install '.[grpc]'.") from error
    return GrpcServer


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


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
