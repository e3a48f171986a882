"""The `litesplit` command. Each subcommand imports what it needs only when it runs, so that all start quickly."""

import typer

from app.cli.bench import bench
from app.cli.compare import compare
from app.cli.doctor import doctor
from app.cli.partition import partition
from app.cli.run import run
from app.cli.serve import serve

cli = typer.Typer(
    help="Split a TFLite model between a GPU delegate and the CPU, explain the split, and run it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in serve, partition, run, compare, bench, doctor:
    cli.command()(command)
