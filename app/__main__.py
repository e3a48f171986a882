from litesplit.cli.main import cli

cli(prog_name="litesplit")
