import os
from unittest import mock

import torch
from PIL import Image
from typer.testing import CliRunner

from litesplit.cli.main import cli


def in_process(*arguments, status=0):
    """A command in this process, which saves importing torch each time. What it sets for its process is put back."""
    command = *arguments, "--device", "cpu", "--threads", torch.get_num_threads()
    with mock.patch.dict(os.environ), mock.patch.object(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS):
        result = CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result
