from pathlib import Path
from typing import Annotated

import typer

from litesplit.cli import options
from litesplit.engine.options import Kernels
from litesplit.engine.tasks.settings import Settings


@options.with_input_flags
def run(
    model: options.ModelArgument,
    inputs: Annotated[
        list[Path],
        typer.Argument(exists=True, readable=False, help="Images, recordings, .npy or .npz files, or folders of them."),
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", file_okay=False, help="The folder for the results, an .npz for each input.")
    ],
    *,
    target: options.TargetOption = None,
    precision: options.PrecisionOption = None,
    signature: options.SignatureOption = None,
    top_k: Annotated[int, typer.Option(min=0, help="Also write a .json with the highest scores and their labels.")] = 0,
    settings: Settings,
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
    from litesplit.bulk.job import ComputeOptions
    from litesplit.cli.local import bulk_job, bulk_run

    settings = options.changed(settings, top_k=top_k or None)
    job = bulk_job(model, settings, target=target, precision=precision, signature=signature, batch_size=batch_size)
    compute = ComputeOptions(device=device, kernels=kernels, threads=threads, ray_address=ray_address)
    with bulk_run(job, threads, out) as tally:
        from litesplit.bulk.runs import run_files

        run_files(job, compute, tally, paths=inputs, out=out, overwrite=overwrite)
