from typing import Annotated

import typer

from litesplit.cli import options
from litesplit.config import Limits
from litesplit.engine.options import PhonePrecision, Precision
from litesplit.engine.tasks.settings import Settings


@options.with_input_flags
def verify(
    model: options.ModelArgument,
    sample: options.SampleArgument = None,
    *,
    precision: Annotated[
        PhonePrecision | None,
        typer.Option(help="Apps get fp16 unless they ask for float32, which is exact.", show_default="both"),
    ] = None,
    signature: Annotated[
        str | None, typer.Option(help="Needed with INPUT where the model has several.", show_default="every one")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The error that still agrees.", show_default="what rounding explains")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random inputs.")] = 0,
    bisect: Annotated[bool, typer.Option(help="Search for the first wrong node.")] = True,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for each model.")] = 300,
    settings: Settings,
    as_json: options.JsonOption = False,
) -> None:
    """Run a model on LiteRT's real GPU accelerator, and compare it with the CPU.

    Exits with 1 unless it compiles and agrees, and with 4 where there is no Vulkan driver.
    """
    from litesplit.cli.local import calls_from_file, models_at
    from litesplit.cli.views.verify import show
    from litesplit.engine.mobile.verify.verification import verify as verify_model
    from litesplit.engine.results.encoding import by_member, json_fields, to_json
    from litesplit.engine.results.mobile import verification_totals
    from litesplit.engine.tflite.bundles import naming_member

    reports = {}
    with options.exit_on_error(options.EXIT_BAD_FILE):
        for path, read in models_at(model, sample).items():
            with naming_member(path):
                result = verify_model(
                    read,
                    calls_from_file(read, signature, sample, settings, Limits.from_environment()),
                    Precision(precision) if precision else None,
                    signature=signature,
                    bisect=bisect,
                    tolerance=tolerance,
                    seed=seed,
                    seconds=timeout,
                )
            reports[path] = json_fields(result)
            if not as_json:
                show(path or model.name, result, searched=bisect)
    totals = verification_totals(list(reports.values()))
    if as_json:
        typer.echo(to_json(by_member(reports, **totals)))
    if not totals["agrees"]:
        raise typer.Exit(options.EXIT_FAILED)
