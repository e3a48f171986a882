"""What several subcommands share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import isfinite
from pathlib import Path
from typing import Annotated, Any

import typer

from litesplit.config import DEVICE_PATTERN
from litesplit.engine.options import Kernels, Precision, TargetName
from litesplit.engine.tasks.settings import Settings
from litesplit.errors import BadConfiguration, InvalidModel, LitesplitError, MalformedRequest, NoVulkan, TorchFailed
from litesplit.logs import printable

# 2 is for a command line that cannot be understood.
EXIT_FAILED, EXIT_BAD_FILE, EXIT_NO_VULKAN = 1, 3, 4
# These errors are no fault of the file.
_EXITS = {TorchFailed: EXIT_FAILED, NoVulkan: EXIT_NO_VULKAN}
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite file.", show_default=False, readable=False)
]


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidModel(f"Cannot read {path}: {error.strerror}.") from error


def _device(name: str) -> str:
    if not re.fullmatch(DEVICE_PATTERN, name):
        raise typer.BadParameter(f"{name!r} is not one of auto, cpu, cuda and cuda:N.")
    return name


DeviceOption = Annotated[
    str,
    typer.Option(
        envvar="LITESPLIT_DEVICE", callback=_device, metavar="auto|cpu|cuda|cuda:N", help="Where torch computes."
    ),
]

KernelsOption = Annotated[
    Kernels,
    typer.Option(
        envvar="LITESPLIT_KERNELS",
        help="triton: litesplit's own fused kernels. auto takes them on a GPU of compute capability 8.0 or more.",
    ),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        envvar="LITESPLIT_THREADS",
        min=1,
        max=1024,
        help="The threads that a worker computes with, in torch and LiteRT alike.",
        show_default="its share of the usable cores, and at most OMP_NUM_THREADS",
    ),
]

RayOption = Annotated[
    str | None, typer.Option(envvar="LITESPLIT_RAY_ADDRESS", help="Compute on this Ray cluster, from one of its nodes.")
]


SampleArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[INPUT]", help="An image, a recording, or an .npy or .npz file.", show_default="a random one"
    ),
]
TargetOption = Annotated[TargetName, typer.Option(help="What decides the nodes that run on torch.")]
PrecisionOption = Annotated[Precision | None, typer.Option(show_default="the target's")]
SignatureOption = Annotated[str | None, typer.Option(help="Needed where the model has several.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MeanOption = Annotated[
    str,
    typer.Option(
        metavar="N[,N,N]",
        help="A pixel p, from 0 to 255, becomes (p - mean) / std.",
        show_default="the model's metadata",
    ),
]
StdOption = Annotated[str, typer.Option(metavar="N[,N,N]", show_default="the model's metadata")]
SampleRateOption = Annotated[
    int, typer.Option(min=0, max=10**6, help="What recordings are resampled to.", show_default="the model's metadata")
]
RESIZE_HELP = "How a picture is fitted to the input: whole, with bars, or by its middle."
ANTIALIAS_HELP = "Smooth a picture as it is shrunk."


def _seconds(value: float | None) -> float | None:
    if value is not None and not (isfinite(value) and value > 0):
        raise typer.BadParameter("It must be a number of seconds above 0.")
    return value


HopOption = Annotated[
    float | None,
    typer.Option(
        callback=_seconds,
        metavar="SECONDS",
        help="From the start of one window of a recording to that of the next.",
        show_default="a window's length",
    ),
]


def settings_of(mean: str, std: str, sample_rate: int, **others: Any) -> Settings:
    """The settings that the flags give. One that is out of range is an error of the command line."""
    try:
        means, stds = ([float(number) for number in text.replace(",", " ").split()] for text in (mean, std))
    except ValueError as error:
        raise typer.BadParameter("--mean and --std take numbers, with commas between them.") from error
    if bool(means) != bool(stds):
        raise typer.BadParameter("Give both --mean and --std.")
    try:
        return Settings(mean=means or None, std=stds or None, sample_rate=sample_rate or None, **others)
    except MalformedRequest as error:
        raise typer.BadParameter(str(error)) from error


@contextmanager
def exit_on_error(status: int = EXIT_FAILED) -> Iterator[None]:
    try:
        yield
    except LitesplitError as error:
        typer.echo(f"litesplit: {printable(str(error))}", err=True)
        raise typer.Exit(_EXITS.get(type(error), status)) from error


@contextmanager
def exit_on_write_error(target: object) -> Iterator[None]:
    """For use within `exit_on_error`. A pipe that its reader has closed is left to Typer, which exits quietly."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadConfiguration(
            f"Cannot write {error.filename or target}: {error.strerror}. Run again to resume."
        ) from error
