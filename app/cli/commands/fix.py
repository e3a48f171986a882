import re
from pathlib import Path
from typing import Annotated

import typer

from litesplit.bulk.replacing import write_files
from litesplit.cli import options
from litesplit.config import Limits
from litesplit.engine.options import FixTarget, PhonePrecision
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.dtypes import Shape
from litesplit.errors import MalformedRequest
from litesplit.logs import printable

_SHAPE = re.compile(r"(?P<name>.+?)\s*=\s*[\[(]?(?P<sizes>\s*\d+(\s*[,x]\s*\d+)*),?\s*[\])]?\s*")


def _shapes(texts: list[str]) -> dict[str, Shape]:
    shapes = {}
    for text in texts:
        if not (found := _SHAPE.fullmatch(text.strip())):
            raise typer.BadParameter(f"{text!r} is not like NAME=1,224,224,3.", param_hint="--shape")
        shapes[found["name"]] = tuple(map(int, re.findall(r"\d+", found["sizes"])))
    return shapes


@options.with_input_flags
def fix(
    model: options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The file to write.")],
    sample: options.SampleArgument = None,
    *,
    target: Annotated[FixTarget, typer.Option(help="Whose GPU is to take the model.")] = FixTarget.ML_DRIFT,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1,224,224,3", help="Fix a dynamic input's shape. Repeatable.")
    ] = None,
    allow_io_changes: Annotated[
        bool, typer.Option("--allow-io-changes", help="Allow int32 for int64 ends, and a tail in a second file.")
    ] = False,
    precision: options.PhonePrecisionOption = PhonePrecision.FP16,
    verify: Annotated[bool, typer.Option(help="Run the result on the real accelerator, where Vulkan is.")] = True,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for all of it.")] = 600,
    signature: options.SampleSignatureOption = None,
    settings: Settings,
    as_json: options.JsonOption = False,
) -> None:
    """Rewrite a .tflite or .task so that a phone's GPU takes all of it, and gets it right.

    Exits with 1 unless it is whole and right, and every check ended. It then still writes its best checked file.
    """
    from litesplit.cli.local import calls_from_file
    from litesplit.cli.views.fix import show
    from litesplit.engine.mobile.fix.bundles import fix_bundle
    from litesplit.engine.mobile.fix.fix import deadline_in
    from litesplit.engine.mobile.fix.fix import fix as fix_model
    from litesplit.engine.mobile.fix.options import FixOptions
    from litesplit.engine.results.encoding import by_member, json_fields, to_json
    from litesplit.engine.tflite.bundles import read_bundle
    from litesplit.engine.tflite.external_weights import read_model_file
    from litesplit.engine.tflite.reader import read_model

    asked = FixOptions(
        target=target.value,
        shapes=_shapes(shape or []),
        allow_io_changes=allow_io_changes,
        on_accelerator=verify,
        fp16=precision is PhonePrecision.FP16,
    )
    tail_path = output.with_stem(f"{output.stem}.tail")
    for path in output, *[tail_path] * allow_io_changes:
        if any(path.exists() and given and given.exists() and path.samefile(given) for given in (model, sample)):
            raise typer.BadParameter(f"{path} is an input, which is never overwritten.", param_hint="--output")
    with options.exit_on_error(options.EXIT_BAD_FILE):
        limits = Limits.from_environment()
        deadline = deadline_in(timeout)
        content = read_model_file(model, limits)
        if bundle := read_bundle(content, limits):
            if sample or allow_io_changes:
                raise MalformedRequest(
                    "A bundle takes neither INPUT nor --allow-io-changes: name one of its models for those."
                )
            content, reports = fix_bundle(content, bundle.models, asked, limits=limits, deadline=deadline)
            tail = None
        else:
            read = read_model(content, limits)
            calls = calls_from_file(read, signature, sample, settings, limits) or ()
            fixed = fix_model(read, asked, calls, limits=limits, deadline=deadline)
            content = fixed.content
            tail = fixed.tail
            reports = {model.name: fixed.report}
        _write({output: content} | ({tail_path: tail} if tail else {}))
    whole, right = (all(getattr(report, name) for report in reports.values()) for name in ("whole", "right"))
    files = {"output": str(output)} | ({"tail": str(tail_path)} if tail else {})
    if not as_json:
        show(reports, files)
    else:
        fields = {path if bundle else "": json_fields(report) for path, report in reports.items()}
        typer.echo(to_json({**by_member(fields, whole=whole, right=right), **files}))
    for name, report in reports.items() if as_json else ():
        for text in filter(None, (report.problem, *report.notes)):
            typer.echo(printable(f"litesplit: {name}: {text}"), err=True)
    if not (whole and right):
        raise typer.Exit(options.EXIT_FAILED)


def _write(files: dict[Path, bytes]) -> None:
    """Write the files whole, or none of them."""
    first = next(iter(files))
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        write_files(files)
    except OSError as error:
        raise typer.BadParameter(f"Cannot write {first}: {error.strerror}.", param_hint="--output") from error
