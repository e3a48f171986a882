from typing import Annotated

import typer

from litesplit.cli import options
from litesplit.cli.options import EXIT_FAILED, exit_on_error
from litesplit.engine.options import Kernels, RunOptions, TargetName, TargetOptions
from litesplit.engine.tasks.settings import Settings


@options.with_input_flags
def compare(
    model: options.ModelArgument,
    sample: options.SampleArgument = None,
    *,
    target: Annotated[TargetName, typer.Option(help="What decides the nodes that run on torch.")] = TargetName.TORCH,
    precision: options.PrecisionOption = None,
    signature: options.SignatureOption = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error that still agrees.", show_default="the precision's")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random input.")] = 0,
    settings: Settings,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Compare a plan with LiteRT's reference kernels, tensor by tensor. Exits with 1 if an output diverges."""
    from litesplit.cli.local import read_sample, runnable_model, signature_key, strict_runner
    from litesplit.engine.results.encoding import to_json

    read = runnable_model(model)
    runner = strict_runner(read, device, kernels, threads)
    from litesplit.cli.views.measurements import show_comparison
    from litesplit.engine.runtime.measure.compare import compare as compare_plan

    with exit_on_error(options.EXIT_BAD_FILE):
        plan = RunOptions(signature_key(read, signature), TargetOptions(target.value), precision)
        result = compare_plan(runner, read_sample(runner, plan, sample, settings, seed), tolerance)
    if as_json:
        typer.echo(to_json(result))
    else:
        show_comparison(model.name, result)
    if not result.agrees:
        raise typer.Exit(EXIT_FAILED)
