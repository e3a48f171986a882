import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from litesplit.cli import options
from litesplit.cli.options import EXIT_FAILED, exit_on_error
from litesplit.config import Limits, tile_cache
from litesplit.engine.requests import Choice, File, Kernels, TargetName
from litesplit.errors import BadConfiguration
from litesplit.logs import printable

if TYPE_CHECKING:
    from litesplit.cli.bulk_files import BulkFiles
    from litesplit.workers.bulk import Outcome


def run(
    model: options.ModelArgument,
    inputs: Annotated[
        list[Path],
        typer.Argument(exists=True, readable=False, help="Images, WAV, .npy or .npz files, or folders of them."),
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
    sample_rate: options.SampleRateOption = 0,
    batch_size: Annotated[int, typer.Option(min=1, max=4096)] = 32,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
    ray_address: options.RayOption = None,
) -> None:
    """Run a model over many files, with no server. Run it again to resume. Exits with 1 if any file failed."""
    from litesplit.cli.bulk_files import BulkFiles
    from litesplit.cli.local import runnable_model, signature_key
    from litesplit.workers.threads import use_threads

    choice, decoding, read = Choice(target.value), options.decoding(mean, std, sample_rate), runnable_model(model)
    own_threads = use_threads(threads)
    from litesplit.engine.backends.torch.device import resolve_devices
    from litesplit.workers.bulk import BulkRunner, BulkSettings

    with exit_on_error():
        content, files = read.source or b"", BulkFiles(inputs, out)
        # The limits on one request do not apply to the user's own files.
        limits = replace(Limits.from_environment(), max_samples=2**62, max_request_bytes=2**62)
        settings = BulkSettings(
            signature_key(read, signature), choice, precision or choice.default_precision, decoding, top_k
        )
        runner: Callable[[Iterator[File]], Iterator[Outcome]]
        if ray_address:
            from litesplit.workers.cluster.bulk import ClusterRunner
            from litesplit.workers.cluster.connection import connect

            connect(ray_address)
            runner = ClusterRunner(content, settings, limits, batch_size, device, kernels, threads).run
        else:
            place = resolve_devices(device)[0], own_threads, kernels, tile_cache()
            runner = BulkRunner(content, settings, limits, batch_size, *place).run
        try:
            files.resume({"model_id": hashlib.sha256(content).hexdigest(), **asdict(settings)})
            failed = _run_files(files, runner)
        except OSError as error:
            raise BadConfiguration(
                f"Cannot write {error.filename or out}: {error.strerror}. Run again to resume."
            ) from error
    if failed:
        raise typer.Exit(EXIT_FAILED)


def _run_files(files: "BulkFiles", runner: Callable[[Iterator[File]], Iterator["Outcome"]]) -> int:
    """Run every file that has no result yet, showing progress, and return how many failed."""
    from rich.progress import MofNCompleteColumn, Progress

    from litesplit.cli.tables import plain_console

    console, counts = plain_console(stderr=True), {"done": 0, "already done": 0, "failed": 0}
    total, notes = sum(1 for _ in files.walk()), Counter[str]()
    if not total:
        raise BadConfiguration("The inputs hold no image, WAV, .npy or .npz file.")
    columns = *Progress.get_default_columns()[1:], MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)

        def count(name: str, kind: str, problem: str | None = None) -> None:
            counts[kind] += 1
            progress.advance(task)
            if problem:
                console.print(printable(f"{name}: {problem}"), soft_wrap=True)

        def pending_files() -> Iterator[File]:
            for name, path in files.walk():
                try:
                    if files.is_done(name, path):
                        count(name, "already done")
                    else:
                        yield File(name, path.read_bytes())
                except OSError as error:
                    count(name, "failed", f"{error.strerror}.")

        for outcome in runner(pending_files()):
            files.write(outcome.name, outcome.results)
            count(outcome.name, "failed" if outcome.error else "done", outcome.error)
            notes.update(set(outcome.notes))
    for note, files_with_it in notes.items():
        console.print(printable(f"For {files_with_it:,} file(s): {note}"), soft_wrap=True)
    counts["of other kinds passed over"] = files.skipped
    console.print("Files: " + ", ".join(f"{n:,} {kind}" for kind, n in counts.items() if n or kind == "done") + ".")
    return counts["failed"]
