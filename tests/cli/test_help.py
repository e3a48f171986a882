import pytest
from typer.testing import CliRunner

from litesplit.cli.main import cli


@pytest.mark.parametrize("command", ["serve", "run", "partition", "compare", "bench", "doctor"])
def test_every_command_explains_itself(command):
    result = CliRunner().invoke(cli, [command, "--help"])
    assert result.exit_code == 0 and "Usage" in result.output
