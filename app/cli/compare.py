from typing import Annotated, Any

import typer

from litesplit.cli import options
from litesplit.cli.options import EXIT_FAILED, reported
from litesplit.engine.requests import Choice, Kernels, TargetName
from litesplit.logs import printable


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
    import orjson

    from litesplit.cli.local import load, read_sample, runnable_model, signature_key

    choice, decoding = Choice(target.value), options.decoding(mean, std, sample_rate)
    exactness, read = precision or choice.default_precision, runnable_model(model)
    loaded = load(read, device, kernels, threads)
    from litesplit.engine.autotune import tune
    from litesplit.engine.tools.compare import compare as compare_plan

    with reported(options.EXIT_BAD_FILE):
        key = signature_key(read, signature)
        row = read_sample(loaded, key, sample, decoding, seed)
        claimed = loaded.claimed(key, choice, lambda: tune(loaded, key, choice, exactness, row)["ops_to_replace"])
        result = {"target": choice.target, **compare_plan(loaded, key, claimed, exactness, row, tolerance)}
    if as_json:
        typer.echo(orjson.dumps(result))
    else:
        _show(model.name, result)
    if not result["agrees"]:
        raise typer.Exit(EXIT_FAILED)


def _show(name: str, result: dict[str, Any]) -> None:
    from litesplit.cli.partition_view import plain_console, show_notes, table

    def errors(tensor: dict[str, Any]) -> list[str]:
        sizes = ("not finite" if tensor[k] is None else f"{tensor[k]:.2e}" for k in ("relative_error", "max_abs_error"))
        return [*sizes, "diverges" if tensor["diverges"] else ""]

    console, columns = plain_console(), [">Relative error", ">Largest error", ""]
    verdict = "agrees with" if result["agrees"] else "diverges from"
    console.print(
        f"{printable(name)} on {result['target']}, {result['precision']}, {verdict} LiteRT's {result['kernels']} "
        f"kernels, at a tolerance of {result['tolerance']:g}.\n",
        style="bold",
    )
    console.print(table("Outputs", ["Output", *columns], [[k, *errors(v)] for k, v in result["outputs"].items()]))
    show_notes(result["partitions"])
    if first := result["first_divergence"]:
        console.print(printable(f"The first to diverge is node {first['node']} ({first['op']})."), end="\n\n")
        start = max(result["tensors"].index(first) - 2, 0)
        rows = [[t["node"], t["op"], t["index"], *errors(t)] for t in result["tensors"][start:]]
        console.print(table("Tensors from there on", [">Node", "Operator", ">Tensor", *columns], rows))
