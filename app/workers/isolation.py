"""Running native code in a child process, where it can neither crash nor hang this one, nor write to its log."""

import faulthandler
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from litesplit.workers.processes import Crashed, in_fork, pickled_outcome, python_command, unpickled_outcome

T = TypeVar("T")
# On macOS a fork of a process that has used the system's libraries, as NumPy does, may crash.
CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")
# The parent ends its child at the deadline. This much later the child ends itself, in case the parent is gone.
_GRACE_SECONDS = 5


def isolated(function: Callable[[], T], seconds: float) -> T:
    """What the function returns or raises, or `Crashed`. Unless `CAN_FORK`, the function must be picklable."""
    return in_fork(function, seconds) if CAN_FORK else in_new_interpreter(function, seconds)


def in_new_interpreter(function: Callable[[], T], seconds: float) -> T:
    job = b"".join(map(pickle.dumps, (sys.path, seconds, function)))
    try:
        child = subprocess.run(
            python_command(__name__), input=job, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise Crashed(f"did not finish in {seconds:.0f} s") from None
    result: T = unpickled_outcome(child.returncode, child.stdout)
    return result


def child() -> None:
    """The entry point of a process that `in_new_interpreter` started."""
    faulthandler.dump_traceback_later(pickle.load(sys.stdin.buffer) + _GRACE_SECONDS, exit=True)
    with os.fdopen(os.dup(1), "wb") as answer:
        # Native code may print, so the answer gets the pipe to itself.
        os.dup2(2, 1)
        answer.write(pickled_outcome(lambda: pickle.load(sys.stdin.buffer)()))
    os._exit(0)
