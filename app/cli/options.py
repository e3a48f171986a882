"""The flags and exit statuses that several subcommands share."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from litesplit.config import DEVICE_PATTERN
from litesplit.engine.options import Kernels, PhonePrecision, Precision, TargetName
from litesplit.engine.tasks.settings import NO_SETTINGS, Resize, Settings
from litesplit.errors import LitesplitError, MalformedRequest, NoVulkan, TorchFailed
from litesplit.logs import printable

# 2 is for a command line that cannot be understood.
EXIT_FAILED, EXIT_BAD_FILE, EXIT_NO_VULKAN = 1, 3, 4
# These errors are no fault of the file.
_EXITS = {TorchFailed: EXIT_FAILED, NoVulkan: EXIT_NO_VULKAN}
FROM_MODEL = "the model's"
ModelArgument = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="A .tflite file, a MediaPipe .task, or FILE.task/MODEL.tflite.",
        show_default=False,
        readable=False,
    ),
]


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
TargetOption = Annotated[
    TargetName | None,
    typer.Option(help="What decides the nodes that run on torch.", show_default="torch on a GPU, or else auto"),
]
PhonePrecisionOption = Annotated[
    PhonePrecision, typer.Option(help="Apps get fp16 unless they ask for float32. With exact, fp16 is not checked.")
]
PrecisionOption = Annotated[Precision | None, typer.Option(show_default="the target's")]
SampleSignatureOption = Annotated[str | None, typer.Option(help="Needed with INPUT where the model has several.")]
SignatureOption = Annotated[str | None, typer.Option(help="Needed where the model has several.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _input_settings(
    mean: Annotated[
        str,
        typer.Option(
            metavar="N[,N,N]", help="A pixel p, from 0 to 255, becomes (p - mean) / std.", show_default=FROM_MODEL
        ),
    ] = "",
    std: Annotated[str, typer.Option(metavar="N[,N,N]", show_default=FROM_MODEL)] = "",
    resize: Annotated[
        Resize | None,
        typer.Option(help="How a picture is fitted: whole, with bars, or by its middle.", show_default=FROM_MODEL),
    ] = None,
    antialias: Annotated[bool | None, typer.Option(help="Smooth a picture as it is shrunk.", show_default="no")] = None,
    half_pixel: Annotated[
        bool | None, typer.Option(help="Resize from the pixels' centres. MediaPipe does not.", show_default="yes")
    ] = None,
    white: Annotated[
        float | None,
        typer.Option(
            help="The value of white in a picture of floats or of more than 8 bits.", show_default="the file's"
        ),
    ] = None,
    sample_rate: Annotated[
        int | None, typer.Option(help="What recordings are resampled to.", show_default=FROM_MODEL)
    ] = None,
    hop: Annotated[
        float | None,
        typer.Option(help="Seconds from one window or frame to the next.", show_default="a window, or a frame"),
    ] = None,
) -> Settings:
    """The settings by which a file becomes a tensor."""
    try:
        means, stds = ([float(number) for number in text.replace(",", " ").split()] for text in (mean, std))
    except ValueError as error:
        raise typer.BadParameter("--mean and --std take numbers, with commas between them.") from error
    if bool(means) != bool(stds):
        raise typer.BadParameter("Give both --mean and --std.")
    pictures = changed(NO_SETTINGS, mean=means or None, std=stds or None, resize=resize, antialias=antialias)
    return changed(pictures, half_pixel=half_pixel, white=white, sample_rate=sample_rate, hop=hop)


def with_input_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command with the flags of `_input_settings` in place of its keyword `settings`, which gets what they give."""
    flags = inspect.signature(_input_settings).parameters

    @wraps(command)
    def with_flags(**given: Any) -> None:
        settings = _input_settings(**{name: given.pop(name) for name in flags})
        command(settings=settings, **given)

    parameters = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, own in inspect.signature(command).parameters.items()
        for each in (flags.values() if name == "settings" else [own])
    ]
    # Typer reads both.
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags


def changed(settings: Settings, **values: Any) -> Settings:
    """The settings with these values. One that is out of range is an error of the command line."""
    try:
        return replace(settings, **values)
    except MalformedRequest as error:
        raise typer.BadParameter(str(error)) from error


@contextmanager
def exit_on_error(status: int = EXIT_FAILED) -> Iterator[None]:
    try:
        yield
    except LitesplitError as error:
        typer.echo(f"litesplit: {printable(str(error))}", err=True)
        raise typer.Exit(_EXITS.get(type(error), status)) from error
