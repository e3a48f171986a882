"""An HTTP process's connection to one actor."""

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from litesplit.logs import request_id
from litesplit.store.models import ModelStore
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.cluster.connection import ray
from litesplit.workers.cluster.tcp_channel import TcpChannel
from litesplit.workers.ipc.codec import result_of
from litesplit.workers.ipc.messages import Call, Cancel, Forget, Job, NeedsModel, Reply, Settle, Status, WorkerEnded
from litesplit.workers.pool.link import deadline_exceeded, is_step


class RayLink:
    def __init__(self, name: str, actor: Any, channel: TcpChannel, status: Status, store: ModelStore) -> None:
        self.name = name
        self.actor = actor
        self.channel = channel
        self.status = status
        self.store = store
        self.on_death: Callable[[str], None] = lambda _: None
        self.on_status: Callable[[], None] = lambda: None
        self.load = 0
        self.is_stalled = False
        self.is_open = True
        self._call_ids = count()
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._reading = start_task(self._read(), f"Reading from the Ray worker {name}")

    async def call(self, job: Job, deadline: float, file: int | None = None) -> Any:
        self.load += 1
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                while isinstance((reply := await self._call_once(job, deadline)).error, NeedsModel):
                    await self._send_model(job.model_id)
        except TimeoutError:
            raise deadline_exceeded() from None
        except ray.exceptions.RayError as error:
            self.close()
            raise WorkerEnded(was_running=False) from error
        finally:
            self.load -= 1
        if reply.error:
            raise reply.error
        return result_of(job, reply)

    def submit(self, job: Job, deadline: float) -> "asyncio.Future[Any]":
        return asyncio.create_task(self.call(job, deadline))

    async def _call_once(self, job: Job, deadline: float) -> Reply:
        if not self.is_open:
            raise WorkerEnded(was_running=False)
        call_id = next(self._call_ids)
        answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting[call_id] = answer
        try:
            self.channel.send(Call(call_id, job, sent=time.monotonic(), deadline=deadline, request_id=request_id.get()))
            return await answer
        except BaseException:
            # A step's reply may have arrived in the same turn of the loop, and nothing else would settle it.
            if self._waiting.pop(call_id, None) or is_step(job):
                self.channel.send(Cancel(call_id))
            raise

    async def _read(self) -> None:
        try:
            async for reply in self.channel:
                assert isinstance(reply, Reply)
                self.status = self.status._replace(pid=reply.pid)
                if (answer := self._waiting.pop(reply.call_id, None)) and not answer.done():
                    answer.set_result(reply)
        finally:
            self.close()

    async def _send_model(self, model_id: str) -> None:
        """Copy a model's bytes to the actor, in one transfer however many calls wait for it."""

        async def send() -> None:
            try:
                content = await asyncio.to_thread(self.store.content, model_id)
                if error := await (await asyncio.to_thread(self.actor.store_model.remote, model_id, content)):
                    raise error
            finally:
                del self._sending[model_id]

        if model_id not in self._sending:
            self._sending[model_id] = start_task(send(), f"Sending model {model_id} to the Ray worker {self.name}")
        await asyncio.shield(self._sending[model_id])

    def settle(self, message: Settle) -> None:
        self.channel.send(message)

    def forget(self, model_id: str) -> None:
        self.channel.send(Forget(model_id))

    def close(self) -> None:
        # Until it is detached, other workers are preferred.
        self.is_open = False
        self.status = self.status._replace(state="starting")
        self.channel.close()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(WorkerEnded(was_running=False))
