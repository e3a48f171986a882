"""What several subcommands share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Annotated

import typer

from app.config import Limits
from app.errors import BadConfiguration, LitesplitError

EXIT_FAILED = 1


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


def printable(text: str) -> str:
    """Names come from files, and must not reach a terminal as control sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@contextmanager
def reported(status: int = EXIT_FAILED) -> Iterator[None]:
    try:
        yield
    except LitesplitError as error:
        typer.echo(f"litesplit: {printable(str(error))}", err=True)
        raise typer.Exit(status) from error
