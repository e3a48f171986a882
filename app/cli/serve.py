from typing import Annotated

import typer
from platformdirs import user_data_path

from app.cli.options import DeviceOption, limits_from_environment, reported
from app.config import Config
from app.engine.requests import TargetName


def serve(
    host: Annotated[str, typer.Option(envvar="LITESPLIT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="LITESPLIT_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
    store: Annotated[
        str | None,
        typer.Option(envvar="LITESPLIT_STORE", help="Where models are kept.", show_default="your data folder"),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            envvar="LITESPLIT_WORKERS", min=1, help="Processes that run models.", show_default="one for each GPU"
        ),
    ] = None,
    device: DeviceOption = "auto",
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
) -> None:
    """Start the server."""
    from app.api.server import run_server

    with reported():
        config = Config(
            store=store or str(user_data_path("litesplit") / "store"),
            host=host,
            port=port,
            workers=workers,
            device=device,
            target=target.value,
            timeout=timeout,
            allow_open_access=allow_open_access,
            limits=limits_from_environment(),
        )
        run_server(config)
