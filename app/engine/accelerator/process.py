"""LiteRT's GPU accelerator in a child process, since it can crash or hang."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from litesplit.engine.accelerator.driver import driver_variables, no_vulkan
from litesplit.engine.accelerator.jobs import Call, Hardware, Job, Outcome
from litesplit.engine.graph import Model
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.writer import write_model

_ADAPTER = re.compile(r"Selected adapter: (.+?), arch=")
_NO_ADAPTER = "Failed to initialize WebGPU environment"
# LiteRT gives this reason once in a process, so the next job needs a new one.
_LOGGED_ONCE = "only supports static-sized tensors"
_ERROR_LINE = re.compile(r"^(?:ERROR: |E\d{4} [^\]]*\] |└ |WARNING: (?=Attempting))(.*)", re.MULTILINE)
_SOURCE_PLACE = re.compile(r"(?:ERROR: )?\[?\S+\.(?:cc|h):\d+\]? ?")
_NOT_A_CAUSE = ("Could not load shared library", "Following operations are not supported")


class Accelerator:
    """A child process that runs one job at a time. It starts on first use, and again after a crash or a hang."""

    def __init__(self) -> None:
        # The Vulkan device, as the accelerator last named it.
        self.driver: str | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child. A later job starts a new one."""
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(OSError):
                child.communicate()
            child.wait()
        self._cleanup.close()

    def run(
        self,
        content: bytes,
        calls: Sequence[Call] = (),
        hardware: Hardware = Hardware.GPU_AND_CPU,
        *,
        fp16: bool = False,
        seconds: float = 120,
        variables: Mapping[str, str] | None = None,
    ) -> Outcome:
        """Compile the model and make the calls in order, with state kept between them. Raises `NoVulkan`."""
        child = self._child or self._start()
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            child.kill()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            answers = _exchange(child, Job(content, calls, hardware, fp16, variables or {}, seconds))
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()
        log = self._take_log()
        problem = next((_cause(log, message) for kind, message in answers if kind == "failed"), None)
        ended = ("done", None) in answers[-1:]
        if not ended:
            problem = f"no answer in {seconds:.3g} s" if expired.is_set() else _crash(child.wait(), log)
        if not ended or expired.is_set() or _LOGGED_ONCE in log:
            self.close()
        if adapter := _ADAPTER.search(log):
            self.driver = adapter[1]
        elif _NO_ADAPTER in log:
            raise no_vulkan()
        outputs = [arrays for kind, arrays in answers if kind == "outputs"]
        return Outcome(("compiled", None) in answers[:1], outputs, problem, not ended and expired.is_set(), log)

    def claims(self, content: bytes, most_nodes: int, seconds: float = 120) -> list[list[int]]:
        """The nodes that it takes, as a list for each graph that it was asked about. Only Linux builds tell.

        Told to exclude every node, it logs each one that it had taken, and compiles no shader.
        """
        variable = "LITERT_GPU_DEBUG_EXCLUDE_NODES"
        log = self.run(content, seconds=seconds, variables={variable: ",".join(map(str, range(most_nodes + 1)))}).log
        rounds = log.split(f"{variable} set to")[1:]
        return [sorted(map(int, re.findall(r"Excluding node (\d+)", text))) for text in rounds]

    def find_driver(self, seconds: float = 60) -> str | None:
        """The Vulkan device's name once a model of one node has compiled, or None if late. Raises `NoVulkan`."""
        net = GraphBuilder()
        content = write_model(Model((net.graph(net.op("TANH", net.input((1, 4)))),)))
        outcome = self.run(content, hardware=Hardware.GPU_ONLY, seconds=seconds)
        if outcome.timed_out:
            return None
        if outcome.problem:
            raise no_vulkan(outcome.problem)
        return self.driver or "an unnamed device"

    def _take_log(self) -> str:
        """What the child has written since the last job. It shares the file's position, and is now idle or dead."""
        self._log.seek(0)
        log = self._log.read()
        self._log.seek(0)
        self._log.truncate()
        return log.decode(errors="replace")

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        # Mesa complains without a runtime folder.
        environment = {"XDG_RUNTIME_DIR": tempfile.gettempdir(), **os.environ, **driver_variables()}
        environment = {name: value for name, value in environment.items() if not name.startswith("LITERT_GPU_DEBUG")}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", "litesplit.engine.accelerator.child"]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
        )
        return self._child


def _exchange(child: subprocess.Popen[bytes], job: Job) -> list[tuple[str, Any]]:
    """The child's answers, which stop short of `done` if it dies."""
    assert child.stdin and child.stdout
    answers: list[tuple[str, Any]] = []
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        pickle.dump(job, child.stdin, pickle.HIGHEST_PROTOCOL)
        child.stdin.flush()
        while ("done", None) not in answers[-1:]:
            answers.append(pickle.load(child.stdout))
    return answers


def _cause(log: str, message: str) -> str:
    """Why a step failed. LiteRT's exceptions mostly hold only places in its source, and its log the reason."""
    lines = (_SOURCE_PLACE.sub("", line).strip(" .└") for line in (*_ERROR_LINE.findall(log), *message.splitlines()))
    causes = dict.fromkeys(line for line in lines if line and not line.startswith(_NOT_A_CAUSE))
    return "; ".join(list(causes)[:3])[:500] or "LiteRT gives no reason"


def _crash(status: int, log: str) -> str:
    if status < 0:
        return f"it crashed ({signal.strsignal(-status)})"
    return f"it exited with status {status} ({log.strip().rpartition(chr(10))[2][:300]})"
