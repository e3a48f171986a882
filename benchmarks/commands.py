"""A whole command's time and memory."""

import os
import subprocess
import tempfile
import time
from typing import NamedTuple

from tools.local_server import ROOT


class Finished(NamedTuple):
    stdout: bytes
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measured(*command: object) -> Finished:
    """Raises if the command fails. Linux counts this process's memory as the least that its child can have."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} ended with {process.returncode}:\n{stderr.read().decode()}")
        return Finished(stdout.read(), seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
