from typing import Annotated

import typer

from litesplit.cli import options
from litesplit.cli.options import exit_on_error
from litesplit.engine.options import Kernels, Precision, RunOptions, TargetName
from litesplit.engine.tasks.settings import Settings
from litesplit.logs import printable


@options.with_input_flags
def bench(
    model: options.ModelArgument,
    sample: options.SampleArgument = None,
    *,
    signature: options.SignatureOption = None,
    batch_size: Annotated[
        list[int] | None,
        typer.Option(min=1, max=4096, help="Try these batch sizes.", show_default="8, and on a GPU 32 and 128"),
    ] = None,
    threads: options.ThreadsOption = None,
    seconds: Annotated[float, typer.Option(min=0.001, help="How long each figure is measured for.")] = 0.5,
    settings: Settings,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    as_json: options.JsonOption = False,
) -> None:
    """Time a model under each target and precision, beside LiteRT with XNNPACK, and partition by partition."""
    from litesplit.cli.local import read_sample, runnable_model, signature_key, strict_runner
    from litesplit.engine.results.encoding import to_json

    read = runnable_model(model, signature)
    runner = strict_runner(read, device, kernels, threads)
    from litesplit.cli.views.measurements import show_speeds
    from litesplit.engine.runtime.measure.bench import measure_plans

    with exit_on_error(options.EXIT_BAD_FILE):
        request = read_sample(runner, RunOptions(signature_key(read, signature)), sample, settings)
        has_gpu = runner.device.graph_api is not None
        # A CPU only imitates half precision, and slowly.
        precisions = list(Precision) if has_gpu else [Precision.EXACT, Precision.FAST]
        plans = [*((TargetName.TORCH, precision) for precision in precisions), (TargetName.AUTO, Precision.FAST)]
        timed = measure_plans(runner, request, plans, batch_size or ([8, 32, 128] if has_gpu else [8]), seconds)
    where = runner.device.description
    threads = runner.loaded.threads
    if as_json:
        typer.echo(to_json({"device": where, "threads": threads, "plans": timed}))
    else:
        show_speeds(f"{printable(model.name)} on {where}, with {threads} thread(s)", timed)
