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
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


class Crashed(Exception):
    """A process ended without an answer."""


def python_command(module: str) -> list[str]:
    """A new interpreter that reads a pickled `sys.path` from standard input, and calls the module's `child`."""
    program = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {module} as m; m.child()"
    # `-P` keeps the working directory, which may hold modules named like ours, off the path.
    return [sys.executable, "-P", "-c", program]


def spawn(
    function: Callable[..., None], *args: Any, descriptors: Sequence[int] = (), **options: Any
) -> "subprocess.Popen[bytes]":
    """Run a function in a new interpreter, which can start CUDA. Call this from a thread that outlives the child."""
    command = python_command(__name__)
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


class Fork(Generic[T]):
    """A function that runs in a fork of this process. `descriptor` is readable once there is a `result`."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.descriptor, sending = os.pipe()
        parent, self.pid = os.getpid(), os.fork()
        if self.pid == 0:
            try:
                _exit_with_parent(parent)
                answer = pickled_outcome(function)
                with os.fdopen(sending, "wb") as pipe:
                    pipe.write(answer)
            finally:
                os._exit(0)
        os.close(sending)

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.close(self.descriptor)
        os.waitpid(self.pid, 0)

    def result(self) -> T:
        """Wait for the function, and return what it returned or raise what it raised."""
        with os.fdopen(self.descriptor, "rb") as answers:
            answer = answers.read()
        result: T = unpickled_outcome(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), answer)
        return result


def unpickled_outcome(status: int, answer: bytes) -> Any:
    """Return or raise what the function did, in a child that ended with this status."""
    if status or not answer:
        raise Crashed(f"ended with {describe_exit(status)}")
    result, raised = pickle.loads(answer)
    if raised:
        raise raised
    return result


def pickled_outcome(function: Callable[[], object]) -> bytes:
    try:
        outcome: tuple[Any, Exception | None] = function(), None
    except MemoryError:
        outcome = None, Crashed("ran out of memory")
    except Exception as error:
        outcome = None, error
    try:
        return pickle.dumps(outcome, 5)
    except Exception as error:
        return pickle.dumps((None, Crashed(f"could not send back {outcome[1] or 'its result'!r}: {error!r}")))


def in_fork(function: Callable[[], T], seconds: float) -> T:
    """Run the function in a fork that has no standard error, and is killed after so many seconds."""

    def silenced() -> T:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        return function()

    fork, waiting = Fork(silenced), select.poll()
    waiting.register(fork.descriptor, select.POLLIN)
    if not waiting.poll(max(seconds, 0) * 1000):
        fork.kill()
        raise Crashed(f"did not finish in {seconds:.0f} s")
    return fork.result()
