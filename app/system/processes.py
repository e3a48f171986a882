"""Starting child processes. Each ends with its parent, however that ends, and work in one has a deadline."""

import ctypes
import faulthandler
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
# What a function in a `Child` calls with each of its answers.
Send = Callable[[Any], None]
# On macOS a fork of a process that has used the system's libraries, as NumPy does, may crash.
CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")
# Timers overflow on much longer waits.
LONGEST_SECONDS = 10**6
_PR_SET_PDEATHSIG = 1
# The parent ends its child at the deadline. This much later the child ends itself, in case the parent is gone.
_GRACE_SECONDS = 5
_PROGRAM = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m._main()"


class Crashed(Exception):
    """A process ended without an answer. The message is a clause, such as "ended with signal SIGSEGV"."""


class TimedOut(Crashed):
    """A process was ended at its deadline."""

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(f"did not finish in {seconds:.3g} s")


def describe_exit(status: int) -> str:
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"


def spawn(
    function: Callable[..., None], *args: Any, descriptors: Sequence[int] = (), label: str = "", **options: Any
) -> "subprocess.Popen[bytes]":
    """Run a function in a new interpreter, which can start CUDA. Call this from a thread that outlives the child.

    `label` ends its command line, so that a list of processes tells what it is for.
    """
    # `-P` keeps the working directory, which may hold modules named like ours, off the path.
    command = [sys.executable, "-P", "-c", _PROGRAM, *filter(None, [label])]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors, process_group=0, **options)
    assert process.stdin
    process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(os.getpid()) + pickle.dumps((function, args)))
    process.stdin.flush()
    return process


def _main() -> None:
    _exit_with_parent(pickle.load(sys.stdin.buffer))
    function, args = pickle.load(sys.stdin.buffer)
    function(*args)


def _exit_with_parent(parent: int) -> None:
    def watch() -> None:
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)

    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL) == 0:
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


class Child:
    """A new interpreter that runs one function at a time. Make it in a thread that outlives it."""

    def __init__(self, label: str, **options: Any) -> None:
        """`options` are those of `subprocess.Popen`."""
        self.process = spawn(_serve, label=label, stdout=subprocess.PIPE, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()
        self.process.wait()

    def answers(self, function: Callable[[Send], None], seconds: float) -> Iterator[Any]:
        """What the function sends, as it comes. Raises what the function raises, or `Crashed` if the child ends."""
        process, expired = self.process, threading.Event()
        assert process.stdin and process.stdout
        seconds = min(max(seconds, 0), LONGEST_SECONDS)

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump(seconds, process.stdin)
            pickle.dump(function, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            while (message := pickle.load(process.stdout))[0] == "answer":
                yield message[1]
        except (OSError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            raise TimedOut.after(seconds) if expired.is_set() else _ended(status) from None
        finally:
            timer.cancel()
            timer.join()
        if expired.is_set():
            raise TimedOut.after(seconds)
        _unpickled_outcome(message[1])

    def result(self, function: Callable[[], T], seconds: float) -> T:
        """What the function returns or raises, or `Crashed`."""
        (result,) = self.answers(partial(_send_result, function), seconds)
        return result  # type: ignore[no-any-return]


def _send_result(function: Callable[[], object], send: Send) -> None:
    send(function())


def _serve() -> None:
    # Native code may print, so the messages get the pipe to themselves.
    messages = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(kind: str, value: object) -> None:
        pickle.dump((kind, value), messages, pickle.HIGHEST_PROTOCOL)
        messages.flush()

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        # This timer needs no interpreter lock, which a stuck kernel may hold.
        faulthandler.dump_traceback_later(pickle.load(sys.stdin.buffer) + _GRACE_SECONDS, exit=True)
        outcome = _pickled_outcome(lambda: pickle.load(sys.stdin.buffer)(partial(send, "answer")))
        faulthandler.cancel_dump_traceback_later()
        send("outcome", outcome)
    os._exit(0)


class Fork(Generic[T]):
    """A function that runs in a fork of this process. `descriptor` is readable once there is a `result`."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.descriptor, sending = os.pipe()
        parent, self.pid = os.getpid(), os.fork()
        if self.pid == 0:
            try:
                _exit_with_parent(parent)
                answer = _pickled_outcome(function)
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
        if (status := os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])) or not answer:
            raise _ended(status)
        result: T = _unpickled_outcome(answer)
        return result


def _ended(status: int) -> Crashed:
    return Crashed(f"ended with {describe_exit(status)}")


def _unpickled_outcome(outcome: bytes) -> Any:
    """Return or raise what the function did."""
    result, raised = pickle.loads(outcome)
    if raised:
        raise raised
    return result


def _pickled_outcome(function: Callable[[], object]) -> bytes:
    try:
        outcome: tuple[Any, Exception | None] = function(), None
    except MemoryError:
        outcome = None, Crashed("ran out of memory")
    except Exception as error:
        # A pickled exception loses its trace.
        error.add_note("In the child process:\n" + "".join(traceback.format_tb(error.__traceback__)))
        outcome = None, error
    try:
        return pickle.dumps(outcome, 5)
    except Exception as error:
        return pickle.dumps((None, Crashed(f"could not send back {outcome[1] or 'its result'!r}: {error!r}")))


def isolated(function: Callable[[], T], seconds: float, quiet: bool = True) -> T:
    """What the function returns or raises in a child, or `Crashed`. A `quiet` child has no standard error.

    Unless `CAN_FORK`, the function must be picklable.
    """
    return (in_fork if CAN_FORK else in_new_interpreter)(function, seconds, quiet)


def in_new_interpreter(function: Callable[[], T], seconds: float, quiet: bool = True) -> T:
    with Child("isolated", stderr=subprocess.DEVNULL if quiet else None) as child:
        return child.result(function, seconds)


def in_fork(function: Callable[[], T], seconds: float, quiet: bool = True) -> T:
    def silenced() -> T:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        return function()

    fork, waiting = Fork(silenced if quiet else function), select.poll()
    waiting.register(fork.descriptor, select.POLLIN)
    if not waiting.poll(min(max(seconds, 0), LONGEST_SECONDS) * 1000):
        fork.kill()
        raise TimedOut.after(seconds)
    return fork.result()
