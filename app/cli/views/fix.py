"""What `fix` did, for the terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from litesplit.cli.views.partition import ranges
from litesplit.cli.views.tables import plain_console, table
from litesplit.cli.views.verify import KINDS
from litesplit.engine.options import Precision
from litesplit.engine.results.mobile import AcceleratorVerdict, FixReport, Leftover, Verification
from litesplit.engine.results.partitions import Summary
from litesplit.logs import printable


def show(reports: Mapping[str, FixReport], files: Mapping[str, str]) -> None:
    console = plain_console()
    for name, report in reports.items():
        console.print(f"{printable(name)} on {report.target}: {_headline(report)}.", style="bold")
        if report.problem:
            console.print(printable(report.problem))
        if report.before and report.after:
            change = f"Before: {_split(report.before)}. After: {_split(report.after)}."
            console.print(change if report.rewrites else f"Unchanged: {_split(report.after)}.")
        if report.rewrites:
            console.print(f"In LiteRT, its answers differ from the original's by {report.error:.2g}.")
        for verification in report.verifications:
            console.print(printable(_verdict(verification)))
        for note in *(each.note for each in report.verifications[:1]), *report.notes:
            console.print(printable(note))
        console.print()
        if report.rewrites:
            rows = [(each.name, _nodes(each.subgraph, each.nodes), each.why) for each in report.rewrites]
            console.print(table("Rewrites", ["Name", "Nodes", "Why"], rows))
        if report.left_out:
            console.print(table("Left out", ["Name", "Why"], [(each.name, each.reason) for each in report.left_out]))
        if report.left:
            console.print(table("Left, by its place in the new file", ["Nodes", "Why"], _left_rows(report)))
    console.print(printable(f"Wrote {' and '.join(files.values())}."))


def _headline(report: FixReport) -> str:
    if not report.after:
        return "unchanged, and NOT VERIFIED"
    placed = "whole" if report.whole else "not whole"
    if report.right:
        return placed if report.verifications else f"{placed} by the target's rules, and NOT RUN there"
    wrong = [each.precision for each in report.verifications if each.verdict is AcceleratorVerdict.WRONG]
    if report.problem and not wrong:
        return f"{placed}, and NOT VERIFIED"
    return f"{placed}, and WRONG on the accelerator" + " in fp16" * (wrong == [Precision.FP16])


def _split(summary: Summary) -> str:
    if not summary.delegate_applies:
        return "the delegate is refused"
    return f"{summary.delegated_nodes} nodes on the GPU and {summary.cpu_nodes} on the CPU"


def _verdict(verification: Verification) -> str:
    start = f"On the accelerator in {KINDS[verification.precision]}, it"
    if verification.verdict is AcceleratorVerdict.UNVERIFIED:
        return f"{start} is not verified."
    if verification.verdict is AcceleratorVerdict.FAILS:
        return f"{start} FAILS. {verification.problem}"
    error = "no finite amount" if verification.error is None else f"{verification.error:.2g}"
    tops = [each.top_choice for each in verification.outputs if each.top_choice is not None]
    top = f" Its top choice is the CPU's in {min(tops):.0%} of the rows." if tops else ""
    return f"{start} {'agrees with' if verification.agrees else 'DIFFERS from'} the CPU, by {error}.{top}"


def _nodes(subgraph: int, nodes: Sequence[int]) -> str:
    return ranges(nodes) + f" of subgraph {subgraph}" * bool(subgraph)


def _left_rows(report: FixReport) -> list[tuple[str, str]]:
    """One row for each operator and remedy, with the first such node's reason."""
    alike: defaultdict[object, list[Leftover]] = defaultdict(list)
    for each in report.left:
        alike[each.subgraph, each.op or each.reason, each.remedy].append(each)
    return [
        (
            _nodes(first.subgraph, [each.index for each in (first, *rest) if each.index is not None]),
            f"{first.reason.rstrip('.')}. {first.remedy or ''}",
        )
        for first, *rest in alike.values()
    ]
