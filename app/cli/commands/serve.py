import logging
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from platformdirs import user_data_path

from litesplit.cli import options
from litesplit.cli.options import exit_on_error
from litesplit.config import Config, Limits, compile_cache, tile_cache
from litesplit.engine.options import Kernels, TargetName
from litesplit.errors import BadConfiguration
from litesplit.logs import configure_logging

log = logging.getLogger(__name__)


def _env_list(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _api_keys() -> dict[str, bool]:
    keys: dict[str, bool] = {}
    for position, entry in enumerate(_env_list("LITESPLIT_API_KEYS"), 1):
        role, key = entry.split(":", 1) if ":" in entry else ("admin", entry)
        if role not in ("admin", "inference") or not key or not key.isascii() or key in keys:
            raise BadConfiguration(
                f"Entry {position} of LITESPLIT_API_KEYS is not admin:KEY or inference:KEY, with a new key in ASCII."
            )
        keys[key] = role == "admin"
    return keys


def _port_option(variable: str, default: int | None, meaning: str) -> Any:
    """A port's option. Kubernetes sets `<SERVICE>_PORT` to an address in every pod, and that is not meant for us."""

    def port(given: str | int) -> int | None:
        text = str(given).strip()
        if given == os.environ.get(variable) and re.match("(tcp|udp|sctp)://", text):
            configure_logging()
            log.warning("Ignoring %s=%s, which is the address of a Kubernetes Service or a Docker link", variable, text)
            return default
        if not text.isdecimal() or int(text) > 65535:
            raise typer.BadParameter(f"{text!r} is not a port from 0 to 65535.")
        return int(text)

    return typer.Option(envvar=variable, parser=port, metavar="PORT", help=f"{meaning} 0 takes a free one.")


def _root_path(given: str) -> str:
    parts = [part for part in given.strip().split("/") if part]
    if not all(re.fullmatch(r"[\w~@+-][\w~@+.-]*", part, re.ASCII) for part in parts):
        raise typer.BadParameter(f"{given!r} is not a path such as /litesplit, of ASCII letters, digits and ._~@+-.")
    return "".join(f"/{part}" for part in parts)


def _check_is_linux() -> None:
    if sys.platform != "linux":
        raise BadConfiguration(
            "The server needs Linux, and does not run on macOS or Windows: start it in Docker or WSL. "
            "The other commands and the Python package need no server."
        )


def serve(
    host: Annotated[str, typer.Option(envvar="LITESPLIT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _port_option("LITESPLIT_PORT", Config.port, "For HTTP.")] = Config.port,
    store: Annotated[
        str | None,
        typer.Option(
            envvar="LITESPLIT_STORE",
            help="Where models are kept: a folder, or s3://bucket/prefix.",
            show_default="your data folder",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            envvar="LITESPLIT_WORKERS", min=1, help="Processes that run models.", show_default="one for each GPU"
        ),
    ] = None,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
    target: Annotated[
        TargetName | None,
        typer.Option(
            envvar="LITESPLIT_TARGET", help="The default of every route.", show_default="torch on a GPU, or else auto"
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(envvar="LITESPLIT_TIMEOUT", min=0.001, max=86400, help="Seconds that a request may take.")
    ] = 60,
    allow_open_access: Annotated[
        bool,
        typer.Option(
            "--allow-open-access", envvar="LITESPLIT_ALLOW_OPEN_ACCESS", help="Serve beyond loopback with no API keys."
        ),
    ] = False,
    load: Annotated[
        list[Path] | None,
        typer.Option(
            envvar="LITESPLIT_LOAD",
            exists=True,
            metavar="FILE_OR_FOLDER",
            help="Store and warm these models first, each under its file's name.",
        ),
    ] = None,
    http_workers: Annotated[
        int | None,
        typer.Option(
            envvar="LITESPLIT_HTTP_WORKERS",
            min=1,
            max=256,
            help="Processes that speak HTTP.",
            show_default="by the cores and workers",
        ),
    ] = None,
    decoders: Annotated[
        int | None,
        typer.Option(
            envvar="LITESPLIT_DECODERS",
            min=1,
            max=256,
            help="Processes that decode files and make results.",
            show_default="one for each core",
        ),
    ] = None,
    compiles: Annotated[
        bool, typer.Option("--compile", envvar="LITESPLIT_COMPILE", help="Compile busy partitions in the background.")
    ] = False,
    access_log: Annotated[
        bool,
        typer.Option(
            "--access-log",
            envvar="LITESPLIT_ACCESS_LOG",
            help="Log successful inferences, predictions and health checks too.",
        ),
    ] = False,
    ray_address: options.RayOption = None,
    grpc_port: Annotated[
        int | None, _port_option("LITESPLIT_GRPC_PORT", None, "Serve the Open Inference Protocol over gRPC too.")
    ] = None,
    root_path: Annotated[
        str,
        typer.Option(
            envvar="LITESPLIT_ROOT_PATH", callback=_root_path, help="The prefix that a proxy in front strips."
        ),
    ] = "",
    keep_alive: Annotated[
        int,
        typer.Option(
            envvar="LITESPLIT_KEEP_ALIVE",
            min=1,
            max=86400,
            help="Seconds that an idle HTTP connection stays open. Keep it above a proxy's own.",
        ),
    ] = Config.keep_alive,
    warm: Annotated[
        list[str] | None,
        typer.Option(
            envvar="LITESPLIT_WARM", metavar="NAME_OR_ID", help="Warm these stored models before the server is ready."
        ),
    ] = None,
) -> None:
    """Start the server. It needs Linux."""
    with exit_on_error():
        _check_is_linux()
        from litesplit.api.server import run_server

        config = Config(
            store=store or str(user_data_path("litesplit") / "store"),
            host=host,
            port=port,
            grpc_port=grpc_port,
            root_path=root_path,
            keep_alive=keep_alive,
            workers=workers,
            device=device,
            kernels=kernels.value,
            threads=threads,
            target=target.value if target else None,
            timeout=timeout,
            allow_open_access=allow_open_access,
            api_keys=_api_keys(),
            allowed_hosts=frozenset(host.lower() for host in _env_list("LITESPLIT_ALLOWED_HOSTS")),
            http_workers=http_workers,
            decoders=decoders,
            access_log=access_log,
            compile_cache=compile_cache() if compiles else None,
            tile_cache=tile_cache(),
            load=tuple(load or ()),
            warm=tuple(" ".join(warm or ()).replace(",", " ").split()),
            ray_address=ray_address,
            limits=Limits.from_environment(),
        )
        run_server(config)
