"""A report and its advice, for the terminal."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from litesplit.logs import printable

Json = dict[str, Any]
_MOST_ROWS = 24
_MOST_RANGES = 5


def ranges(indices: Iterable[int]) -> str:
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    ]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]]
    return ", ".join(shown) + (", ..." if len(runs) > _MOST_RANGES else "")


def show_notes(partitions: Iterable[Json]) -> None:
    """Why partitions did not run as planned."""
    for note in dict.fromkeys(partition["note"] for partition in partitions if "note" in partition):
        plain_console().print(printable(note), end="\n\n")


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    """A column whose name starts with > is aligned to the right."""
    more = f"and {len(rows) - _MOST_ROWS} more: see --json" if len(rows) > _MOST_ROWS else None
    shown = Table(
        title=title, caption=more, box=box.SIMPLE_HEAD, title_justify="left", title_style="bold", pad_edge=False
    )
    for column in columns:
        shown.add_column(column.lstrip(">"), justify="right" if column.startswith(">") else "left", overflow="fold")
    for row in rows[:_MOST_ROWS]:
        shown.add_row(*(Text(printable(str(cell))) for cell in row))
    return shown


def plain_console(stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def show(name: str, result: Json) -> None:
    console, totals = plain_console(), result["summary"]
    claimed = f"{totals['delegated_nodes']} of {totals['nodes']} nodes in {totals['delegated_partitions']} partition(s)"
    if totals["delegate_applies"]:
        verdict = f"{totals['work_percent']:g}% of the work is delegated: {claimed}."
    else:
        verdict = f"0% of the work is delegated, as the delegate is refused. It would otherwise claim {claimed}."
    console.print(f"{printable(name)} on {result['target']}: {verdict}", style="bold")
    advised = {item["reason"] for item in result["advice"]}
    for warning in result["warnings"]:
        if warning["message"] not in advised:
            console.print(f"Warning: {printable(warning['message'])}", style="yellow")
    console.print()
    for subgraph in result["subgraphs"]:
        console.print(_partitions(subgraph, len(result["subgraphs"]) > 1))
    for timed in result.get("timings", ()):
        console.print(_timings(timed))
    if left := _left_out(result):
        console.print(table("Not supported", ["Nodes", "Why"], left))
    if result["advice"]:
        console.print(_advice(result))
    if len(result["limits"]) > 1:
        rows = [
            (
                row["max_delegated_partitions"],
                f"{row['work_percent']:g}%",
                row["delegated_nodes"],
                decimal(row["boundary_bytes"]),
            )
            for row in result["limits"]
        ]
        console.print(table("By partition limit", [">Limit", ">Work", ">Nodes", ">Crossing"], rows))


def _partitions(subgraph: Json, numbered: bool) -> Table:
    rows = [
        (
            "GPU" if part["delegated"] else "CPU",
            len(part["nodes"]),
            ranges(part["nodes"]),
            f"{part['macs']:,}",
            decimal(part["boundary_bytes"]),
        )
        for part in subgraph["partitions"]
    ]
    title = f"Partitions of subgraph {subgraph['index']}" if numbered else "Partitions"
    return table(title, ["On", ">Count", "Nodes", ">MACs", ">Crossing"], rows)


def _timings(timed: Json) -> Table:
    rows = [
        (
            plan["name"],
            "" if plan["ms"] is None else f"{plan['ms']:.3f}",
            "chosen" if plan["chosen"] else "",
            plan["problem"] or "",
        )
        for plan in timed["candidates"]
    ]
    return table(printable(f"Plans for {timed['signature']} on {timed['device']}"), ["Plan", ">ms", "", ""], rows)


def _left_out(result: Json) -> list[tuple[str, str]]:
    """One row for each operator and cause, with the first such node's reason."""
    reasons = {
        (g["index"], node["index"]): node["reason"]
        for g in result["subgraphs"]
        for node in g["nodes"]
        if not node["supported"]
    }
    rows = []
    for item in result["advice"]:
        nodes = [node for node in item["nodes"] if (node["subgraph"], node["index"]) in reasons]
        for (subgraph, _), alike in groupby(sorted(nodes, key=_kind), _kind):
            indices = [node["index"] for node in alike]
            where = f" of subgraph {subgraph}" if subgraph else ""
            rows.append((ranges(indices) + where, reasons[subgraph, indices[0]]))
    return list(dict.fromkeys(rows))


def _kind(node: Json) -> tuple[int, str]:
    return node["subgraph"], node["op"]


def _advice(result: Json) -> Table:
    rows = [(f"{item['gain_percent']:+g}%", f"{item['message']} {item['remedy'] or ''}") for item in result["advice"]]
    return table("Advice", [">Gain", "What to change"], rows)
