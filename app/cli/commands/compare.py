from typing import TYPE_CHECKING, Annotated

import typer

from litesplit.cli import options
from litesplit.cli.options import EXIT_FAILED, exit_on_error
from litesplit.engine.options import Kernels, RunOptions, TargetName, TargetOptions
from litesplit.logs import printable

if TYPE_CHECKING:
    from litesplit.engine.results.runs import Comparison, OutputDifference


def compare(
    model: options.ModelArgument,
    sample: options.SampleArgument = None,
    target: options.TargetOption = TargetName.TORCH,
    precision: options.PrecisionOption = None,
    signature: options.SignatureOption = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error that still agrees.", show_default="the precision's")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random input.")] = 0,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    sample_rate: options.SampleRateOption = 0,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Compare a plan with LiteRT's reference kernels, tensor by tensor. Exits with 1 if an output diverges."""
    from litesplit.cli.local import read_sample, runnable_model, signature_key, strict_runner
    from litesplit.engine.results.encoding import to_json

    settings, read = options.settings_of(mean, std, sample_rate), runnable_model(model)
    runner = strict_runner(read, device, kernels, threads)
    from litesplit.engine.runtime.measure.compare import compare as compare_plan

    with exit_on_error(options.EXIT_BAD_FILE):
        plan = RunOptions(signature_key(read, signature), TargetOptions(target.value), precision)
        result = compare_plan(runner, read_sample(runner, plan, sample, settings, seed), tolerance)
    if as_json:
        typer.echo(to_json(result))
    else:
        _show(model.name, result)
    if not result.agrees:
        raise typer.Exit(EXIT_FAILED)


def _errors(tensor: "OutputDifference") -> list[str]:
    sizes = ("not finite" if size is None else f"{size:.2e}" for size in (tensor.relative_error, tensor.max_abs_error))
    return [*sizes, "diverges" if tensor.diverges else ""]


def _show(name: str, result: "Comparison") -> None:
    from litesplit.cli.views.tables import plain_console, show_notes, table

    console, columns = plain_console(), [">Relative error", ">Largest error", ""]
    verdict = "agrees with" if result.agrees else "diverges from"
    console.print(
        f"{printable(name)} on {result.target}, {result.precision}, {verdict} LiteRT's {result.kernels} "
        f"kernels, at a tolerance of {result.tolerance:g}.\n",
        style="bold",
    )
    console.print(table("Outputs", ["Output", *columns], [[k, *_errors(v)] for k, v in result.outputs.items()]))
    show_notes(result.partitions)
    if result.note:
        console.print(printable(result.note), end="\n\n")
    if first := result.first_divergence:
        console.print(printable(f"The first to diverge is node {first.node} ({first.op})."), end="\n\n")
        start = max(result.tensors.index(first) - 2, 0)
        rows = [[t.node, t.op, t.index, *_errors(t)] for t in result.tensors[start:]]
        console.print(table("Tensors from there on", [">Node", "Operator", ">Tensor", *columns], rows))
