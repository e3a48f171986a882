"""With this folder on PYTHONPATH, a process and its children lack what Windows lacks."""

# These choose what to use by the platform's name, so they are loaded while that is still true.
import asyncio  # noqa: F401
import os
import select
import signal
import subprocess  # noqa: F401
import sys

import filelock  # noqa: F401
import psutil  # noqa: F401

for module in "fcntl", "grp", "pty", "resource", "termios", "triton", "uvloop":
    sys.modules[module] = None
for owner, names in {
    os: "fork forkpty killpg memfd_create mkfifo nice pread pwrite sched_getaffinity setpgid wait4",
    select: "poll epoll",
    signal: "SIGALRM SIGHUP SIGCHLD alarm",
}.items():
    for name in names.split():
        delattr(owner, name)
