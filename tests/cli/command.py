import subprocess
import sys

from tools.local_server import ROOT


def litesplit(*arguments, status=0, python=(), logs=False):
    """With `logs`, the command is expected to log a bug, with its traceback."""
    command = [sys.executable, *python, "-m", "litesplit", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == status, result.stderr
    assert logs or "Traceback" not in result.stderr
    return result


def saved(path, content):
    path.write_bytes(content)
    return path
