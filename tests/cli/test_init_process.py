"""The command as process 1 of a namespace of its own, as in a container."""

import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from tools.local_server import LITESPLIT, ROOT, local_server

UNSHARE = "unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"
pytestmark = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], check=False).returncode != 0,
    reason="needs a PID namespace",
)


def process_1(unshare):
    (child,) = psutil.Process(unshare.pid).children()
    return child


def status_after(stop, held_module, folder, prefix=()):
    """The server's exit status, given a signal while its import of this module waits for standard input to end."""
    (folder / f"{held_module}.py").write_text("import sys\nprint('held', flush=True)\nsys.stdin.read()")
    command = [*UNSHARE, *prefix, *LITESPLIT, "serve", "--port", "0", "--store", folder / "store"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as unshare:
        try:
            assert unshare.stdout.readline() == b"held\n"
            process_1(unshare).send_signal(stop)
            if prefix:
                unshare.stdin.close()
            return unshare.wait(30)
        finally:
            unshare.kill()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("module", ["typer", "uvicorn"])
def test_a_signal_during_an_import_ends_the_server(tmp_path, stop, module):
    assert status_after(stop, module, tmp_path) == 128 + stop


def test_the_images_command_keeps_a_signal_that_comes_while_python_starts(tmp_path):
    command = json.loads(re.findall(r"^CMD (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[0])
    prefix = command[: command.index("litesplit")]
    assert prefix and status_after(signal.SIGTERM, "sitecustomize", tmp_path, prefix) == 143


def test_the_commands_own_status_is_passed_on():
    assert subprocess.run([*UNSHARE, *LITESPLIT, "nothing"], cwd=ROOT, capture_output=True, check=False).returncode == 2


@pytest.mark.long
@pytest.mark.parametrize("http_workers", [1, 2])
def test_a_server_that_is_ready_stops_cleanly(http_workers):
    command = [*UNSHARE, "--mount-proc", *LITESPLIT, "serve"]
    with local_server("--device", "cpu", "--workers", 1, "--http-workers", http_workers, command=command) as server:
        process_1(server.process).terminate()
        assert server.process.wait(60) == 0
