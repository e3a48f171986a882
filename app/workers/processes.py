"""Child processes that end with their parent, however it ends."""

import ctypes
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
# `-P` keeps the working directory, which may hold modules named like ours, off the path.
_BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "import litesplit.workers.processes as p; p.child()"
)


class Crashed(Exception):
    """A process ended without an answer."""


def spawn(
    function: Callable[..., None], *args: Any, descriptors: Sequence[int] = (), **options: Any
) -> "subprocess.Popen[bytes]":
    """Run a function in a new interpreter, which can start CUDA. Call this from a thread that outlives the child."""
    command = [sys.executable, "-P", "-c", _BOOTSTRAP]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors, process_group=0, **options)
    assert process.stdin
    process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(os.getpid()) + pickle.dumps((function, args)))
    process.stdin.flush()
    return process


def child() -> None:
    """The entry point of a process that `spawn` started."""
    _exit_with_parent(pickle.load(sys.stdin.buffer))
    function, args = pickle.load(sys.stdin.buffer)
    function(*args)


def _exit_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL) == 0:
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def describe_exit(status: int) -> str:
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"


def isolated(function: Callable[[], T], seconds: float) -> T:
    """Runs native code in a fork, where it can neither crash nor hang this process, nor write to its log."""
    receiving, sending = os.pipe()
    parent, pid = os.getpid(), os.fork()
    if pid == 0:
        try:
            _exit_with_parent(parent)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            try:
                outcome: tuple[Any, Exception | None] = function(), None
            except MemoryError:
                outcome = None, Crashed("ran out of memory")
            except Exception as error:
                outcome = None, error
            try:
                answer = pickle.dumps(outcome)
            except Exception as error:
                answer = pickle.dumps((None, Crashed(f"could not send back {outcome[1] or 'its result'!r}: {error!r}")))
            with os.fdopen(sending, "wb") as pipe:
                pipe.write(answer)
        finally:
            os._exit(0)
    os.close(sending)
    with os.fdopen(receiving, "rb") as answers:
        waiting = select.poll()
        waiting.register(answers, select.POLLIN)
        answered = waiting.poll(max(seconds, 0) * 1000)
        if not answered:
            os.kill(pid, signal.SIGKILL)
        answer = answers.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status or not answer:
        raise Crashed(f"ended with {describe_exit(status)}" if answered else f"did not finish in {seconds:.0f} s")
    result: T
    result, raised = pickle.loads(answer)
    if raised:
        raise raised
    return result
