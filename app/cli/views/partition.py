"""A report and its advice, for the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.filesize import decimal
from rich.table import Table

from litesplit.cli.views.tables import plain_console, table
from litesplit.engine.partition.plan import MOBILE_TARGETS
from litesplit.engine.results.partitions import Advice, NodeReference, PlanWarning, Report, SubgraphReport
from litesplit.engine.results.runs import Timing
from litesplit.logs import printable

_MAX_RANGES = 5
_APPS = {"ml-drift": "for apps that use CompiledModel", "litert-gpu": "for apps that add GpuDelegate to an Interpreter"}


def ranges(indices: Iterable[int]) -> str:
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    ]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_RANGES]]
    return ", ".join(shown) + (", ..." if len(runs) > _MAX_RANGES else "")


def headline(report: Report) -> str:
    """Whole or not, the nodes on each side and the crossings, and only then the work."""
    totals = report.summary
    on_gpu = sum(len(subgraph.ops_to_replace) for subgraph in report.subgraphs if subgraph.delegate_applies)
    if not totals.delegate_applies:
        return (
            f"not whole. The delegate is refused, so all {totals.cpu_nodes} nodes run on the CPU. "
            f"It would otherwise claim {totals.delegated_nodes} of {totals.nodes} nodes."
        )
    if any(warning.code == "fails_to_build" for warning in report.warnings):
        return (
            f"not whole. The accelerator claims {on_gpu} of {on_gpu + totals.cpu_nodes} nodes, and fails to build them."
        )
    if totals.whole:
        return f"whole. All {on_gpu} nodes run on the GPU."
    return (
        f"not whole. {on_gpu} of {on_gpu + totals.cpu_nodes} nodes run on the GPU and {totals.cpu_nodes} on the CPU, "
        f"with {totals.crossings} crossing{'s' * (totals.crossings != 1)}. "
        f"The GPU has {totals.work_percent:g}% of the work."
    )


def _with_wrong_nodes(report: Report) -> str:
    wrong = sum(warning.code == "wrong_on_accelerator" for warning in report.warnings)
    halved = sum(warning.code == "overflows_in_fp16" for warning in report.warnings)
    return (
        headline(report)
        + f" Wrong numbers are known to come from {wrong} of its nodes or outputs." * bool(wrong)
        + f" It is wrong in fp16, which a phone computes in, for {halved} of its nodes." * bool(halved)
    )


def grouped(warnings: Iterable[PlanWarning]) -> Iterator[str]:
    """One message for the warnings that say the same of different nodes."""
    alike: defaultdict[object, list[PlanWarning]] = defaultdict(list)
    for each in warnings:
        alike[each.code, each.subgraph, each.kind or each.message].append(each)
    for first, *rest in alike.values():
        others = {each.node for each in rest if each.node is not None} - {first.node}
        yield first.message + f" The same holds for {len(others)} more ({ranges(others)})." * bool(others)


def show(name: str, report: Report, advice: Advice, other: Report | None = None) -> None:
    """`other` is the report of the other mobile target, which gets one line."""
    console = plain_console()
    console.print(f"{printable(name)} on {report.target}: {_with_wrong_nodes(report)}", style="bold")
    if other:
        console.print(f"On {other.target}, {_APPS[other.target]}: {_with_wrong_nodes(other)}")
    advised = {item.reason for item in advice.advice}
    if (totals := report.summary).peak_gpu_bytes and totals.largest_buffer_bytes:
        largest, peak = decimal(totals.largest_buffer_bytes), decimal(totals.peak_gpu_bytes)
        console.print(f"In fp16 the GPU needs about {peak} at its peak, and its largest buffer has {largest}.")
    for message in grouped(each for each in report.warnings if each.message not in advised):
        console.print(f"Warning: {printable(message)}", style="yellow")
    for note in report.notes:
        console.print(printable(note))
    console.print()
    for subgraph in report.subgraphs:
        console.print(_partitions(subgraph, len(report.subgraphs) > 1))
    for timed in report.timings or ():
        console.print(_timings(timed))
    if left := _unsupported_rows(report, advice):
        console.print(table("Not supported", ["Nodes", "Why"], left))
    if advice.advice:
        console.print(_advice(advice))
    mobile = MOBILE_TARGETS.get(report.target)
    if len(advice.limits) > 1 and not (mobile and mobile.has_fixed_limit):
        rows = [
            (
                row.max_delegated_partitions,
                f"{row.work_percent:g}%",
                row.delegated_nodes,
                decimal(row.boundary_bytes),
            )
            for row in advice.limits
        ]
        console.print(table("By partition limit", [">Limit", ">Work", ">Nodes", ">Crossing"], rows))


def _partitions(subgraph: SubgraphReport, numbered: bool) -> Table:
    rows = [
        (
            "GPU" if part.delegated else "CPU",
            len(part.nodes),
            ranges(part.nodes),
            f"{part.macs:,}",
            decimal(part.boundary_bytes),
        )
        for part in subgraph.partitions
    ]
    title = f"Partitions of subgraph {subgraph.index}" if numbered else "Partitions"
    return table(title, ["On", ">Count", "Nodes", ">MACs", ">Crossing"], rows)


def _timings(timed: Timing) -> Table:
    rows = [
        (
            plan.name,
            "" if plan.ms is None else f"{plan.ms:.3f}",
            "chosen" if plan.chosen else "",
            plan.problem or "",
        )
        for plan in timed.candidates
    ]
    return table(printable(f"Plans for {timed.signature} on {timed.device}"), ["Plan", ">ms", "", ""], rows)


def _unsupported_rows(report: Report, advice: Advice) -> list[tuple[str, str]]:
    """One row for each operator and cause, with the first such node's reason."""
    reasons = {
        (g.index, node.index): node.reason or "" for g in report.subgraphs for node in g.nodes if not node.supported
    }
    rows = []
    for item in advice.advice:
        nodes = [node for node in item.nodes if (node.subgraph, node.index) in reasons]
        for (subgraph, _), alike in groupby(sorted(nodes, key=_kind), _kind):
            indices = [node.index for node in alike]
            where = f" of subgraph {subgraph}" if subgraph else ""
            rows.append((ranges(indices) + where, reasons[subgraph, indices[0]]))
    return list(dict.fromkeys(rows))


def _kind(node: NodeReference) -> tuple[int, str]:
    return node.subgraph, node.op


def _advice(advice: Advice) -> Table:
    rows = [
        (
            item.cpu_nodes_with_those_above if item.cause != "partition_limit" else item.after.cpu_nodes,
            f"{item.message} {item.remedy or ''}" + " `litesplit fix` does this for you." * bool(item.fixable),
        )
        for item in advice.advice
    ]
    return table("Advice, in order", [">Then on CPU", "What to change"], rows)
