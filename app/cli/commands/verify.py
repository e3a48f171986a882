from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from litesplit.cli import options
from litesplit.config import Limits
from litesplit.engine.media.formats import File
from litesplit.engine.options import Precision
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.logs import printable

if TYPE_CHECKING:
    from litesplit.engine.mobile.verify.jobs import SignatureCall
    from litesplit.engine.results.mobile import OutputCheck, Verification
    from litesplit.engine.tflite.graph import TfliteModel

_VERDICTS = {
    "agrees": "agrees with the CPU",
    "wrong": "gives WRONG numbers",
    "fails": "FAILS",
    "unverified": "is NOT VERIFIED",
}


class AcceleratorPrecision(StrEnum):
    EXACT = "exact"
    FP16 = "fp16"


def verify(
    model: options.ModelArgument,
    sample: options.SampleArgument = None,
    precision: Annotated[
        AcceleratorPrecision, typer.Option(help="exact is float32. Apps get fp16 unless they ask for float32.")
    ] = AcceleratorPrecision.EXACT,
    signature: Annotated[
        str | None, typer.Option(help="Needed with INPUT where the model has several.", show_default="every one")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The error that still agrees.", show_default="what rounding explains")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random inputs.")] = 0,
    bisect: Annotated[bool, typer.Option(help="Search for the first wrong node.")] = True,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for all of it.")] = 300,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    sample_rate: options.SampleRateOption = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Run a model on LiteRT's real GPU accelerator, and compare it with the CPU.

    Exits with 1 unless it compiles and agrees, and with 4 where there is no Vulkan driver.
    """
    from litesplit.engine.mobile.verify.verification import verify as verify_model
    from litesplit.engine.results.encoding import to_json
    from litesplit.engine.tflite.external_weights import read_model_file
    from litesplit.engine.tflite.reader import read_model

    settings = options.settings_of(mean, std, sample_rate)
    with options.exit_on_error(options.EXIT_BAD_FILE):
        limits = Limits.from_environment()
        read = read_model(read_model_file(model, limits), limits)
        result = verify_model(
            read,
            calls_from_file(read, signature, sample, settings, limits),
            Precision(precision),
            signature=signature,
            bisect=bisect,
            tolerance=tolerance,
            seed=seed,
            seconds=timeout,
        )
    if as_json:
        typer.echo(to_json(result))
    else:
        _show(model.name, result, searched=bisect)
    if not result.agrees:
        raise typer.Exit(options.EXIT_FAILED)


def calls_from_file(
    model: "TfliteModel", key: str | None, path: Path | None, settings: Settings, limits: Limits
) -> "list[SignatureCall] | None":
    from litesplit.engine.mobile.verify.files import decoded_calls
    from litesplit.engine.mobile.verify.samples import signature_of
    from litesplit.engine.tasks.preprocess.files import as_all_inputs, check_settings_apply

    if path is None:
        check_settings_apply([Files((), settings)])
        return None
    inputs = as_all_inputs(File(path.name, options.read_file(path)), signature_of(model, key).inputs, settings)
    return decoded_calls(model, key, inputs, limits)


def _size(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"


def _headline(result: "Verification") -> str:
    if not result.compiles:
        unverified = "gave no answer in time" if result.timed_out else "is NOT VERIFIED"
        return "does not compile" if result.verdict == "fails" else unverified
    return f"compiles, {'is whole' if result.whole else 'is not whole'}, and {_VERDICTS[result.verdict]}"


def _remark(output: "OutputCheck") -> str:
    return "" if output.agrees else "not verified" if output.problem else "wrong"


def _show(name: str, result: "Verification", searched: bool) -> None:
    from litesplit.cli.views.tables import plain_console, table

    console, kind = plain_console(), "fp16" if result.precision is Precision.FP16 else "float32"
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
