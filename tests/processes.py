"""Watching the descendants of a process."""

from contextlib import suppress

import psutil

from tools.local_server import wait_for


def descendants(pid, label):
    """Those whose command line has the label."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (label in child.cmdline())
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def busy(pid, label):
    """The descendant with the label, once it has computed for longer than it takes to start."""
    return wait_for(lambda: [each for each in descendants(pid, label) if each.cpu_times().user > 1])[0]


def assert_none_outlives(pid):
    """Kill the process without warning, and wait for all its descendants to end."""
    parent = psutil.Process(pid)
    children = parent.children(recursive=True)
    parent.kill()
    try:
        wait_for(lambda: all(map(has_ended, children)))
    finally:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
