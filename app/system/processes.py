"""The one way to start a child process. It ends with its parent, however that ends, and its work has a deadline.

The parent pickles the seconds and then a function to the child. The child pickles back `("answer", value)` any number
of times, and then `("end", error or None)`. A pipe that closes before that is a crash.
"""

import ctypes
import faulthandler
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, Self, TypeVar

T = TypeVar("T")
# What a function in a child calls with each of its answers.
Send = Callable[[Any], None]
# On macOS a fork of a process that has used the system's libraries, as NumPy does, may crash.
CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")
# Timers overflow on much longer waits.
LONGEST_SECONDS = 10**6
# As a child's `stderr`, drops what it prints.
DISCARD = subprocess.DEVNULL
_PR_SET_PDEATHSIG = 1
# The parent ends its child at the deadline. This much later the child ends itself, in case the parent is gone.
_GRACE_SECONDS = 5
_PROGRAM = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m._main()"


class Crashed(Exception):
    """A process ended without an answer. The message is a clause, such as "ended with signal SIGSEGV"."""

    # Negative for a signal, and None unless the process has ended by itself.
    exit_status: int | None = None


class TimedOut(Crashed):
    """A process was ended at its deadline."""


def describe_exit(status: int) -> str:
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"


class ChildProcess:
    """Runs one function at a time in a process that starts on demand. Call it from a thread that outlives the process.

    - `label` ends a new interpreter's command line, so that a list of processes tells what it is for.
    - `fork` asks for a fork, which starts at once and needs no pickling. Otherwise, or unless `CAN_FORK`, the child is
      a new interpreter, which can start CUDA, and has only the `environment` and the `descriptors`.
    - `reuse` keeps a new interpreter for the next function, until `close`, a crash or a deadline.
    - `stderr` is the descriptor for all that the child prints, by default this process's standard error.
    """

    def __init__(
        self,
        label: str,
        *,
        fork: bool = False,
        reuse: bool = False,
        stderr: int | None = None,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._label = label
        self._forks = fork and CAN_FORK
        self._reuses = reuse and not self._forks
        self._stderr = stderr
        self._environment = environment
        self._descriptors = descriptors
        self._process: subprocess.Popen[bytes] | _Fork | None = None
        self._timer: threading.Timer | None = None
        self._timed_out: TimedOut | None = None
        self._is_cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, function: Callable[[], T], seconds: float) -> T:
        """Return or raise what the function does, or raise `Crashed`."""
        self.start(function, seconds)
        result: T = self.result()
        return result

    def answers(self, function: Callable[[Send], None], seconds: float) -> Iterator[Any]:
        """Yield what the function sends, as it comes. Then raise what it raised, or `Crashed`."""
        self._begin(function, seconds)
        yield from self._receive()

    def start(self, function: Callable[[], object], seconds: float) -> None:
        """Start the function without waiting for it. `finished` tells when its `result` is there."""
        self._begin(partial(_send_result, function), seconds)

    def result(self) -> Any:
        (result,) = self._receive()
        return result

    def serve(self, function: Callable[[], None]) -> None:
        """Start a server as a new interpreter's program. It has no deadline and no result, so the caller watches it."""
        assert not self._forks
        self._begin(function, None)

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    def exit_status(self, wait: bool = False) -> int | None:
        """The process's exit status, which is negative for a signal, or None while it runs."""
        assert self._process
        return self._process.wait() if wait else self._process.poll()

    def terminate(self) -> None:
        """Ask a server to finish its work and end."""
        assert isinstance(self._process, subprocess.Popen)
        self._process.terminate()

    def cancel(self) -> None:
        """Kill the process, from another thread, so that the running or the next function raises `Crashed`."""
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Kill the process, if there is one, and wait for its end. A later function gets a new one."""
        self._stop_timer()
        process, self._process = self._process, None
        if process:
            process.kill()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()
            process.wait()

    def _begin(self, function: Callable[..., None], seconds: float | None) -> None:
        if self._process and self._process.poll() is not None:
            self.close()
        is_new = self._process is None
        process = self._process = self._process or (_Fork(function, self._stderr) if self._forks else self._spawn())
        try:
            if self._is_cancelled:
                process.kill()
            if seconds is not None:
                seconds = min(max(seconds, 0), LONGEST_SECONDS)
                self._start_timer(seconds)
            if process.stdin:
                self._send(process.stdin, [sys.path, os.getpid()] * is_new + [seconds, function])
        except BaseException:
            self.close()
            raise

    def _spawn(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            # `-P` keeps the working directory, which may hold modules named like ours, off the path.
            [sys.executable, "-P", "-c", _PROGRAM, self._label],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=self._environment,
            pass_fds=self._descriptors,
            process_group=0,
        )

    def _send(self, pipe: IO[bytes], values: Iterable[object]) -> None:
        # The pipe fails only once the child has ended, which whoever waits for it reports.
        with suppress(OSError):
            for value in values:
                pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()
            if not self._reuses:
                pipe.close()

    def _receive(self) -> Iterator[Any]:
        process = self._process
        is_idle = False
        assert process and process.stdout
        try:
            while (message := pickle.load(process.stdout))[0] == "answer":
                yield message[1]
            is_idle = True
        except (OSError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            crash = Crashed(f"ended with {describe_exit(status)}")
            crash.exit_status = status
            raise self._timed_out or crash from None
        finally:
            self._stop_timer()
            if self._timed_out or not (is_idle and self._reuses):
                self.close()
        if message[1] is not None:
            raise message[1]

    def _start_timer(self, seconds: float) -> None:
        """Keep the deadline in a thread, so that it holds while the caller is busy, and where no pipe can be polled."""

        def expire() -> None:
            if self._process and self._process.poll() is None:
                self._timed_out = TimedOut(f"did not finish in {seconds:.3g} s")
                self._process.kill()

        self._timed_out = None
        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        self._timer = timer

    def _stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
            timer.join()

    def fileno(self) -> int:
        """The pipe that the answers come through."""
        assert self._process and self._process.stdout
        return self._process.stdout.fileno()


def finished(children: Sequence[ChildProcess], seconds: float = 0) -> list[ChildProcess]:
    """The started children whose `result` is there, after waiting up to so long for the first. Windows cannot tell."""
    pipes = select.poll()
    for child in children:
        pipes.register(child, select.POLLIN)
    readable = dict(pipes.poll(seconds * 1000))
    return [child for child in children if child.fileno() in readable]


def isolated(function: Callable[[], T], seconds: float, quiet: bool = True) -> T:
    """Run the function in a fork, and return its result. Unless `CAN_FORK`, the function must be picklable."""
    return ChildProcess("isolated", fork=True, stderr=DISCARD if quiet else None).run(function, seconds)


def run_program(command: Sequence[str], seconds: float) -> tuple[int, str]:
    """The exit status of another program, and all that it printed. Raises `TimedOut`."""
    status = 0
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            ChildProcess(command[0], fork=True, stderr=output.fileno()).run(partial(_exec, command), seconds)
        except Crashed as end:
            # The program sends no answer, so its end looks like a crash.
            if end.exit_status is None:
                raise
            status = end.exit_status
        output.seek(0)
        return status, output.read()


def _exec(command: Sequence[str]) -> None:
    if sys.platform == "win32":
        # Windows cannot replace a process.
        os._exit(subprocess.call(command))
    os.execvp(command[0], list(command))


class _Fork:
    """A fork that answers one function, with as much of `subprocess.Popen`'s interface as `ChildProcess` uses."""

    stdin = None

    def __init__(self, function: Callable[[Send], None], stderr: int | None) -> None:
        parent = os.getpid()
        reading, writing = os.pipe()
        self.stdout = os.fdopen(reading, "rb")
        with os.fdopen(writing, "wb") as pipe:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _exit_with_parent(parent)
                    if stderr is not None:
                        os.dup2(os.open(os.devnull, os.O_WRONLY) if stderr == DISCARD else stderr, 2)
                    os.dup2(2, 1)
                    _answer(function, pipe)
                finally:
                    os._exit(0)
        self._status: int | None = None
        self._reaping = threading.Lock()

    def poll(self) -> int | None:
        # The lock is held for long only in `wait`, and so while the fork runs.
        return self._status if self._reaping.locked() else self.wait(os.WNOHANG)

    def wait(self, flags: int = 0) -> Any:
        with self._reaping:
            if self._status is None and (ended := os.waitpid(self.pid, flags))[0]:
                self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _main() -> None:
    """The program of a new interpreter."""
    calls = sys.stdin.buffer
    _exit_with_parent(pickle.load(calls))
    # Native code may print, so the answers get the pipe to themselves.
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while calls.peek(1):  # type: ignore[union-attr]
        if (seconds := pickle.load(calls)) is None:
            server = pickle.load(calls)
            server()
            return
        # This timer needs no interpreter lock, which a stuck kernel may hold.
        faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
        _answer(lambda send: pickle.load(calls)(send), pipe)
        faulthandler.cancel_dump_traceback_later()
    os._exit(0)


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


def _send_result(function: Callable[[], object], send: Send) -> None:
    send(function())


def _answer(function: Callable[[Send], None], pipe: IO[bytes]) -> None:
    def send(kind: str, value: object) -> None:
        # Pickled first, so that a failure leaves no half message in the pipe. In parts, large bytes are not copied.
        parts: list[bytes] = []
        pickle.dump((kind, value), SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL)
        pipe.writelines(parts)
        pipe.flush()

    raised: Exception | None = None
    try:
        function(partial(send, "answer"))
    except MemoryError:
        raised = Crashed("ran out of memory")
    except Exception as error:
        raised = _sendable(error)
    send("end", raised)


def _sendable(error: Exception) -> Exception:
    """The error with its trace, which pickling would lose, or a `Crashed` that names it if it cannot be pickled."""
    error.add_note("In the child process:\n" + "".join(traceback.format_exception(error)))
    try:
        pickle.loads(pickle.dumps(error))
    except Exception as problem:
        return Crashed(f"could not send back {error!r}: {problem!r}")
    return error
