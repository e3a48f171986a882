import os
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_data_path

from litesplit.cli import options
from litesplit.cli.options import exit_on_error
from litesplit.config import Config, Limits, compile_cache, tile_cache
from litesplit.engine.requests import Kernels, TargetName
from litesplit.errors import BadConfiguration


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


def serve(
    host: Annotated[str, typer.Option(envvar="LITESPLIT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="LITESPLIT_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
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
        TargetName, typer.Option(envvar="LITESPLIT_TARGET", help="The default of every route.")
    ] = TargetName.TORCH,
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
            help="Store these models first, each under its file's name.",
        ),
    ] = None,
    http_workers: Annotated[
        int, typer.Option(envvar="LITESPLIT_HTTP_WORKERS", min=1, max=256, help="Processes that speak HTTP.")
    ] = 1,
    compiles: Annotated[
        bool, typer.Option("--compile", envvar="LITESPLIT_COMPILE", help="Compile busy partitions in the background.")
    ] = False,
    access_log: Annotated[
        bool,
        typer.Option(
            "--access-log", envvar="LITESPLIT_ACCESS_LOG", help="Log successful inferences and health checks too."
        ),
    ] = False,
    ray_address: options.RayOption = None,
) -> None:
    """Start the server."""
    from litesplit.api.server import run_server

    with exit_on_error():
        config = Config(
            store=store or str(user_data_path("litesplit") / "store"),
            host=host,
            port=port,
            workers=workers,
            device=device,
            kernels=kernels.value,
            threads=threads,
            target=target.value,
            timeout=timeout,
            allow_open_access=allow_open_access,
            api_keys=_api_keys(),
            allowed_hosts=frozenset(host.lower() for host in _env_list("LITESPLIT_ALLOWED_HOSTS")),
            http_workers=http_workers,
            access_log=access_log,
            compile_cache=compile_cache() if compiles else None,
            tile_cache=tile_cache(),
            load=tuple(load or ()),
            ray_address=ray_address,
            limits=Limits.from_environment(),
        )
        run_server(config)
