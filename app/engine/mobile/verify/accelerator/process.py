"""LiteRT's GPU accelerator in a child process, since it can crash or hang."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.mobile.verify.accelerator.driver import driver_variables, no_vulkan
from litesplit.engine.mobile.verify.accelerator.jobs import AcceleratorRun, Hardware, Job
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.writer import write_model
from litesplit.system.processes import ChildProcess, Crashed, Send, TimedOut

T = TypeVar("T")
_ADAPTER = re.compile(r"Selected adapter: (.+?), arch=")
_NO_ADAPTER = "Failed to initialize WebGPU environment"
# LiteRT gives this reason once in a process, so the next job needs a new one.
_LOGGED_ONCE = "only supports static-sized tensors"
_ERROR_LINE = re.compile(r"^(?:ERROR: |E\d{4} [^\]]*\] |└ |WARNING: (?=Attempting))(.*)", re.MULTILINE)
_SOURCE_PLACE = re.compile(r"(?:ERROR: )?\[?\S+\.(?:cc|h):\d+\]? ?")
_NOT_A_CAUSE = ("Could not load shared library", "Following operations are not supported")


class Accelerator:
    """A child process that runs one job at a time, in a `with` block. It starts on use, and anew after a crash."""

    def __init__(self) -> None:
        # The Vulkan device, as the accelerator last named it.
        self.driver: str | None = None
        self.has_crashed = False

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile(buffering=0)
        # Mesa complains without a runtime folder.
        environment = {"XDG_RUNTIME_DIR": tempfile.gettempdir(), **os.environ, **driver_variables()}
        environment = {name: value for name, value in environment.items() if not name.startswith("LITERT_GPU_DEBUG")}
        environment["OPENBLAS_NUM_THREADS"] = "1"
        label = f"{__package__}.child"
        self._child = ChildProcess(label, reuse=True, stderr=self._log.fileno(), environment=environment)
        return self

    def __exit__(self, *_: object) -> None:
        with self._log:
            self._child.close()

    def run(
        self,
        content: bytes,
        calls: Sequence[SignatureCall] = (),
        hardware: Hardware = Hardware.GPU_AND_CPU,
        *,
        fp16: bool = False,
        seconds: float = 120,
        variables: Mapping[str, str] | None = None,
    ) -> AcceleratorRun:
        """Compile the model and make the calls in order, with state kept between them. Raises `NoVulkan`."""
        job = Job(content=content, calls=calls, hardware=hardware, fp16=fp16, variables=variables or {})
        answers: list[tuple[str, Any]] = []
        crash = None
        try:
            answers.extend(self._child.answers(partial(_run_job, job), seconds))
        except Crashed as error:
            crash = error
        log = self._take_log()
        problem = next((_cause(log, message) for kind, message in answers if kind == "failed"), None)
        timed_out = isinstance(crash, TimedOut)
        if crash:
            self.has_crashed |= not timed_out
            problem = f"no answer in {seconds:.3g} s" if timed_out else _crash(crash, log)
        if _LOGGED_ONCE in log:
            self._child.close()
        if adapter := _ADAPTER.search(log):
            self.driver = adapter[1]
        elif _NO_ADAPTER in log:
            raise no_vulkan()
        return AcceleratorRun(
            calls=calls,
            compiles=("compiled", None) in answers[:1],
            outputs=[arrays for kind, arrays in answers if kind == "outputs"],
            problem=problem,
            timed_out=timed_out,
            crashed=bool(crash) and not timed_out,
            log=log,
        )

    def compute(self, function: Callable[[], T], seconds: float) -> T:
        """The result of a function that runs LiteRT's CPU kernels. Raises `Crashed`."""
        try:
            return self._child.run(function, seconds)
        finally:
            self._take_log()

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
        content = write_model(TfliteModel((net.graph(net.op("TANH", net.input((1, 4)))),)))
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


def _run_job(job: Job, send: Send) -> None:
    # Only the child loads LiteRT's GPU libraries.
    from litesplit.engine.mobile.verify.accelerator.child import run_job

    run_job(job, send)


def _cause(log: str, message: str) -> str:
    """Why a step failed. LiteRT's exceptions mostly hold only places in its source, and its log the reason."""
    lines = (_SOURCE_PLACE.sub("", line).strip(" .└") for line in (*_ERROR_LINE.findall(log), *message.splitlines()))
    causes = dict.fromkeys(line for line in lines if line and not line.startswith(_NOT_A_CAUSE))
    return "; ".join(list(causes)[:3])[:500] or "LiteRT gives no reason"


def _crash(crash: Crashed, log: str) -> str:
    last_line = log.strip().rpartition("\n")[2][:300]
    return f"it crashed, and {crash}" + f" ({last_line})" * ((crash.exit_status or 0) > 0)
