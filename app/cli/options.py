"""What several subcommands share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from app.config import Limits
from app.errors import BadConfiguration, InvalidModel, LitesplitError
from app.logs import printable

# 2 is for a command line that cannot be understood.
EXIT_FAILED, EXIT_BAD_FILE = 1, 3
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite file.", show_default=False, readable=False)
]


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidModel(f"Cannot read {path}: {error.strerror}.") from error


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise typer.BadParameter(f"{name!r} is not one of auto, cpu, cuda and cuda:N.")
    return name


DeviceOption = Annotated[
    str,
    typer.Option(
        envvar="LITESPLIT_DEVICE", callback=_device, metavar="auto|cpu|cuda|cuda:N", help="Where torch computes."
    ),
]


def limits_from_environment() -> Limits:
    given = {}
    for field in fields(Limits):
        variable = Limits.variable(field.name)
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal() or not int(text):
                raise BadConfiguration(f"{variable} is {text!r}, but must be a whole number above 0.")
            given[field.name] = int(text)
    return Limits(**given)


@contextmanager
def reported(status: int = EXIT_FAILED) -> Iterator[None]:
    try:
        yield
    except LitesplitError as error:
        typer.echo(f"litesplit: {printable(str(error))}", err=True)
        raise typer.Exit(status) from error
