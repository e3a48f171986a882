"""`ChildProcess`, as a fork and as a new interpreter, and that nothing else starts a process."""

import ast
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from litesplit.system import processes
from litesplit.system.processes import DISCARD, ChildProcess, Crashed, TimedOut, finished, isolated, run_program
from tests.processes import assert_none_outlives, descendants, has_ended
from tools.local_server import ROOT, wait_for

HANG = partial(time.sleep, 600)
STARTERS = (
    "subprocess",
    "multiprocessing",
    "pty",
    "asyncio.subprocess",
    "asyncio.create_subprocess",
    "concurrent.futures.Process",
    "psutil.Popen",
    *(f"os.{name}" for name in ("fork", "exec", "spawn", "posix_spawn", "popen", "system")),
)


@pytest.fixture(params=[True, False], ids=["fork", "new interpreter"])
def fork(request):
    return request.param


@pytest.fixture
def child(fork):
    with ChildProcess("tested", fork=fork) as child:
        yield child


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (package + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_no_other_module_starts_a_process():
    files = (ROOT / "app").rglob("*.py")
    starting = {path for path in files if any(name.startswith(STARTERS) for name in dotted_names(path))}
    # As process 1 the command forks, and the child carries on as the command.
    assert starting == {ROOT / "app/system/processes.py", ROOT / "app/__main__.py"}


def test_the_result_comes_from_a_process_that_then_ends(child):
    pid = child.run(os.getpid, 60)
    assert pid != os.getpid() and not psutil.pid_exists(pid)
    assert child.run(partial(bytes, 1 << 20), 60) == bytes(1 << 20)


class Picky(Exception):
    def __init__(self, cause, _):
        super().__init__(cause)


def fail(kind):
    raise kind("the cause", threading.Lock())


@pytest.mark.parametrize(
    ("function", "error", "message", "status"),
    [
        (partial(int, "x"), ValueError, "invalid literal", None),
        (threading.Lock, TypeError, "cannot pickle", None),
        (partial(fail, ValueError), Crashed, "could not send back ValueError('the cause'", None),
        (partial(fail, Picky), Crashed, "could not send back Picky('the cause'", None),
        (partial(bytearray, 1 << 60), Crashed, "ran out of memory", None),
        (partial(os._exit, 7), Crashed, "ended with exit status 7", 7),
        (partial(signal.raise_signal, signal.SIGKILL), Crashed, "ended with signal SIGKILL", -9),
    ],
)
def test_a_failure_is_raised_in_the_parent(child, function, error, message, status):
    with pytest.raises(error) as raised:
        child.run(function, 60)
    assert (raised.type, getattr(raised.value, "exit_status", None)) == (error, status)
    assert str(raised.value).startswith(message)


def test_an_error_keeps_its_trace(child):
    with pytest.raises(FileNotFoundError) as raised:
        child.run(Path("absent").read_bytes, 60)
    assert "in read_bytes" in raised.value.__notes__[0]


def test_the_deadline_holds_while_nobody_waits(child):
    child.start(HANG, 0.5)
    wait_for(partial(has_ended, psutil.Process(child.pid)))
    with pytest.raises(TimedOut, match=r"did not finish in 0\.5 s"):
        child.result()
    assert child.run(int, 60) == 0


def test_a_child_that_ended_in_time_is_not_late_however_late_it_is_asked(child):
    child.start(partial(os._exit, 7), 60)
    wait_for(partial(has_ended, psutil.Process(child.pid)))
    child._timer.function()
    with pytest.raises(Crashed, match="exit status 7"):
        child.result()


def send_two_then(function, send):
    send(1)
    send(2)
    function()


@pytest.mark.parametrize(("end", "error"), [(partial(os._exit, 1), Crashed), (partial(int, "x"), ValueError)])
def test_the_answers_before_a_failure_are_kept(child, end, error):
    answers = []
    with pytest.raises(error):
        answers.extend(child.answers(partial(send_two_then, end), 60))
    assert answers == [1, 2]


def test_a_child_whose_answers_are_abandoned_ends(child):
    answers = child.answers(partial(send_two_then, HANG), 60)
    assert next(answers) == 1
    pid = child.pid
    answers.close()
    assert not psutil.pid_exists(pid)


def test_polling_tells_the_finished_from_the_running(child, fork):
    child.start(HANG, 60)
    with ChildProcess("quick", fork=fork) as quick:
        quick.start(int, 60)
        assert finished([child, quick], 60) == [quick] and quick.result() == 0
    assert finished([child]) == []


@pytest.mark.parametrize("is_early", [True, False])
def test_another_thread_cancels_a_function_even_before_it_starts(child, is_early):
    if is_early:
        child.cancel()
    else:
        threading.Timer(0.2, child.cancel).start()
    with pytest.raises(Crashed, match="SIGKILL"):
        child.run(HANG, 60)


@pytest.mark.parametrize(("stderr", "shown"), [(None, "noise"), (DISCARD, "")])
def test_what_the_child_prints_spoils_neither_its_answer_nor_the_parents_output(fork, stderr, shown, capfd):
    assert ChildProcess("noisy", fork=fork, stderr=stderr).run(partial(os.write, 1, b"noise"), 60) == 5
    assert capfd.readouterr() == ("", shown)


def test_an_interpreter_is_reused_after_an_error_and_replaced_once_it_has_ended():
    with ChildProcess("reused", reuse=True) as child:
        first = child.run(os.getpid, 60)
        with pytest.raises(ValueError, match="invalid literal"):
            child.run(partial(int, "x"), 60)
        assert child.run(os.getpid, 60) == first
        (process,) = descendants(os.getpid(), "reused")
        process.kill()
        child.exit_status(wait=True)
        assert child.run(os.getpid, 60) != first
    assert not descendants(os.getpid(), "reused")


def test_a_server_ends_as_any_program_does(capfd):
    with ChildProcess("server") as child:
        child.serve(partial(int, "x"))
        assert child.exit_status(wait=True) == 1 and "invalid literal" in capfd.readouterr().err
        child.serve(HANG)
        assert child.exit_status() is None
        child.terminate()
        assert child.exit_status(wait=True) == -signal.SIGTERM


@pytest.mark.parametrize("can_fork", [True, False])
def test_without_fork_a_new_interpreter_takes_its_place(can_fork, monkeypatch):
    monkeypatch.setattr(processes, "CAN_FORK", can_fork)
    assert isolated(partial(eval, "'pytest' in __import__('sys').modules", {}), 60) == can_fork
    assert run_program(["sh", "-c", "echo a; echo b >&2; exit 3"], 60) == (3, "a\nb\n")
    with pytest.raises(TimedOut):
        run_program(["sleep", "600"], 0.5)


PARENT = """
import sys
from functools import partial
from litesplit.system.processes import ChildProcess, run_program

if sys.argv[1] == "program":
    run_program(["sh", "-c", f"touch {sys.argv[2]}; exec sleep 600"], 600)
ChildProcess("orphan", fork=sys.argv[1] == "fork").run(partial(exec, sys.argv[3]), 600)
"""


@pytest.mark.parametrize("kind", ["fork", "interpreter", "program"])
def test_no_child_outlives_a_killed_parent(kind, tmp_path):
    started = tmp_path / "started"
    hang = f"open({str(started)!r}, 'w').close(); import time; time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", PARENT, kind, started, hang], cwd=ROOT) as parent:
        wait_for(started.exists)
        assert psutil.Process(parent.pid).children()
        assert_none_outlives(parent.pid)
