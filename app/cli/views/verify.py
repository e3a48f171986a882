"""What `verify` found, for the terminal."""

from litesplit.cli.views.tables import plain_console, table
from litesplit.engine.options import Precision
from litesplit.engine.results.mobile import OutputCheck, Verification
from litesplit.logs import printable

_VERDICTS = {
    "agrees": "agrees with the CPU",
    "wrong": "gives WRONG numbers",
    "fails": "FAILS",
    "unverified": "is NOT VERIFIED",
}


def _size(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"


def _headline(result: Verification) -> str:
    if not result.compiles:
        unverified = "gave no answer in time" if result.timed_out else "is NOT VERIFIED"
        return "does not compile" if result.verdict == "fails" else unverified
    return f"compiles, {'is whole' if result.whole else 'is not whole'}, and {_VERDICTS[result.verdict]}"


def _remark(output: OutputCheck) -> str:
    return "" if output.agrees else "not verified" if output.problem else "wrong"


def show(name: str, result: Verification, searched: bool) -> None:
    console = plain_console()
    kind = "fp16" if result.precision is Precision.FP16 else "float32"
    console.print(f"On ML Drift in {kind}, {printable(name)} {_headline(result)}.\n", style="bold")
    if result.outputs:
        rows = [
            [each.signature, each.name, _size(each.error), f"{each.tolerance:.2g}", _remark(each)]
            for each in sorted(result.outputs, key=lambda each: each.agrees)
        ]
        title = f"Outputs, at their worst in {result.samples} run{'s' * (result.samples != 1)}"
        console.print(table(title, ["Signature", "Output", ">Error", ">Tolerance", ""], rows))
    paragraphs = [result.problem, result.note]
    if node := result.first_wrong_node:
        place = f" of subgraph {node.subgraph}" if node.subgraph else ""
        found = f"The first wrong node is {node.index} ({node.op}){place}, where the error is {_size(node.error)}."
        if node.reproduced_by:
            others = ", ".join(map(str, node.reproduced_by[:-1]))
            found += f" It is right by itself, and wrong after {others}." if others else " It is wrong by itself too."
        paragraphs.insert(0, found)
    elif searched and result.verdict == "wrong" and not result.problem:
        paragraphs.insert(0, "No node was found wrong: the error may be rounding that later nodes magnify.")
    console.print("\n\n".join(printable(text) for text in paragraphs if text))
