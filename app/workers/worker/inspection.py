"""The worker that reads models and explains them, apart from inference so that no file can stall that.

It only forks: several jobs run at once, and a slow one can be ended without harm to the others.
"""

import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache

from litesplit.config import Config
from litesplit.engine.options import TargetName
from litesplit.errors import DeadlineExceeded, LitesplitError, WorkerLost
from litesplit.logs import log_internal_error, request_id
from litesplit.system.processes import ChildProcess, Crashed, TimedOut, finished
from litesplit.workers.ipc.messages import Call, Describe, Explain, Reply
from litesplit.workers.ipc.supervision import Heartbeat
from litesplit.workers.worker.inspection_jobs import Findings, inspect

log = logging.getLogger(__name__)
_CACHED_MODELS = 2
MAX_RUNNING, MAX_SLOW = 4, 2
# A job that has run for this long is slow, and holds one of the places for others only while nobody wants it.
QUICK_SECONDS = 1.0
# A file waits as if it had come a second later for each so many bytes, which lets small ones pass but starves none.
_BYTES_A_SECOND, _LONGEST_HANDICAP_SECONDS = 200_000, 15
_POLL_SECONDS = 0.005


@dataclass(slots=True, eq=False)
class _Job:
    call: Call
    file: int | None
    due: float
    is_slow: bool = False
    started: float = 0
    fork: ChildProcess | None = None


class InspectionWorker:
    # For its status: it keeps no model loaded, and has no device.
    models = ()
    dropped_kernels = gpu_memory_bytes = 0

    def __init__(self, config: Config, heartbeat: Heartbeat) -> None:
        self.config = config
        self.heartbeat = heartbeat
        self.findings: LRUCache[str, Findings] = LRUCache(_CACHED_MODELS)
        # The kinds of job, with their models, that have been slow before.
        self.slow: LRUCache[tuple[type, str], None] = LRUCache(1024)
        self.jobs: dict[int, _Job] = {}

    @property
    def has_work(self) -> bool:
        return bool(self.jobs)

    def accept(self, call: Call, file: int | None) -> None:
        size = 0 if file is None else os.fstat(file).st_size
        self.jobs[call.call_id] = _Job(call, file, call.sent + min(size / _BYTES_A_SECOND, _LONGEST_HANDICAP_SECONDS))

    def cancel(self, call_id: int) -> bool:
        if job := self.jobs.pop(call_id, None):
            if job.fork:
                job.fork.close()
            if job.file is not None:
                os.close(job.file)
        return False

    def forget(self, model_id: str) -> None:
        self.findings.pop(model_id, None)

    def advance(self) -> Iterator[Reply]:
        self.heartbeat.beat(self.config.timeout)
        now = time.monotonic()
        for job in list(self.jobs.values()):
            if job.fork:
                job.is_slow |= now > job.started + QUICK_SECONDS
            elif now > job.call.deadline:
                self.cancel(job.call.call_id)
                yield _too_late(job)
        self._start_next()
        if running := {job.fork: job for job in self.jobs.values() if job.fork}:
            for fork in finished(list(running), _POLL_SECONDS):
                yield self._collect(running[fork])

    def _start_next(self) -> None:
        """Start the first waiting job that has a place. Slow jobs never take the last places from the others."""
        running = [job for job in self.jobs.values() if job.fork]
        slow = [job for job in running if job.is_slow]
        for job in sorted((job for job in self.jobs.values() if not job.fork), key=lambda job: job.due):
            job.is_slow |= _subject(job) in self.slow
            if job.is_slow and len(slow) >= MAX_SLOW:
                continue
            if len(running) >= MAX_RUNNING:
                if len(slow) <= MAX_SLOW:
                    return
                self._put_back(max(slow, key=lambda job: job.started))
            self._start(job)
            return

    def _put_back(self, job: _Job) -> None:
        """End a slow job, which starts again when one of the places for slow jobs is free."""
        assert job.fork
        job.fork.close()
        job.fork = None
        self._note_speed(job)

    def _note_speed(self, job: _Job) -> None:
        if job.call.job.model_id and time.monotonic() > job.started + QUICK_SECONDS:
            self.slow[_subject(job)] = None
        else:
            self.slow.pop(_subject(job), None)

    def _start(self, job: _Job) -> None:
        asked = job.call.job
        if isinstance(asked, Describe):
            self.forget(asked.model_id)
        elif isinstance(asked, Explain) and asked.target_options.target in (TargetName.TORCH, TargetName.AUTO):
            _import_lowerings()
        known = self.findings.get(asked.model_id)
        job.started = time.monotonic()
        job.fork = ChildProcess(__name__, fork=True)
        job.fork.start(partial(inspect, self.config, job.call, job.file, known), job.call.deadline - job.started)

    def _collect(self, job: _Job) -> Reply:
        assert job.fork
        call = job.call
        self._note_speed(job)
        # The log lines below name the request.
        request_id.set(call.request_id)
        try:
            result, findings = job.fork.result()
        except TimedOut:
            return _too_late(job)
        except Crashed as crash:
            log.warning("The process that read the model %s %s", call.job.model_id, crash)
            lost = WorkerLost(f"The process that read the model {crash}: try again, or give the server more memory.")
            return Reply(call.call_id, error=lost)
        except LitesplitError as error:
            return Reply(call.call_id, error=error)
        except Exception as error:
            return Reply(call.call_id, error=log_internal_error(error))
        finally:
            request_id.set(None)
            self.cancel(call.call_id)
        if findings:
            self.findings[call.job.model_id] = findings
        return Reply(call.call_id, result)


def _too_late(job: _Job) -> Reply:
    error = DeadlineExceeded("The deadline passed while the model was read: raise the server's --timeout.")
    return Reply(job.call.call_id, error=error)


def _import_lowerings() -> None:
    """Import torch and the operators once, here, where each fork would take seconds over them."""
    from litesplit.engine.runtime.backends.torch import support  # noqa: F401
    from litesplit.engine.runtime.ops.registry import variants

    variants()


def _subject(job: _Job) -> tuple[type, str]:
    return type(job.call.job), job.call.job.model_id
