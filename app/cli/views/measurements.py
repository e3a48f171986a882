"""What `bench` and `compare` measured, for the terminal."""

from collections.abc import Iterable, Sequence

from litesplit.cli.views.tables import plain_console, table
from litesplit.engine.options import Precision
from litesplit.engine.results.runs import Comparison, OutputDifference, PartitionRun
from litesplit.engine.runtime.measure.bench import PlanSpeed
from litesplit.logs import printable


def show_speeds(title: str, plans: Sequence[PlanSpeed]) -> None:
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
        _show_notes(plan.partitions)


def _errors(tensor: OutputDifference) -> list[str]:
    sizes = ("not finite" if size is None else f"{size:.2e}" for size in (tensor.relative_error, tensor.max_abs_error))
    return [*sizes, "diverges" if tensor.diverges else ""]


def show_comparison(name: str, result: Comparison) -> None:
    console = plain_console()
    columns = [">Relative error", ">Largest error", ""]
    verdict = "agrees with" if result.agrees else "diverges from"
    console.print(
        f"{printable(name)} on {result.target}, {result.precision}, {verdict} LiteRT's {result.kernels} "
        f"kernels, at a tolerance of {result.tolerance:g}.\n",
        style="bold",
    )
    console.print(table("Outputs", ["Output", *columns], [[k, *_errors(v)] for k, v in result.outputs.items()]))
    _show_notes(result.partitions)
    if result.note:
        console.print(printable(result.note), end="\n\n")
    if result.precision is Precision.FP16:
        console.print(
            "This is litesplit's own fp16, which keeps sums and squares in float32. "
            "`litesplit verify` tells whether a phone's is right.\n"
        )
    if first := result.first_divergence:
        console.print(printable(f"The first to diverge is node {first.node} ({first.op})."), end="\n\n")
        start = max(result.tensors.index(first) - 2, 0)
        rows = [[t.node, t.op, t.index, *_errors(t)] for t in result.tensors[start:]]
        console.print(table("Tensors from there on", [">Node", "Operator", ">Tensor", *columns], rows))


def _show_notes(partitions: Iterable[PartitionRun]) -> None:
    """Print why partitions did not run as planned."""
    for note in dict.fromkeys(partition.note for partition in partitions if partition.note):
        plain_console().print(printable(note), end="\n\n")
