from dataclasses import asdict

import typer

from litesplit.cli import options
from litesplit.engine.options import Kernels
from litesplit.logs import printable

_MARKS = {True: "ok", False: "FAILED", None: "-"}


def doctor(
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Name the GPU, driver and libraries, and try every kernel and tier on them. Exits with 1 if one fails."""
    import orjson

    from litesplit.system.threads import use_threads

    threads = use_threads(threads)
    from litesplit.doctor.diagnosis import diagnose

    checks = []
    for check in diagnose(device, kernels, threads):
        checks.append(check)
        if not as_json:
            typer.echo(f"{_MARKS[check.ok]:7}{check.name:43}{printable(check.detail)}")
    failed, untried = (sum(check.ok is verdict for check in checks) for verdict in (False, None))
    if as_json:
        typer.echo(orjson.dumps({"ok": not failed, "checks": [asdict(check) for check in checks]}))
    else:
        typer.echo(f"\n{len(checks) - failed - untried} hold, {failed} failed, and {untried} cannot be tried here.")
    if failed:
        raise typer.Exit(options.EXIT_FAILED)
