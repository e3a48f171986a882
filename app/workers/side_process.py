"""Running a server's verifications and fixes. Each has a process of its own at low priority, so no worker waits."""

import asyncio
import os
import time
from functools import partial
from typing import Any

from litesplit.errors import WorkerLost
from litesplit.system.processes import ChildProcess, Crashed, TimedOut
from litesplit.workers.side_jobs import Fix, Verify, too_late

_NICENESS = 10


class SideProcess:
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
            raise too_late(job.command) from None
        except Crashed as crash:
            raise WorkerLost(f"The process for {job.command} {crash}: see the log.") from None
        finally:
            child.cancel()


def _at_low_priority(job: Verify | Fix) -> Any:
    os.nice(_NICENESS)
    return job.run()
