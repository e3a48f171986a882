"""A server's `verify` and `fix`. Each runs in a process of its own at low priority, so no worker waits.

The engine is imported only in that process.
"""

import asyncio
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from litesplit.config import Limits
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.options import Precision
from litesplit.engine.results.mobile import Fixed, Verification
from litesplit.engine.tasks.settings import Files
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.errors import DeadlineExceeded, WorkerLost
from litesplit.system.memory import PROCESS_MEMORY, check_sample_limit, inputs_of
from litesplit.system.processes import ChildProcess, Crashed, TimedOut

if TYPE_CHECKING:
    from litesplit.engine.mobile.samples import SignatureCall
    from litesplit.engine.tflite.graph import Signature, TfliteModel

# LiteRT is stopped this long before the deadline, so that what is known by then still arrives.
_REPLY_SECONDS = 0.5
_NICENESS = 10


@dataclass(frozen=True, slots=True)
class JobInput:
    """The stored model that a job is about, with the request's inputs and deadline."""

    store: str
    limits: Limits
    model_id: str
    signature: str | None
    inputs: Mapping[str, Array | Files] | None
    # On the monotonic clock, which a machine's processes share.
    deadline: float

    def read(self) -> tuple["TfliteModel", "list[SignatureCall] | None"]:
        from litesplit.engine.mobile.files import decoded_calls
        from litesplit.engine.mobile.samples import signature_of
        from litesplit.engine.tflite.reader import read_model
        from litesplit.store.models import ModelStore
        from litesplit.workers.worker.memory import limit_memory

        limit_memory(self.limits, "cpu")
        model = read_model(ModelStore(self.store).content(self.model_id), self.limits)
        if self.inputs is None:
            return model, None
        calls = decoded_calls(model, self.signature, self.inputs, self.limits)
        shapes = {name: array.shape for name, array in calls[0].inputs.items()}
        self.check_memory(model, signature_of(model, self.signature), shapes)
        return model, calls

    def check_memory(self, model: "TfliteModel", signature: "Signature", shapes: Mapping[str, Shape]) -> None:
        """Raise `OutOfMemory` unless LiteRT has room to run the signature where those inputs have these shapes."""
        from litesplit.engine.runtime.memory.footprint import footprint
        from litesplit.engine.runtime.memory.run_shapes import with_run_shapes

        tensors = model.graphs[signature.subgraph].tensors
        given = {index: shapes.get(name, tensors[index].shape) for name, index in signature.inputs.items()}
        # The stored shapes were checked when the model was read.
        if any(shape != tensors[index].shape for index, shape in given.items()):
            needed = footprint(with_run_shapes(model, signature.subgraph, given)).litert
            check_sample_limit(needed, subject := inputs_of(list(given.values())), self.limits)
            PROCESS_MEMORY.require(needed, subject)


def _too_late(command: str) -> DeadlineExceeded:
    return DeadlineExceeded(
        f"It did not end in time: raise timeout_ms and the server's --timeout, or run `litesplit {command}`."
    )


@dataclass(frozen=True, slots=True)
class Verify:
    subject: JobInput
    precision: Precision | None
    tolerance: float | None
    seed: int
    bisect: bool
    command = "verify"

    def run(self) -> Verification:
        from litesplit.engine.mobile.verify.verification import verify

        model, calls = self.subject.read()
        if (seconds := self.subject.deadline - _REPLY_SECONDS - time.monotonic()) <= 0:
            raise _too_late(self.command)
        result = verify(
            model,
            calls,
            self.precision,
            signature=self.subject.signature,
            bisect=self.bisect,
            tolerance=self.tolerance,
            seed=self.seed,
            seconds=seconds,
        )
        if result.timed_out and not result.outputs:
            raise _too_late(self.command)
        return result


@dataclass(frozen=True, slots=True)
class Fix:
    subject: JobInput
    options: FixOptions
    command = "fix"

    def run(self) -> Fixed:
        """The best file that was found. Past the deadline, one that was checked only in part is still returned."""
        from litesplit.engine.litert.shapes import with_input_shapes
        from litesplit.engine.mobile.fix.fix import fix

        model, calls = self.subject.read()
        _, shapes = with_input_shapes(model, self.options.shapes)
        for signature in model.entry_points if self.options.shapes else ():
            self.subject.check_memory(model, signature, shapes)
        deadline = self.subject.deadline - _REPLY_SECONDS
        fixed = fix(model, self.options, calls or (), limits=self.subject.limits, deadline=deadline)
        if fixed.report.timed_out and not fixed.report.rewrites:
            raise _too_late(self.command)
        return fixed


class MobileJobQueue:
    """Runs each job in a process of its own, one at a time, as a software driver takes every core that it can get."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def run(self, job: Verify | Fix) -> Any:
        child = ChildProcess(__name__)
        deadline = job.subject.deadline
        try:
            async with asyncio.timeout(deadline - time.monotonic()), self._turn:
                return await asyncio.to_thread(child.run, partial(_at_low_priority, job), deadline - time.monotonic())
        except (TimeoutError, TimedOut):
            raise _too_late(job.command) from None
        except Crashed as crash:
            raise WorkerLost(f"The process for {job.command} {crash}: see the log.") from None
        finally:
            child.cancel()


def _at_low_priority(job: Verify | Fix) -> Any:
    os.nice(_NICENESS)
    return job.run()
