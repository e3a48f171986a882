import pytest
from typer.main import get_command
from typer.testing import CliRunner

from litesplit.cli.main import cli
from litesplit.engine.tasks.settings import INPUT_SETTINGS

TAKING_FILES = "run", "predict", "compare", "bench", "verify", "fix"


@pytest.mark.parametrize("command", ["serve", "partition", "doctor", *TAKING_FILES])
def test_every_command_explains_itself(command):
    result = CliRunner().invoke(cli, [command, "--help"])
    assert result.exit_code == 0 and "Usage" in result.output


@pytest.mark.parametrize("command", TAKING_FILES)
def test_every_command_that_takes_a_file_has_a_flag_for_each_input_setting(command):
    assert {each.name for each in get_command(cli).commands[command].params} >= set(INPUT_SETTINGS)
