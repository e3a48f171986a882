import sys

from litesplit.system.init_process import accept_stop_signals


def main() -> None:
    # This comes before the command's imports, since a signal may arrive during them.
    accept_stop_signals(is_server=sys.argv[1:2] == ["serve"])
    from litesplit.cli.main import cli

    cli(prog_name="litesplit")


if __name__ == "__main__":
    main()
