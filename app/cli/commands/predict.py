import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from litesplit.cli import options
from litesplit.cli.options import EXIT_FAILED, exit_on_error, exit_on_write_error, read_file
from litesplit.config import Limits, tile_cache
from litesplit.engine.options import Kernels, RunOptions, TargetName, TargetOptions
from litesplit.engine.tasks.settings import Resize, Task
from litesplit.errors import BadConfiguration

if TYPE_CHECKING:
    from litesplit.bulk.result_file import Printed, ResultFile
    from litesplit.engine.tasks.predictor import Predictor
    from litesplit.engine.tflite.dtypes import Array

_FROM_MODEL = "the model's"
_MANY_INPUTS = 50


class OutputFormat(StrEnum):
    JSONL = "jsonl"
    # The same.
    JSON = "json"
    CSV = "csv"


def predict(
    model: options.ModelArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="Images, recordings, texts, .npy or .npz files, or folders of them.", show_default=False),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="A text for a model that takes one. It may be repeated.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", dir_okay=False, help="Write to this file, which the same command resumes."),
    ] = None,
    output_format: Annotated[
        OutputFormat | None, typer.Option("--format", show_default="csv for -o NAME.csv, and else jsonl")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(file_okay=False, metavar="FOLDER", help="Also write annotated pictures and masks.")
    ] = None,
    task: Annotated[Task | None, typer.Option(show_default=_FROM_MODEL)] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="The most classes or boxes in a result.")] = None,
    threshold: Annotated[float | None, typer.Option(help="The lowest score that counts.")] = None,
    iou: Annotated[float | None, typer.Option(help="Drop a box that overlaps a better one by more.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A file with a label, or an index and a label, on each line.", readable=False)
    ] = None,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    resize: Annotated[Resize | None, typer.Option(help=options.RESIZE_HELP, show_default=_FROM_MODEL)] = None,
    antialias: Annotated[bool | None, typer.Option(help=options.ANTIALIAS_HELP, show_default="no")] = None,
    half_pixel: Annotated[
        bool | None, typer.Option(help="Resize from the pixels' centres. MediaPipe does not.", show_default="yes")
    ] = None,
    sample_rate: options.SampleRateOption = 0,
    hop: options.HopOption = None,
    array: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE.npy", help="A further input of the model, the same for every file."),
    ] = None,
    target: options.TargetOption = TargetName.TORCH,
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
    """Print labels, boxes, masks or keypoints for many files, with no server. Exits with 1 if any input failed."""
    from litesplit.cli.local import runnable_model, signature_key
    from litesplit.engine.media.text import read_labels
    from litesplit.system.threads import use_threads

    if not inputs and not text:
        raise typer.BadParameter("Give files, folders or --text.", param_hint="INPUTS")
    target_options = TargetOptions(target.value)
    with exit_on_error():
        listed, other_inputs = read_labels(read_file(labels)) if labels else None, _read_arrays(array or ())
    settings = options.settings_of(
        mean,
        std,
        sample_rate,
        task=task,
        top_k=top_k,
        threshold=threshold,
        iou=iou,
        labels=listed,
        resize=resize,
        antialias=antialias,
        half_pixel=half_pixel,
        hop=hop,
    )
    read, own_threads = runnable_model(model, signature), use_threads(threads)
    from litesplit.bulk.inputs import sha256
    from litesplit.bulk.predict_loop import PredictLoop
    from litesplit.bulk.predictor import BulkPredictor, PredictJob
    from litesplit.bulk.sinks.drawings import DrawingFolder
    from litesplit.bulk.sinks.formats import Csv, JsonLines
    from litesplit.engine.runtime.backends.torch.device import resolve_devices

    with exit_on_error(), exit_on_write_error(out or draw or "the results"):
        content, limits = read.source or b"", Limits.from_environment()
        # The limit on samples is one on requests. That on bytes still bounds a recording that a model takes whole.
        limits = replace(limits, max_samples=2**62)
        run_options = RunOptions(
            signature_key(read, signature), target_options, precision or target_options.default_precision
        )
        job = PredictJob(run_options, settings, other_inputs, draw is not None)
        # With a cluster, this one only checks the settings and says what the model takes.
        place = ("cpu", 1, Kernels.TORCH) if ray_address else (resolve_devices(device)[0], own_threads, kernels)
        local = BulkPredictor(content, job, limits, batch_size, *place, tile_cache())
        predictor, runner = local.predictor, local.run
        is_csv = output_format is OutputFormat.CSV if output_format else bool(out and out.suffix.lower() == ".csv")
        if is_csv and predictor.task is Task.IMAGE and not draw:
            raise BadConfiguration("The results are pictures, which CSV cannot hold: add --draw FOLDER.")
        if draw and not _is_drawable(predictor):
            raise BadConfiguration("The results cannot be drawn on a picture: leave out --draw.")
        loop = PredictLoop(predictor, inputs or (), text or (), out, draw)
        if not ray_address and place[0] == "cpu" and target is TargetName.TORCH and loop.total >= _MANY_INPUTS:
            typer.echo("There is no GPU in use, so --target auto is likely to be faster.", err=True)
        if ray_address:
            from litesplit.bulk.cluster import ClusterRunner
            from litesplit.workers.cluster.connection import connect

            connect(ray_address)
            runner = ClusterRunner(BulkPredictor, content, job, limits, batch_size or 32, device, kernels, threads).run
        is_shown = not out and sys.stdout.isatty()
        form = Csv(predictor.task, predictor.takes in ("audio", "array"), is_shown) if is_csv else JsonLines()
        manifest = {
            "model_id": sha256(content),
            "format": "csv" if is_csv else "jsonl",
            "arrays": {name: sha256(value.tobytes()) for name, value in other_inputs.items()},
            "signature": run_options.signature,
            "choice": run_options.target_options,
            "precision": run_options.precision,
            "any_shape": False,
            **settings.given(),
        }
        with _output(out, manifest, form.header, overwrite) as output:
            drawings = DrawingFolder(draw, overwrite) if draw else None
            failed = loop.run(runner, form.encode, output, drawings, whole=bool(ray_address), show_bar=not is_shown)
    if failed:
        raise typer.Exit(EXIT_FAILED)


def _is_drawable(predictor: "Predictor") -> bool:
    # A drawing is named after its input, and a text is no name for a file.
    if predictor.task is Task.IMAGE:
        return predictor.takes != "text"
    return predictor.takes == "image" and predictor.task is not Task.EMBEDDING


def _read_arrays(arguments: Sequence[str]) -> dict[str, "Array"]:
    arrays = {}
    for name, _, path in (argument.partition("=") for argument in arguments):
        from litesplit.engine.media.arrays import read_npy
        from litesplit.engine.media.formats import File

        if not path:
            raise typer.BadParameter("It takes an input's name and a file, as NAME=FILE.npy.", param_hint="--array")
        arrays[name] = read_npy(File(path, Path(path)))
    return arrays


def _output(
    out: Path | None, manifest: Mapping[str, Any], header: bytes, overwrite: bool
) -> AbstractContextManager["Printed | ResultFile"]:
    from litesplit.bulk.result_file import Printed, ResultFile

    if not out:
        return nullcontext(Printed(sys.stdout.buffer, header))
    if out.exists() and not out.is_file():
        raise BadConfiguration(f"{out} is no regular file, so it cannot be resumed: leave out -o, and redirect.")
    # Excel reads a CSV as UTF-8 only after this mark.
    return ResultFile(out, manifest, header and "\ufeff".encode() + header, overwrite).opened()
