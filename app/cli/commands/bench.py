from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from litesplit.cli import options
from litesplit.cli.options import exit_on_error
from litesplit.engine.options import Kernels, Precision, RunOptions, TargetName
from litesplit.logs import printable

if TYPE_CHECKING:
    from litesplit.engine.runtime.measure.bench import PlanSpeed


def bench(
    model: options.ModelArgument,
    sample: options.SampleArgument = None,
    signature: options.SignatureOption = None,
    batch_size: Annotated[
        list[int] | None,
        typer.Option(min=1, max=4096, help="Try these batch sizes.", show_default="8, and on a GPU 32 and 128"),
    ] = None,
    threads: options.ThreadsOption = None,
    seconds: Annotated[float, typer.Option(min=0.001, help="How long each figure is measured for.")] = 0.5,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    sample_rate: options.SampleRateOption = 0,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    as_json: options.JsonOption = False,
) -> None:
    """Time a model under each target and precision, beside LiteRT with XNNPACK, and partition by partition."""
    from litesplit.cli.local import read_sample, runnable_model, signature_key, strict_runner
    from litesplit.engine.results.encoding import to_json

    settings, read = options.settings_of(mean, std, sample_rate), runnable_model(model, signature)
    runner = strict_runner(read, device, kernels, threads)
    from litesplit.engine.runtime.measure.bench import measure_plans

    with exit_on_error(options.EXIT_BAD_FILE):
        request = read_sample(runner, RunOptions(signature_key(read, signature)), sample, settings)
        has_gpu = runner.device.graph_api is not None
        # A CPU only imitates half precision, and slowly.
        precisions = list(Precision) if has_gpu else [Precision.EXACT, Precision.FAST]
        plans = [*((TargetName.TORCH, precision) for precision in precisions), (TargetName.AUTO, Precision.FAST)]
        timed = measure_plans(runner, request, plans, batch_size or ([8, 32, 128] if has_gpu else [8]), seconds)
    where, threads = runner.device.description, runner.loaded.threads
    if as_json:
        typer.echo(to_json({"device": where, "threads": threads, "plans": timed}))
    else:
        _show(f"{printable(model.name)} on {where}, with {threads} thread(s)", timed)


def _show(title: str, plans: Sequence["PlanSpeed"]) -> None:
    from litesplit.cli.views.tables import plain_console, show_notes, table

    console = plain_console()
    console.print(f"{title}\n", style="bold")
    rows = [
        (
            plan.target,
            plan.precision,
            f"{plan.latency_ms:.3f}",
            f"{plan.latency_over_litert:.2f}x",
            f"{plan.samples_per_second:,.0f}",
            plan.best_batch_size,
            f"{plan.relative_error:.1e}",
        )
        for plan in plans
    ]
    columns = ["Target", "Precision", ">ms", ">Of LiteRT's", ">Samples/s", ">At batch", ">Error"]
    console.print(table("One sample, and the best throughput", columns, rows))
    columns = ["Backend", "Device", "Tier", ">Nodes", ">Fused", ">ms"]
    for plan in plans[1:]:
        parts = [(p.backend, p.device, p.tier, p.nodes, p.fused_nodes, f"{p.ms:.3f}") for p in plan.partitions]
        console.print(table(f"Partitions of {plan.target}, {plan.precision}", columns, parts))
        show_notes(plan.partitions)
