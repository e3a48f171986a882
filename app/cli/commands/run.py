import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from litesplit.cli import options
from litesplit.cli.options import EXIT_FAILED, exit_on_error, exit_on_write_error
from litesplit.config import Limits, tile_cache
from litesplit.engine.media.formats import File
from litesplit.engine.options import Kernels, TargetName, TargetOptions
from litesplit.engine.tasks.settings import Resize, Settings
from litesplit.errors import BadConfiguration

if TYPE_CHECKING:
    from litesplit.bulk.inputs import BulkFiles
    from litesplit.bulk.result_folder import ResultFolder
    from litesplit.bulk.runner import Outcome


def run(
    model: options.ModelArgument,
    inputs: Annotated[
        list[Path],
        typer.Argument(exists=True, readable=False, help="Images, recordings, .npy or .npz files, or folders of them."),
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", file_okay=False, help="The folder for the results, an .npz for each input.")
    ],
    target: options.TargetOption = TargetName.TORCH,
    precision: options.PrecisionOption = None,
    signature: options.SignatureOption = None,
    top_k: Annotated[int, typer.Option(min=0, help="Also write a .json with the highest scores and their labels.")] = 0,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    resize: Annotated[Resize | None, typer.Option(help=options.RESIZE_HELP)] = None,
    antialias: Annotated[bool | None, typer.Option(help=options.ANTIALIAS_HELP)] = None,
    half_pixel: Annotated[bool | None, typer.Option(help="Sample pixels at their centres.")] = None,
    sample_rate: options.SampleRateOption = 0,
    hop: options.HopOption = None,
    batch_size: Annotated[int, typer.Option(min=1, max=4096)] = 32,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
    ray_address: options.RayOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what lies in a result's place but came from another input.")
    ] = False,
) -> None:
    """Run a model over many files, with no server. Run it again to resume. Exits with 1 if any file failed."""
    from litesplit.bulk.inputs import BulkFiles
    from litesplit.bulk.result_folder import ResultFolder
    from litesplit.cli.local import runnable_model, signature_key
    from litesplit.system.threads import use_threads

    target_options, input_settings, read = (
        TargetOptions(target.value),
        options.settings_of(mean, std, sample_rate, hop=hop, resize=resize, antialias=antialias, half_pixel=half_pixel),
        runnable_model(model, signature),
    )
    own_threads = use_threads(threads)
    from litesplit.bulk.runner import BulkRunner, BulkSettings
    from litesplit.engine.runtime.backends.torch.device import resolve_devices

    with exit_on_error():
        content, files = read.source or b"", BulkFiles(inputs, out)
        # The limits on one request do not apply to the user's own files.
        limits = replace(Limits.from_environment(), max_samples=2**62, max_request_bytes=2**62)
        settings = BulkSettings(
            signature_key(read, signature),
            target_options,
            precision or target_options.default_precision,
            input_settings,
            top_k,
        )
        folder = ResultFolder(
            out.resolve(), {"model_id": hashlib.sha256(content).hexdigest(), **settings.recorded()}, overwrite
        )
        runner: Callable[[Iterator[File]], Iterator[Outcome]]
        if ray_address:
            from litesplit.bulk.cluster import ClusterRunner
            from litesplit.workers.cluster.connection import connect

            connect(ray_address)
            runner = ClusterRunner(BulkRunner, content, settings, limits, batch_size, device, kernels, threads).run
        else:
            place = resolve_devices(device)[0], own_threads, kernels, tile_cache()
            runner = BulkRunner(content, settings, limits, batch_size, *place).run
        with exit_on_write_error(out):
            failed = _run_files(files, folder, input_settings, runner, whole=bool(ray_address))
    if failed:
        raise typer.Exit(EXIT_FAILED)


def _check_settings_apply(files: "BulkFiles", input_settings: Settings) -> None:
    from litesplit.engine.tasks.preprocess.files import IGNORED_BECAUSE, kinds_with_settings

    for kind in kinds_with_settings(input_settings):
        if not files.holds(kind):
            raise BadConfiguration(f"No input is {kind}, and {IGNORED_BECAUSE[kind]}.")


def _input_notes(file: File, input_settings: Settings, folder: "ResultFolder") -> Iterator[str]:
    from litesplit.bulk.result_folder import result_name
    from litesplit.engine.tasks.preprocess.files import IGNORED_BECAUSE, kinds_with_settings

    found = file.kind
    for kind in kinds_with_settings(input_settings):
        if kind is not found:
            yield f"Each is {found}, and {IGNORED_BECAUSE[kind].partition(':')[0]}."
    if (short := result_name(file.name, folder.has_ranking)) != file.name:
        yield f"The name is too long for a suffix, so the result is {short}.npz."


def _run_files(
    files: "BulkFiles",
    folder: "ResultFolder",
    input_settings: Settings,
    runner: Callable[[Iterator[File]], Iterator["Outcome"]],
    whole: bool,
) -> int:
    """Run every file that has no result yet, showing progress, and return how many failed."""
    from litesplit.bulk.inputs import Input, read_input
    from litesplit.bulk.result_folder import ConflictError, Origin, result_name, write_problem
    from litesplit.cli.views.progress import Fate, Tally, read_problem

    tally = Tally()
    if not (total := files.count(tally.count)):
        raise BadConfiguration("The inputs hold no image, recording, .npy or .npz file.")
    # A run that was begun with such settings can be resumed with no others.
    if not folder.is_begun():
        _check_settings_apply(files, input_settings)
    folder.begin()
    # The files that the runner holds, each with its origin and its notes.
    running: dict[str, tuple[Input, Origin, list[str]]] = {}

    def count(file: Input, name: str, fate: Fate, notes: Iterable[str] = ()) -> None:
        tally.count(file.name, fate, notes=notes)
        if name not in (file.name, result_name(file.name, folder.has_ranking)):
            tally.note(f"{file.name}, as {name}", "The result has the name that an earlier run gave it.")

    def pending_files() -> Iterator[File]:
        for file in files.walk():
            try:
                # Folders of different names can still give two files one name.
                read = read_input(str(file.path) if file.name in running else file.name, file.path, whole)
                if name := folder.done_as(file, origin := folder.origin(file, read.content)):
                    count(file, name, Fate.ALREADY_DONE)
                else:
                    running[read.name] = file, origin, list(_input_notes(read, input_settings, folder))
                    yield read
            except ConflictError as conflict:
                tally.count(file.name, Fate.FAILED, str(conflict))
            except OSError as error:
                tally.count(file.name, Fate.FAILED, read_problem(error, file.path))

    with tally.running(total):
        folder.locate_sources(files, tally.note)
        for outcome in runner(pending_files()):
            file, origin, input_notes = running.pop(outcome.name)
            if outcome.error:
                tally.count(file.name, Fate.FAILED, outcome.error)
                continue
            try:
                name, is_new = folder.save(file, origin, outcome.results)
                count(file, name, Fate.DONE if is_new else Fate.ALREADY_DONE, (*outcome.notes, *input_notes))
            except ConflictError as conflict:
                tally.count(file.name, Fate.FAILED, str(conflict))
            except OSError as error:
                tally.count(file.name, Fate.FAILED, write_problem(error))
    return tally.counts[Fate.FAILED]
