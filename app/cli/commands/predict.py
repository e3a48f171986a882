import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from litesplit.bulk.sinks import RowFormat
from litesplit.cli import options
from litesplit.engine.options import Kernels
from litesplit.engine.tasks.settings import ScoreActivation, Settings, Task


@options.with_input_flags
def predict(
    model: options.ModelArgument,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files of images, videos, recordings, texts or arrays, or folders of them.",
            show_default=False,
            readable=False,
        ),
    ] = None,
    *,
    text: Annotated[
        list[str] | None, typer.Option(help="A text for a model that takes one. It may be repeated.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", dir_okay=False, help="Write to this file, which the same command resumes."),
    ] = None,
    output_format: Annotated[
        RowFormat | None, typer.Option("--format", show_default="the suffix of -o, or else jsonl")
    ] = None,
    draw: Annotated[
        Path | None,
        typer.Option(file_okay=False, metavar="FOLDER", help="Also write annotated pictures, videos and masks."),
    ] = None,
    task: Annotated[Task | None, typer.Option(show_default=options.FROM_MODEL)] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="The most classes, boxes, faces, hands or people.")] = None,
    threshold: Annotated[float | None, typer.Option(help="The lowest score that counts.")] = None,
    scores: Annotated[
        ScoreActivation | None,
        typer.Option(help="What turns the scores into probabilities, where the model gives logits."),
    ] = None,
    iou: Annotated[float | None, typer.Option(help="Drop a box that overlaps a better one by more.")] = None,
    anchors: Annotated[
        str,
        typer.Option(
            metavar="N[,N...]", help="The strides of a MediaPipe detector's anchors.", show_default="the graph's"
        ),
    ] = "",
    labels: Annotated[
        Path | None, typer.Option(help="A file with a label on each line, or in CSV, JSON or Python.", readable=False)
    ] = None,
    vocabulary: Annotated[
        Path | None, typer.Option(help="A file with a text model's tokens, where it holds none.", readable=False)
    ] = None,
    lines: Annotated[bool, typer.Option("--lines", help="Give a result for each line of a text.")] = False,
    track: Annotated[
        bool | None, typer.Option(help="Follow a bundle's landmarks from one frame to the next.", show_default="yes")
    ] = None,
    settings: Settings,
    array: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE.npy", help="A further input of the model, the same for every file."),
    ] = None,
    target: options.TargetOption = None,
    precision: options.PrecisionOption = None,
    signature: options.SignatureOption = None,
    batch_size: Annotated[int | None, typer.Option(min=1, max=4096, show_default="8, or 32 on a GPU")] = None,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
    ray_address: options.RayOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start the file of -o afresh, and replace drawings of unknown origin.")
    ] = False,
) -> None:
    """Print labels, boxes, masks or landmarks for many files, with no server. Exits with 1 if any input failed."""
    from litesplit.bulk.job import ComputeOptions
    from litesplit.cli.local import bulk_job, bulk_run, read_file
    from litesplit.engine.media.arrays import read_npy
    from litesplit.engine.media.formats import File
    from litesplit.engine.tasks.setting_files import read_setting_files

    if not inputs and not text:
        raise typer.BadParameter("Give files, folders or --text.", param_hint="INPUTS")
    arrays = {name: path for name, _, path in (each.partition("=") for each in array or ())}
    if not all(arrays.values()):
        raise typer.BadParameter("It takes an input's name and a file, as NAME=FILE.npy.", param_hint="--array")
    try:
        strides = [int(number) for number in anchors.replace(",", " ").split()]
    except ValueError as error:
        raise typer.BadParameter("It takes whole numbers, with commas between them.", param_hint="--anchors") from error
    with options.exit_on_error():
        files = {"labels": labels, "vocabulary": vocabulary}
        listed = read_setting_files({name: read_file(path) for name, path in files.items() if path})
        other_inputs = {name: read_npy(File(path, Path(path))) for name, path in arrays.items()}
    settings = options.changed(settings, task=task, top_k=top_k, threshold=threshold, scores=scores, iou=iou)
    settings = options.changed(settings, anchors=strides or None, lines=lines or None, track=track, **listed)
    job = bulk_job(
        model,
        settings,
        target=target,
        precision=precision,
        signature=signature,
        batch_size=batch_size,
        takes_bundles=True,
    )
    by_suffix = (each for each in RowFormat if out and out.suffix.lower() == f".{each}")
    with bulk_run(job, threads, out or draw or "the results", show_bar=bool(out) or not sys.stdout.isatty()) as tally:
        from litesplit.bulk.runs import predict_files

        predict_files(
            replace(job, other_inputs=other_inputs),
            ComputeOptions(device=device, kernels=kernels, threads=threads, ray_address=ray_address),
            tally,
            paths=inputs or (),
            texts=text or (),
            out=out,
            row_format=output_format or next(by_suffix, RowFormat.JSONL),
            draw=draw,
            overwrite=overwrite,
        )
