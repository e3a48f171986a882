"""What `verify` found, for the terminal."""

from litesplit.cli.views.partition import grouped
from litesplit.cli.views.tables import plain_console, table
from litesplit.engine.options import Precision
from litesplit.engine.results.mobile import OutputCheck, Verification
from litesplit.logs import printable

KINDS = {Precision.EXACT: "float32", Precision.FP16: "fp16"}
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


def _top(output: OutputCheck) -> str:
    return "" if output.top_choice is None else f"{output.top_choice:.0%}"


def _remark(output: OutputCheck) -> str:
    return "" if output.agrees else "not verified" if output.problem else "wrong"


def show(name: str, result: Verification, searched: bool) -> None:
    console = plain_console()
    console.print(f"On ML Drift in {KINDS[result.precision]}, {printable(name)} {_headline(result)}.", style="bold")
    for other in (each for each in result.tried if each.precision is not result.precision):
        error = f", with an error of {_size(other.error)}" * (other.verdict == "agrees")
        console.print(f"In {KINDS[other.precision]} it {_VERDICTS[other.verdict]}{error}.")
    console.print()
    if result.outputs:
        rows = [
            [each.signature, each.name, _size(each.error), f"{each.tolerance:.2g}", _top(each), _remark(each)]
            for each in sorted(result.outputs, key=lambda each: each.agrees)
        ]
        title = f"Outputs, at their worst in {result.samples} run{'s' * (result.samples != 1)}"
        console.print(table(title, ["Signature", "Output", ">Error", ">Tolerance", ">Same top choice", ""], rows))
    paragraphs = [result.problem, *grouped(result.warnings), result.note]
    if node := result.first_wrong_node:
        place = f" of subgraph {node.subgraph}" if node.subgraph else ""
        found = f"The first wrong node is {node.index} ({node.op}){place}, where the error is {_size(node.error)}."
        found += f" The cause is {node.cause}." * bool(node.cause)
        if node.reproduced_by:
            others = ", ".join(map(str, node.reproduced_by[:-1]))
            found += f" It is right by itself, and wrong after {others}." if others else " It is wrong by itself too."
        paragraphs.insert(0, found)
    elif searched and result.verdict == "wrong" and not result.problem:
        paragraphs.insert(0, "No node was found wrong: the error may be rounding that later nodes magnify.")
    console.print("\n\n".join(printable(text) for text in paragraphs if text))
