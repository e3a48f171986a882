"""The table of subcommands."""

import io
import sys

import typer

from litesplit.cli.commands.bench import bench
from litesplit.cli.commands.compare import compare
from litesplit.cli.commands.doctor import doctor
from litesplit.cli.commands.fix import fix
from litesplit.cli.commands.partition import partition
from litesplit.cli.commands.predict import predict
from litesplit.cli.commands.run import run
from litesplit.cli.commands.serve import serve
from litesplit.cli.commands.verify import verify

cli = typer.Typer(
    help="Split a TFLite model between a GPU delegate and the CPU, explain the split, and run it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@cli.callback()
def _escape_what_the_output_cannot_encode() -> None:
    # On Windows a file or a pipe takes a code page, which lacks most characters that a name may hold.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


for command in serve, partition, predict, run, compare, verify, fix, bench, doctor:
    cli.command()(command)
