"""Like requests as one call, so that a worker's cost is for each batch and not for each request."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from litesplit.config import MIB
from litesplit.engine.tensors.outputs import rows_of
from litesplit.errors import DeadlineExceeded, LitesplitError
from litesplit.workers.ipc.messages import Infer, Inferred
from litesplit.workers.ipc.shared_memory import SHARED_FROM_BYTES, offset_in, own_arena
from litesplit.workers.pool.link import WorkerLink

_MERGED_BYTES = 4 * MIB
_REMEMBERED_KINDS = 1024
# gRPC takes in one call at a time, several turns of the event loop apart, however many wait. So a group stays open
# until so many turns have brought it nothing, which is microseconds in an idle loop, and at most for so long.
_QUIET_TURNS, _GATHERING_SECONDS = 16, 0.002
# Each time that this is in vain, twice as many groups then go without it, up to so many.
_MOST_SKIPS = 31


@dataclass(slots=True, eq=False)
class _Group:
    max_rows: int
    deadline: float
    # Each request, and where it waits. A result of None there tells it to go alone.
    members: list[tuple[Infer, "asyncio.Future[Inferred | None]"]] = field(default_factory=list)
    rows: int = 0
    # Its rows after the turn in which it began, the turns since one joined, and when it goes at the latest.
    first_rows: int = 0
    quiet_turns: int = 0
    open_until: float = 0
    answer: "asyncio.Future[Inferred] | None" = None


class Merger:
    """Sends the requests that come close together for one worker as few calls.

    They merge if they have the same model, plan, shapes and timeout, up to as many rows as the worker has said that it
    runs as one batch.
    """

    def __init__(self, link: WorkerLink) -> None:
        self._link = link
        self._groups: dict[Hashable, _Group] = {}
        self._batch_rows: LRUCache[Hashable, int] = LRUCache(_REMEMBERED_KINDS)
        # The requests that wait here, less the calls that stand for them on the link.
        self.extra_load = 0
        self._skips = self._skips_left = 0

    async def call(self, job: Infer, deadline: float) -> Inferred:
        shapes = tuple([array.shape[1:] for array in job.inputs.values()])
        kind = job.model_id, job.signature, job.target_options, job.precision, job.is_long, shapes
        key = kind, round(deadline - time.monotonic(), 3)
        group = self._groups.get(key)
        if job.unbatched or job.windows or _lies_in_a_slot(job):
            group = None
        elif not group or group.rows + job.rows > group.max_rows:
            group = self._new_group(key, job, self._batch_rows.get(kind, 0), deadline)
        if group:
            waiting: asyncio.Future[Inferred | None] = asyncio.get_running_loop().create_future()
            group.members.append((job, waiting))
            group.rows += job.rows
            group.quiet_turns = 0
            self.extra_load += 1
            try:
                if merged := await waiting:
                    return merged
            except asyncio.CancelledError:
                if group.answer and all(other.done() for _, other in group.members):
                    group.answer.cancel()
                raise
            finally:
                self.extra_load -= 1
        alone: Inferred = await self._link.call(job, deadline)
        self._batch_rows[kind] = alone.batch_rows
        return alone

    def _new_group(self, key: tuple[Hashable, float], job: Infer, batch_rows: int, deadline: float) -> _Group | None:
        """A group that starts with this job, or None if it would have room for no other."""
        sample_bytes = sum([array.nbytes for array in job.inputs.values()]) // job.rows
        max_rows = min(batch_rows, _MERGED_BYTES // max(sample_bytes, 1))
        if job.rows >= max_rows:
            return None
        group = self._groups[key] = _Group(max_rows, deadline)
        if self._skips_left:
            self._skips_left -= 1
            asyncio.get_running_loop().call_soon(self._send, key, group)
        else:
            group.open_until = time.monotonic() + _GATHERING_SECONDS
            asyncio.get_running_loop().call_soon(self._gather, key, group)
        return group

    def _gather(self, key: tuple[Hashable, float], group: _Group) -> None:
        """Send the group, or look again in the next turn if it may yet grow."""
        group.first_rows = group.first_rows or group.rows
        group.quiet_turns += 1
        has_room = group.rows < group.max_rows and self._groups.get(key) is group
        if has_room and group.quiet_turns <= _QUIET_TURNS and time.monotonic() < group.open_until:
            asyncio.get_running_loop().call_soon(self._gather, key, group)
            return
        self._skips = self._skips_left = min(2 * self._skips + 1, _MOST_SKIPS) if group.rows == group.first_rows else 0
        self._send(key, group)

    def _send(self, key: tuple[Hashable, float], group: _Group) -> None:
        if self._groups.get(key) is group:
            del self._groups[key]
        group.members = [member for member in group.members if not member[1].done()]
        if not group.members:
            return
        try:
            group.answer = self._link.submit(_merged([job for job, _ in group.members]), group.deadline)
        except Exception as error:
            group.answer = asyncio.get_running_loop().create_future()
            group.answer.set_exception(error)
        self.extra_load -= 1
        group.answer.add_done_callback(partial(self._hand_out, key[0], group))

    def _hand_out(self, kind: Hashable, group: _Group, answer: "asyncio.Future[Inferred]") -> None:
        """Give each request that still waits its own rows."""
        self.extra_load += 1
        group.answer = None
        if answer.cancelled():
            return
        if error := answer.exception():
            # An error of the whole call, such as a limit, may hold for none of them alone.
            is_shared = len(group.members) == 1 or isinstance(error, DeadlineExceeded)
            for _, waiting in group.members:
                if waiting.done():
                    continue
                if is_shared or not isinstance(error, LitesplitError):
                    waiting.set_exception(error)
                else:
                    waiting.set_result(None)
            return
        inferred = answer.result()
        rest = inferred[1:]
        self._batch_rows[kind] = inferred.batch_rows
        start = 0
        for job, waiting in group.members:
            if not waiting.done():
                waiting.set_result(Inferred._make((rows_of(inferred.parts, start, start + job.rows), *rest)))
            start += job.rows


def _lies_in_a_slot(job: Infer) -> bool:
    """Whether a decoder has written the inputs where the worker reads them, so that merging would only copy them."""
    for array in job.inputs.values():
        if array.nbytes >= SHARED_FROM_BYTES and offset_in(own_arena().memory, array) is not None:
            return True
    return False


def _merged(jobs: list[Infer]) -> Infer:
    if len(jobs) == 1:
        return jobs[0]
    rows = sum([job.rows for job in jobs])
    inputs = {
        name: np.concatenate(
            [job.inputs[name] for job in jobs], out=own_arena().empty((rows, *first.shape[1:]), first.dtype)
        )
        for name, first in jobs[0].inputs.items()
    }
    return replace(jobs[0], inputs=inputs, rows=rows, is_separate=True)
