"""Running a server's verifications and fixes. Each has a process of its own at low priority, so no worker waits."""

import asyncio
import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from litesplit.errors import LitesplitError, WorkerLost
from litesplit.workers.processes import describe_exit
from litesplit.workers.side_jobs import Fix, Verify, too_late

_NICENESS = 10


class SideProcess:
    """Runs one job at a time, as a software driver takes every core that it can get."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def run(self, job: Verify | Fix) -> Any:
        try:
            async with asyncio.timeout(job.subject.deadline - time.monotonic()), self._turn:
                answer = await _in_new_process(job)
        except TimeoutError:
            raise too_late(job.command) from None
        if isinstance(answer, LitesplitError):
            raise answer
        return answer


async def _in_new_process(job: Verify | Fix) -> Any:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    try:
        reply, _ = await process.communicate(await asyncio.to_thread(pickle.dumps, job, pickle.HIGHEST_PROTOCOL))
    finally:
        if process.returncode is None:
            process.kill()
        if process.returncode != 0:
            # The group holds the accelerator's process too.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise WorkerLost(f"The process for {job.command} ended with {describe_exit(process.returncode)}: see the log.")
    return await asyncio.to_thread(pickle.loads, reply)


def _main() -> None:
    job = pickle.load(sys.stdin.buffer)
    # Not a session of its own, which Linux would give an equal share of the cores whatever its priority.
    os.setpgid(0, 0)
    os.nice(_NICENESS)
    try:
        pickle.dump(job.run(), sys.stdout.buffer)
    except LitesplitError as error:
        pickle.dump(error, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
