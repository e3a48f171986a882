"""`fix`: a model in, and the best rewritten one that passes its checks out. LiteRT runs only in child processes."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from litesplit.config import Limits
from litesplit.engine.mobile.fix.options import FixJob, FixOptions, Progress, out_of_time
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.results.mobile import Fixed, FixReport
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.writer import model_bytes
from litesplit.errors import MalformedRequest, NotRunnable
from litesplit.system.processes import DISCARD, LONGEST_SECONDS, ChildProcess, Crashed, Send, TimedOut

# The child stops its own child this long before the deadline, so that it can still tell what that one found.
_REPORT_SECONDS = 0.3


def deadline_in(seconds: float) -> float:
    """The time on the monotonic clock that is so many seconds from now."""
    if not seconds > 0:
        raise MalformedRequest("The timeout must be more than 0.")
    return time.monotonic() + min(seconds, LONGEST_SECONDS)


def fix(
    model: TfliteModel, options: FixOptions, calls: Sequence[SignatureCall] = (), *, limits: Limits, deadline: float
) -> Fixed:
    """The best file that was checked by the deadline, or by a crash. `calls` are the user's inputs."""
    content = model_bytes(model)
    job = FixJob(content=content, options=options, calls=calls, limits=limits, deadline=deadline - _REPORT_SECONDS)
    files: tuple[bytes, bytes | None] = content, None
    progress = Progress("Preparing the model in LiteRT", FixReport(target=options.target), None)
    try:
        with ChildProcess(__name__, stderr=DISCARD) as child:
            for progress in child.answers(partial(_run, job), deadline - time.monotonic()):
                files = progress.files or files
    except Crashed as crash:
        timed_out = isinstance(crash, TimedOut)
        if not timed_out and progress.report.before is None:
            raise NotRunnable(f"LiteRT {crash} while preparing the model: export it again.") from None
        failure = f"{progress.step} failed, since LiteRT {crash}: the model may be damaged."
        problem = out_of_time(progress.step) if timed_out else failure
        return Fixed(*files, replace(progress.report, right=False, problem=problem, timed_out=timed_out))
    return Fixed(*files, progress.report)


def _run(job: FixJob, send: Send) -> None:
    # Only the child needs LiteRT and the rewrites.
    from litesplit.engine.mobile.fix.fixer import Fixer

    Fixer(job, send).run()
