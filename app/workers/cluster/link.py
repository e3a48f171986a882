"""An HTTP process's connection to one actor."""

import asyncio
import pickle
import time
from collections.abc import Callable
from typing import Any

from app.logs import request_id
from app.store.models import ModelStore
from app.workers.cluster.actor import NeedsModel
from app.workers.cluster.connection import ray
from app.workers.jobs import Job, Status
from app.workers.link import Lost, too_late


class RayLink:
    def __init__(self, name: str, actor: Any, status: Status, store: ModelStore) -> None:
        self.name, self.actor, self.status, self.store = name, actor, status, store
        self.on_death: Callable[[str], None] = lambda _: None
        self.load = 0
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._waiting: set[asyncio.Future[Any]] = set()

    async def call(self, job: Job, deadline: float, file: int | None = None) -> Any:
        self.load += 1
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                while isinstance(outcome := await self._ask(job, deadline), NeedsModel):
                    await self._send_once(job.model_id)
        except TimeoutError:
            raise too_late() from None
        except ray.exceptions.RayError as error:
            # Until the next status arrives, other workers are preferred.
            self.status = self.status._replace(state="starting")
            raise Lost(was_running=False) from error
        finally:
            self.load -= 1
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _ask(self, job: Job, deadline: float) -> Any:
        """Machines share no clock, so the deadline travels as a duration."""
        reference = self.actor.call.remote(pickle.dumps((job, deadline - time.monotonic(), request_id.get()), 5))
        answer = asyncio.wrap_future(reference.future())
        self._waiting.add(answer)
        try:
            outcome, pid = pickle.loads(await answer)
            # The pool tells a lost sequence by it, and cannot wait for the next status.
            self.status = self.status._replace(pid=pid)
            return outcome
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        finally:
            self._waiting.discard(answer)

    async def _send_once(self, model_id: str) -> None:
        async def send() -> None:
            try:
                content = await asyncio.to_thread(self.store.content, model_id)
                await (await asyncio.to_thread(self.actor.hold.remote, model_id, content))
            finally:
                del self._sending[model_id]

        if model_id not in self._sending:
            self._sending[model_id] = asyncio.create_task(send())
        await asyncio.shield(self._sending[model_id])

    def forget(self, model_id: str) -> None:
        self.actor.forget.remote(model_id)

    def close(self) -> None:
        for answer in self._waiting:
            if not answer.done():
                answer.set_exception(Lost(was_running=False))
