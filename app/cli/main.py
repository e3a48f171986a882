"""The `litesplit` command. Each subcommand imports what it needs only when it runs, so that all start quickly."""

import typer

from litesplit.cli.bench import bench
from litesplit.cli.compare import compare
from litesplit.cli.doctor import doctor
from litesplit.cli.partition import partition
from litesplit.cli.run import run
from litesplit.cli.serve import serve

cli = typer.Typer(
    help="Split a TFLite model between a GPU delegate and the CPU, explain the split, and run it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in serve, partition, run, compare, bench, doctor:
    cli.command()(command)
